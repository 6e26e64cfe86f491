package scopefile

import (
	"encoding/csv"
	"errors"
	"io"
	"slices"
	"strings"
)

const (
	// maxTitleLines is how far down a header is looked for.
	maxTitleLines  = 100
	maxHeaderBytes = 64 << 10
)

func newCSV(text string, separator rune) *csv.Reader {
	rows := csv.NewReader(strings.NewReader(text))
	rows.Comma, rows.FieldsPerRecord, rows.TrimLeadingSpace = separator, -1, separator != '\t'
	return rows
}

// headerIn returns a line's columns as words, if it is a table's header.
func headerIn(line string) (columns []string, separator rune) {
	if len(line) > maxHeaderBytes {
		return nil, 0
	}
	for _, separator := range ",;\t|" {
		columns, _ := newCSV(line, separator).Read()
		for i, column := range columns {
			columns[i] = word(column)
		}
		has := func(names []string) bool {
			return slices.ContainsFunc(columns, func(column string) bool { return slices.Contains(names, column) })
		}
		if len(columns) > 1 && has(targetColumns) && (has(effectColumns) || has(typeColumns) || has(limitColumns)) {
			return columns, separator
		}
	}
	return nil, 0
}

// readTable reports whether the text is a table, and reads it if so.
func (r *reader) readTable(text string) bool {
	lines := strings.SplitAfterN(text, "\n", maxTitleLines+1)
	for above, line := range lines[:min(len(lines), maxTitleLines)] {
		columns, separator := headerIn(line)
		if columns == nil {
			continue
		}
		for i, title := range lines[:above] {
			cells, _ := newCSV(title, separator).Read()
			row := rowOf(columns, cells)
			if e, _ := row.effect(unstated); e != unstated && row.first(targetColumns) != "" {
				r.Add(i+1, "this row is above the header, which is on line %d", above+1)
			} else if excludes.MatchString(title) && targetLike.MatchString(title) {
				r.Add(i+1, "this might be an exclusion; make it a row of the table")
			}
		}
		for i, column := range columns {
			if (slices.Contains(targetColumns, column) || slices.Contains(effectColumns, column) || slices.Contains(typeColumns, column)) && slices.Index(columns, column) < i {
				r.Fatal(above+1, "two columns are called %q", column)
			}
		}
		if !slices.ContainsFunc(columns, func(column string) bool { return slices.Contains(effectColumns, column) }) {
			r.Fatal(above+1, "no column says what is in scope; add one called eligible_for_submission, in_scope or tier")
		}
		r.readRows(newCSV(strings.Join(lines[above+1:], ""), separator), columns, above+1)
		return true
	}
	return false
}

func (r *reader) readRows(rows *csv.Reader, columns []string, above int) {
	for !r.Full() {
		cells, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return
		}
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			r.Fatal(above+bad.StartLine, "not valid CSV: %v", bad.Err)
			return
		}
		line, _ := rows.FieldPos(0)
		line += above
		row, whole := rowOf(columns, cells), strings.Join(cells, " ")
		switch {
		case word(whole) == "" && !strings.Contains(whole, "*"):
		case slices.EqualFunc(cells, columns, func(cell, column string) bool { return word(cell) == column }): // Two exports, joined.
		case strings.HasPrefix(whole, "#") && !excludes.MatchString(whole):
		case len(cells) > len(columns) && word(strings.Join(cells[len(columns):], "")) != "":
			r.Add(line, "this row has more cells than the header; put quotes round a cell that holds %q", rows.Comma)
		default:
			r.readAsset(line, row, unstated)
		}
	}
}

func rowOf(columns, cells []string) asset {
	row := asset{}
	for i, cell := range cells[:min(len(cells), len(columns))] {
		row[columns[i]] = cell
	}
	return row
}
