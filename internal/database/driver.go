package database

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrUnavailable means that PostgreSQL cannot be reached, or can take nothing for now. To gRPC it is Unavailable.
var ErrUnavailable = errors.New("the database is unavailable; try again")

// unavailable keeps its cause out of its text, since that names the server and may be shown to a guest.
type unavailable struct{ cause error }

func (u *unavailable) Error() string   { return ErrUnavailable.Error() }
func (u *unavailable) Unwrap() []error { return []error{ErrUnavailable, u.cause} }

// GRPCStatus gives it its code.
func (u *unavailable) GRPCStatus() *status.Status { return status.New(codes.Unavailable, u.Error()) }

// An outage logs the causes that errors leave out, one in each ten seconds.
type outage struct {
	schema string
	logged atomic.Int64
}

func (o *outage) wrap(cause error) error {
	if now := time.Now().Unix() / 10; o.logged.Swap(now) != now {
		slog.Warn("PostgreSQL is unavailable", "schema", o.schema, "error", cause)
	}
	return &unavailable{cause}
}

// A connector makes pgx's connections take SQLite's parameters, and say when the server is what has failed.
type connector struct {
	driver.Connector
	outage *outage
}

func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	made, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	return made, nil
}

func (c *connector) connect(ctx context.Context) (*conn, error) {
	made, err := c.Connector.Connect(ctx)
	if errors.Is(ctx.Err(), context.Canceled) && err != nil {
		return nil, ctx.Err()
	} else if err != nil {
		return nil, c.outage.wrap(err)
	}
	own, ok := made.(*stdlib.Conn)
	if !ok {
		return nil, errors.Join(fmt.Errorf("pgx has made a %T", made), made.Close())
	}
	return &conn{own, c.outage}, nil
}

type conn struct {
	*stdlib.Conn
	outage *outage
}

// isTransient reports whether an error is of a kind that time can mend.
func isTransient(err error) bool {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		// The connection, a conflict, a lack of room, a shutdown, the server's disk, or a primary that is one no longer.
		return slices.Contains([]string{"08", "40", "53", "57", "58"}, fmt.Sprintf("%.2s", refusal.Code)) || refusal.Code == "25006"
	}
	_, ofSocket := errors.AsType[*net.OpError](err)
	_, ofName := errors.AsType[*net.DNSError](err)
	return ofSocket || ofName || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, driver.ErrBadConn) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF)
}

func (c *conn) explain(err error) error {
	if err != nil && !errors.Is(err, context.Canceled) && (isTransient(err) || c.Conn.Conn().IsClosed()) {
		return c.outage.wrap(err)
	}
	return err
}

// CheckNamedValue converts arguments as SQLite's driver does.
func (*conn) CheckNamedValue(arg *driver.NamedValue) (err error) {
	arg.Value, err = driver.DefaultParameterConverter.ConvertValue(arg.Value)
	switch arg.Value {
	case true:
		arg.Value = int64(1)
	case false:
		arg.Value = int64(0)
	}
	return err
}

func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	statement, err := c.Conn.PrepareContext(ctx, numbered(query))
	return statement, c.explain(err)
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	result, err := c.Conn.ExecContext(ctx, numbered(query), args)
	return result, c.explain(err)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	rows, err := c.Conn.QueryContext(ctx, numbered(query), args)
	return rows, c.explain(err)
}

func (c *conn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	tx, err := c.Conn.BeginTx(ctx, options)
	if err != nil && ctx.Err() == nil && c.Conn.Conn().IsClosed() {
		err = errors.Join(err, driver.ErrBadConn) // Nothing has been done, so another connection may be tried.
	}
	return transaction{tx, c}, c.explain(err)
}

type transaction struct {
	driver.Tx
	conn *conn
}

func (t transaction) Commit() error { return t.conn.explain(t.Tx.Commit()) }

// numbered turns ? and ?N into $N, outside quotes and comments. As in SQLite, a bare one follows the highest so far.
func numbered(query string) string {
	var out strings.Builder
	for highest := 0; ; {
		i := strings.IndexAny(query, `?'"-`)
		if i < 0 {
			return out.String() + query
		}
		mark, rest := query[i:i+1], query[i+1:]
		out.WriteString(query[:i])
		switch {
		case mark == "?":
			query = strings.TrimLeft(rest, "0123456789")
			n, err := strconv.Atoi(rest[:len(rest)-len(query)])
			if err != nil {
				n = highest + 1
			}
			highest = max(highest, n)
			out.WriteString("$" + strconv.Itoa(n))
		case mark == "-" && !strings.HasPrefix(rest, "-"):
			out.WriteString(mark)
			query = rest
		default:
			_, query, _ = strings.Cut(rest, strings.Replace(mark, "-", "\n", 1))
			out.WriteString(mark + rest[:len(rest)-len(query)])
		}
	}
}
