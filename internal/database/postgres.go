package database

import (
	"cmp"
	"context"
	"crypto/tls"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Postgres names a database on a server.
type Postgres struct {
	// URL is as libpq reads it, with a user and no password. Its sslmode is verify-full unless it has another.
	URL string `yaml:"url,omitempty"`
	// PasswordFile is read for each new connection, so it can be replaced at any time.
	PasswordFile string `yaml:"password_file,omitempty"`
	// CAFile has the CAs by which the server is verified, in place of the host's.
	CAFile string `yaml:"ca_file,omitempty"`
	// Connections bounds each database's readers, and its writers. By default it is 8.
	Connections int `yaml:"connections,omitempty"`
	// Dialer, if set, makes the connections.
	Dialer interface {
		DialContext(ctx context.Context, network, address string) (net.Conn, error)
	} `yaml:"-"`
}

const (
	connectTimeout = 5 * time.Second
	// silenceTimeout is how long either end waits for a machine that has gone without a word.
	silenceTimeout = 15 * time.Second
)

// Check says what is wrong with it, without reading a file.
func (p Postgres) Check() error {
	scheme, rest, _ := strings.Cut(p.URL, "://")
	rest, query, _ := strings.Cut(rest, "?")
	user, rest, hasUser := strings.Cut(rest, "@")
	hosts, name, _ := strings.Cut(rest, "/")
	options, err := url.ParseQuery(query)
	switch {
	case strings.Contains(user, ":") && hasUser, options.Has("password"):
		return errors.New("url must not have the password; put that in password_file")
	case scheme != "postgres" && scheme != "postgresql", user == "", hosts == "", name == "", err != nil:
		return errors.New("url must be like postgres://USER@HOST:5432/DATABASE")
	case p.Connections < 0 || p.Connections == 1 || p.Connections > 256:
		return errors.New("connections must be from 2 to 256")
	}
	return nil
}

func (p Postgres) config(schema string) (*pgx.ConnConfig, error) {
	if err := p.Check(); err != nil {
		return nil, err
	}
	base, query, _ := strings.Cut(p.URL, "?")
	given, _ := url.ParseQuery(query)
	// The library's own default would go on in the clear if anyone in between said that there is no TLS.
	for name, value := range map[string]string{"sslmode": "verify-full", "sslrootcert": p.CAFile} {
		if value != "" && !given.Has(name) {
			query += "&" + name + "=" + url.PathEscape(value)
		}
	}
	config, err := pgx.ParseConfig(base + "?" + strings.TrimPrefix(query, "&"))
	if err != nil {
		return nil, err
	}
	config.ConnectTimeout, config.DialFunc = cmp.Or(config.ConnectTimeout, connectTimeout), dialer.DialContext
	if p.Dialer != nil {
		config.DialFunc = p.Dialer.DialContext
	}
	maps.Copy(config.RuntimeParams, map[string]string{
		"search_path": schema, "application_name": schema, "default_transaction_isolation": "read committed",
		// So that a process that is frozen or cut off lets go of its locks.
		"idle_in_transaction_session_timeout": "30s", "tcp_user_timeout": silenceTimeout.String(), "tcp_keepalives_idle": "5", "tcp_keepalives_interval": "5",
	})
	return config, nil
}

var dialer = net.Dialer{
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 2},
	Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silenceTimeout.Milliseconds())) // Only TCP has it.
		})
	},
}

func (p Postgres) readPassword(_ context.Context, config *pgx.ConnConfig) error {
	if p.PasswordFile == "" {
		return nil
	}
	text, err := os.ReadFile(p.PasswordFile)
	config.Password = strings.TrimRight(string(text), "\r\n")
	return err
}

// insistOnSync undoes a server's setting that would lose what has been acknowledged, and leaves any stricter one.
func insistOnSync(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'")
	return err
}

// mayBeClosed picks the pooled connections to try before they are used. By itself pgx tries only those that have been idle
// for a second, so after a quick restart of the server each of the others would fail a call. A server that hangs up leaves
// something to read.
func mayBeClosed(_ context.Context, pooled stdlib.ShouldPingParams) bool {
	conn := pooled.Conn.PgConn().Conn()
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	socket, ok := conn.(syscall.Conn)
	if !ok || pooled.IdleDuration > time.Second {
		return true
	}
	quiet := false
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
			quiet = errors.Is(err, unix.EAGAIN)
		})
	}
	return !quiet
}

func (db *DB) openSchema(ctx context.Context, p Postgres) (*DB, error) {
	config, err := p.config(db.schema)
	if err != nil {
		return nil, fmt.Errorf("PostgreSQL: %w", err)
	}
	readOnly := config.Copy()
	readOnly.RuntimeParams["default_transaction_read_only"] = "on"
	outage, connections := &outage{schema: db.schema}, cmp.Or(p.Connections, 8)
	password, check := stdlib.OptionBeforeConnect(p.readPassword), stdlib.OptionShouldPing(mayBeClosed)
	db.server = &connector{stdlib.GetConnector(*config, password, check, stdlib.OptionAfterConnect(insistOnSync)), outage}
	db.writer = sql.OpenDB(db.server)
	db.Reader = sql.OpenDB(&connector{stdlib.GetConnector(*readOnly, password, check), outage})
	for _, pool := range []*sql.DB{db.writer, db.Reader} {
		pool.SetMaxOpenConns(connections)
		pool.SetMaxIdleConns(connections)
		pool.SetConnMaxIdleTime(time.Minute)
	}
	if err := db.migrate(ctx); err != nil {
		if down, ok := errors.AsType[*unavailable](err); ok {
			// This one is for the operator, who must mend a wrong password or CA, and need only wait for the rest.
			if err = down.cause; isTransient(err) {
				err = fmt.Errorf("%w: %w", ErrUnavailable, err)
			}
		}
		return nil, errors.Join(fmt.Errorf("opening the schema %s in PostgreSQL at %s: %w", db.schema, config.Host, err), db.Close())
	}
	return db, nil
}

// Notify tells all who Listen a text of 1 to 7000 bytes, once tx has been committed. In SQLite it does nothing.
func (db *DB) Notify(ctx context.Context, tx *sql.Tx, text string) error {
	if !db.Shared() {
		return nil
	}
	_, err := tx.ExecContext(ctx, "SELECT pg_notify(?, ?)", db.schema, text)
	return err
}

// Listen calls heard with each such text from any process, until ctx ends. It calls it with "" whenever
// some may have been missed. In SQLite it returns at once.
func (db *DB) Listen(ctx context.Context, heard func(text string)) {
	for pause := time.Duration(0); db.Shared() && wait.Sleep(ctx, pause); pause = 500 * time.Millisecond {
		c, err := db.server.connect(ctx)
		if err != nil {
			continue
		}
		if _, err = c.Conn.Conn().Exec(ctx, "LISTEN "+db.schema); err == nil {
			heard("")
		}
		for err == nil {
			notice, failed := c.Conn.Conn().WaitForNotification(ctx)
			if err = failed; err == nil {
				heard(notice.Payload)
			}
		}
		c.Close()
	}
}
