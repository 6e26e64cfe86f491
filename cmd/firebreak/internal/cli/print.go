package cli

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// result prints value with --json, and otherwise the lines.
func (a *app) result(value any, lines ...string) error {
	if resource, ok := value.(proto.Message); ok {
		value = describe(resource)
	}
	if a.json {
		return writeJSON(a.stdout, value)
	}
	for _, line := range lines {
		if _, err := fmt.Fprintln(a.stdout, plain.Line(line)); err != nil {
			return err
		}
	}
	return nil
}

// details turns pairs of label and value into aligned lines, leaving out empty values.
func details(pairs ...string) []string {
	var lines []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			lines = append(lines, fmt.Sprintf("%-15s %s", pair[0], pair[1]))
		}
	}
	return lines
}

// list prints a table, or with --json an object a line.
func list[T proto.Message](a *app, items iter.Seq2[T, error], heading string, row func(T) []string) error {
	table := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
	if !a.json {
		fmt.Fprintln(table, strings.ReplaceAll(heading, " ", "\t"))
	}
	for item, err := range items {
		if err != nil {
			return err
		}
		if a.json {
			if err := a.result(item); err != nil {
				return err
			}
			continue
		}
		cells := row(item)
		for i := range cells {
			cells[i] = plain.Line(cells[i])
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func when(at *timestamppb.Timestamp) string {
	if at == nil {
		return "never"
	}
	return at.AsTime().Format(time.RFC3339)
}

func pairsText(pairs map[string]string) string {
	var items []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		items = append(items, key+"="+pairs[key])
	}
	return strings.Join(items, " ")
}

func counted(n uint64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
