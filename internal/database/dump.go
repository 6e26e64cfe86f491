package database

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"math"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A dump is dumpMagic and then records. Each is a kind, a length of four bytes, and values; each value is a
// kind and a varint, which for text and blobs is the length of the bytes that follow.
const (
	dumpMagic = "firebreak database dump 1\n"

	recordHead  = 'H' // The database's name and format.
	recordTable = 'T' // A table's name, and its columns'.
	recordRow   = 'R'
	recordEnd   = 'E' // The SHA-256 of all before it.

	valueNull, valueInteger, valueReal, valueText, valueBlob = 'n', 'i', 'r', 't', 'b'

	// maxRecord bounds a row.
	maxRecord = 128 << 20
	// Rows are inserted together until they have this many values, or bytes.
	batchValues, batchBytes = 512, 1 << 20
)

// ErrNotEmpty is Load's refusal to replace anything.
var ErrNotEmpty = status.Error(codes.FailedPrecondition, "the database is not empty; a dump loads only into an empty one")

// bePatient lets a transaction wait for a slow stream.
func (db *DB) bePatient(ctx context.Context, tx *sql.Tx) (err error) {
	if db.Shared() {
		_, err = tx.ExecContext(ctx, "SET LOCAL idle_in_transaction_session_timeout = '1h'; SET LOCAL tcp_user_timeout = 0")
	}
	return err
}

// Dump writes every table as it is at one moment, while writers go on. after, unless it is nil, then
// sees that same moment, and may write more to w.
func (db *DB) Dump(ctx context.Context, w io.Writer, after func(*sql.Tx) error) error {
	return db.View(ctx, func(tx *sql.Tx) error {
		if err := db.bePatient(ctx, tx); err != nil {
			return err
		}
		tables, err := db.tables(ctx, tx)
		if err != nil {
			return err
		}
		sum := sha256.New()
		out := bufio.NewWriterSize(io.MultiWriter(w, sum), 64<<10)
		_, _ = out.WriteString(dumpMagic) // Its errors last until Flush.
		err = writeRecord(out, recordHead, db.name, int64(len(db.migrations)))
		for i := 0; err == nil && i < len(tables); i++ {
			err = dumpTable(ctx, tx, out, tables[i])
		}
		if err = errors.Join(err, out.Flush()); err == nil {
			err = writeRecord(w, recordEnd, sum.Sum(nil))
		}
		if err != nil || after == nil {
			return err
		}
		return after(tx)
	})
}

func dumpTable(ctx context.Context, tx *sql.Tx, out io.Writer, table string) error {
	rows, err := tx.QueryContext(ctx, "SELECT * FROM "+quote(table))
	if err != nil {
		return err
	}
	defer rows.Close()
	columns, err := rows.Columns()
	if err != nil {
		return err
	}
	names, values, into := []any{table}, make([]any, len(columns)), make([]any, len(columns))
	for i, column := range columns {
		names, into[i] = append(names, column), &values[i]
	}
	for err = writeRecord(out, recordTable, names...); err == nil && rows.Next(); {
		if err = rows.Scan(into...); err == nil {
			err = writeRecord(out, recordRow, values...)
		}
	}
	if err = errors.Join(err, rows.Err()); err != nil {
		return fmt.Errorf("dumping the table %s: %w", table, err)
	}
	return nil
}

func writeRecord(out io.Writer, kind byte, values ...any) error {
	record := []byte{kind, 0, 0, 0, 0}
	for _, value := range values {
		switch v := value.(type) {
		case nil:
			record = append(record, valueNull, 0)
		case int64:
			record = binary.AppendVarint(append(record, valueInteger), v)
		case float64:
			record = binary.AppendVarint(append(record, valueReal), int64(math.Float64bits(v)))
		case string:
			record = append(binary.AppendVarint(append(record, valueText), int64(len(v))), v...)
		case []byte:
			record = append(binary.AppendVarint(append(record, valueBlob), int64(len(v))), v...)
		default:
			return fmt.Errorf("a column holds a %T", v)
		}
	}
	if len(record)-5 > maxRecord {
		return fmt.Errorf("a row is larger than %d MiB", maxRecord>>20)
	}
	binary.BigEndian.PutUint32(record[1:], uint32(len(record)-5))
	_, err := out.Write(record)
	return err
}

func damaged(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, "the dump cannot be loaded: "+format, args...)
}

// A dumpReader takes no byte beyond the dump's last.
type dumpReader struct {
	from io.Reader
	sum  hash.Hash
}

// read takes memory only for the bytes that come, whatever length they claim.
func (d dumpReader) read(n int) ([]byte, error) {
	data := bytes.NewBuffer(make([]byte, 0, min(n, 1<<20)+bytes.MinRead))
	_, err := io.CopyN(data, d.from, int64(n))
	if errors.Is(err, io.EOF) {
		err = damaged("it is cut short")
	}
	d.sum.Write(data.Bytes())
	return data.Bytes(), err
}

func (d dumpReader) record() (kind byte, values []any, size int, err error) {
	head, err := d.read(5)
	if err != nil {
		return 0, nil, 0, err
	}
	if size = int(binary.BigEndian.Uint32(head[1:])); size > maxRecord {
		return 0, nil, 0, damaged("a record is larger than %d MiB", maxRecord>>20)
	}
	data, err := d.read(size)
	for err == nil && len(data) > 0 {
		kind := data[0]
		n, length := binary.Varint(data[1:])
		if length <= 0 || len(values) > batchValues {
			return 0, nil, 0, damaged("a record is damaged")
		}
		data = data[1+length:]
		switch fits := n >= 0 && n <= int64(len(data)); {
		case kind == valueNull:
			values = append(values, nil)
		case kind == valueInteger:
			values = append(values, n)
		case kind == valueReal:
			values = append(values, math.Float64frombits(uint64(n)))
		case kind == valueText && fits:
			values, data = append(values, string(data[:n])), data[n:]
		case kind == valueBlob && fits:
			values, data = append(values, data[:n:n]), data[n:]
		default:
			err = damaged("a value is damaged")
		}
	}
	return head[0], values, size, err
}

// head returns the format of a dump that is of this database.
func (d dumpReader) head(db *DB) (int, error) {
	if magic, err := d.read(len(dumpMagic)); err != nil {
		return 0, err
	} else if string(magic) != dumpMagic {
		return 0, damaged("it does not begin with %q, and may be from a later version", dumpMagic)
	}
	kind, values, _, err := d.record()
	if err != nil {
		return 0, err
	}
	if kind != recordHead || len(values) != 2 || values[0] != any(db.name) {
		return 0, damaged("it is not of the database %q", db.name)
	}
	format, _ := values[1].(int64)
	if err := db.checkFormat(int(format)); err != nil {
		return 0, damaged("%v", err)
	}
	return int(format), nil
}

// Load fills an empty database from a dump of either kind, in this format or an earlier one, whole or not
// at all. It reads no further than the dump's end, in small pieces, so give it a bufio.Reader. Unless they
// are nil, before and after are called in its transaction: one before it looks for rows, and one last.
func (db *DB) Load(ctx context.Context, r io.Reader, before, after func(*sql.Tx) error) error {
	dump := dumpReader{r, sha256.New()}
	format, err := dump.head(db)
	if err != nil {
		return err
	}
	return db.Transact(ctx, func(tx *sql.Tx) error {
		for _, step := range []func(*sql.Tx) error{
			func(tx *sql.Tx) error { return db.bePatient(ctx, tx) },
			before,
			func(tx *sql.Tx) error { return db.emptyAt(ctx, tx, format) },
			func(tx *sql.Tx) error { return db.fill(ctx, tx, dump) },
			func(tx *sql.Tx) error { return db.advanceCounters(ctx, tx) },
			func(tx *sql.Tx) error { return db.apply(ctx, tx, db.migrations[format:]) },
			after,
		} {
			if step == nil {
				continue
			}
			if err := step(tx); err != nil {
				return err
			}
		}
		return nil
	})
}

// HasRows reports whether any table has one.
func (db *DB) HasRows(ctx context.Context, tx *sql.Tx) (used bool, err error) {
	tables, err := db.tables(ctx, tx)
	for i := 0; i < len(tables) && err == nil && !used; i++ {
		used, err = hasRows(ctx, tx, tables[i])
	}
	return used, err
}

func hasRows(ctx context.Context, tx *sql.Tx, table string) (used bool, err error) {
	err = tx.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM "+quote(table)+")").Scan(&used)
	return used, err
}

// emptyAt keeps other writers out, makes sure that there is no row, and takes the tables back to a format.
func (db *DB) emptyAt(ctx context.Context, tx *sql.Tx, format int) error {
	tables, err := db.tables(ctx, tx)
	if err != nil {
		return err
	}
	for _, table := range slices.Backward(tables) {
		if db.Shared() {
			if _, err := tx.ExecContext(ctx, "LOCK TABLE "+quote(table)+" IN EXCLUSIVE MODE"); err != nil {
				return err
			}
		}
		if used, err := hasRows(ctx, tx, table); err != nil {
			return err
		} else if used {
			return ErrNotEmpty
		}
		if format < len(db.migrations) {
			if _, err := tx.ExecContext(ctx, "DROP TABLE "+quote(table)+db.Pick("", " CASCADE")); err != nil {
				return err
			}
		}
	}
	if format < len(db.migrations) {
		return db.apply(ctx, tx, db.migrations[:format])
	}
	return nil
}

// An insertion is rows on their way into one table.
type insertion struct {
	table   string
	columns []string
	values  []any
	size    int
}

func (in *insertion) flush(ctx context.Context, tx *sql.Tx) error {
	if len(in.values) == 0 {
		return nil
	}
	row := ",(" + strings.Repeat(",?", len(in.columns))[1:] + ")"
	_, err := tx.ExecContext(ctx, "INSERT INTO "+quote(in.table)+" ("+strings.Join(in.columns, ",")+") VALUES "+strings.Repeat(row, len(in.values)/len(in.columns))[1:], in.values...)
	if in.values, in.size = nil, 0; err != nil && ctx.Err() == nil && !errors.Is(err, ErrUnavailable) {
		return damaged("the table %s: %.300v", in.table, err)
	}
	return err
}

func (db *DB) fill(ctx context.Context, tx *sql.Tx, dump dumpReader) error {
	tables, err := db.tables(ctx, tx)
	if err != nil {
		return err
	}
	var in insertion
	for {
		sum := dump.sum.Sum(nil)
		kind, values, size, err := dump.record()
		if err == nil && (kind != recordRow || len(in.values) >= batchValues || in.size >= batchBytes) {
			err = in.flush(ctx, tx)
		}
		switch {
		case err != nil:
			return err
		case kind == recordRow && len(values) == len(in.columns) && in.table != "":
			in.values, in.size = append(in.values, values...), in.size+size
		case kind == recordTable && len(values) > 1:
			if in = (insertion{table: fmt.Sprint(values[0])}); !slices.Contains(tables, in.table) {
				return damaged("there is no table %.80q", in.table)
			}
			for _, column := range values[1:] {
				in.columns = append(in.columns, quote(fmt.Sprint(column)))
			}
		case kind == recordEnd && len(values) == 1:
			if want, _ := values[0].([]byte); !bytes.Equal(want, sum) {
				return damaged("it does not match its hash")
			}
			return nil
		default:
			return damaged("a record is out of place")
		}
	}
}

// advanceCounters has PostgreSQL number new rows after those that were loaded, as SQLite does by itself.
func (db *DB) advanceCounters(ctx context.Context, tx *sql.Tx) error {
	if !db.Shared() {
		return nil
	}
	statements, err := Column[string](ctx, tx, `SELECT format('SELECT setval(%L, max(%I)) FROM %I HAVING max(%2$I) > 0',
		pg_get_serial_sequence(quote_ident(table_name), column_name), column_name, table_name) FROM information_schema.columns
		WHERE table_schema = current_schema() AND (is_identity = 'YES' OR column_default LIKE 'nextval%')`)
	for i := 0; err == nil && i < len(statements); i++ {
		_, err = tx.ExecContext(ctx, statements[i])
	}
	return err
}
