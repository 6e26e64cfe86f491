package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const (
	// nobody runs the server for root, which PostgreSQL refuses to be.
	nobody       = 65534
	passwordFile = "password"
)

// Postgres is a running server. Its user "firebreak" owns the databases, and has no other right.
type Postgres struct {
	server
	bin, port, password string
}

// StartPostgres returns once it takes connections. It has the database "firebreak".
func StartPostgres(ctx context.Context, site Site) (_ *Postgres, err error) {
	p := &Postgres{password: rand.Text()}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	if p.server, err = newServer(site, "postgres"); err != nil {
		return nil, err
	}
	ports, err := site.freePorts(1)
	if err = errors.Join(err, p.write(passwordFile, []byte(p.password+"\n"))); err != nil {
		return nil, err
	}
	for _, name := range []string{".", certificateFile, keyFile, passwordFile} {
		if os.Geteuid() == 0 {
			err = errors.Join(err, os.Chown(p.path(name), nobody, nobody))
		}
	}
	if p.port = ports[0]; err == nil {
		err = p.find(ctx)
	}
	if err != nil {
		return nil, err
	}
	output, err := p.command(ctx, "initdb", "--pgdata=data", "--username=postgres", "--pwfile="+passwordFile, "--auth=scram-sha-256",
		"--encoding=UTF8", "--no-locale", "--no-sync", "--wal-segsize=1").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("initdb: %w: %s", err, output)
	}
	if err := p.write("data/pg_hba.conf", []byte("hostssl all all all scram-sha-256\n")); err != nil {
		return nil, err
	}
	if err := p.Start(ctx); err != nil {
		return nil, err
	}
	return p, p.admin(ctx, "CREATE USER firebreak PASSWORD '"+p.password+"'", "CREATE DATABASE firebreak OWNER firebreak")
}

// find takes the host's programs, or else those that set-up has unpacked.
func (p *Postgres) find(ctx context.Context) error {
	const pattern = "usr/lib/postgresql/*/bin/initdb"
	if found, _ := filepath.Glob("/" + pattern); len(found) > 0 {
		p.bin = filepath.Dir(found[len(found)-1])
		return nil
	}
	// The checkout may be where nobody cannot read it.
	output, err := exec.CommandContext(ctx, "cp", "-RL", "--preserve=mode", filepath.Join(installed(), "postgresql", "usr"), p.dir).CombinedOutput()
	found, _ := filepath.Glob(p.path(pattern))
	if err != nil || len(found) == 0 {
		return fmt.Errorf("PostgreSQL is not installed; run scripts/install-test-programs.sh: %s", output)
	}
	p.bin = filepath.Dir(found[len(found)-1])
	return nil
}

func (p *Postgres) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(p.bin, program), args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = p.dir, []string{"PATH=/usr/bin:/bin"}, &syscall.SysProcAttr{}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

// Start starts it again, with its data and at its address.
func (p *Postgres) Start(ctx context.Context) error {
	cmd := p.command(context.WithoutCancel(ctx), "postgres", "-D", "data", "-h", p.site.host(), "-p", p.port, "-k", "", "--ssl=on",
		"--ssl_cert_file="+p.path(certificateFile), "--ssl_key_file="+p.path(keyFile), "--max_connections=300", "--shared_buffers=64MB", "--jit=off")
	return p.start(ctx, cmd, syscall.SIGQUIT, func(ctx context.Context) error { return p.admin(ctx) })
}

// Stop ends it as a crash would, with no checkpoint.
func (p *Postgres) Stop() { p.stop(syscall.SIGQUIT) }

// Close stops it and removes its data.
func (p *Postgres) Close() {
	p.Stop()
	os.RemoveAll(p.dir)
}

func (p *Postgres) url(user, name string) string {
	return "postgres://" + user + "@" + net.JoinHostPort(p.site.host(), p.port) + "/" + name
}

func (p *Postgres) admin(ctx context.Context, statements ...string) error {
	config, err := pgx.ParseConfig(p.url("postgres", "postgres") + "?sslmode=require")
	if err != nil {
		return err
	}
	config.Password, config.DialFunc = p.password, p.site.DialContext
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	for i := 0; err == nil && i < len(statements); i++ {
		_, err = conn.Exec(ctx, statements[i])
	}
	return errors.Join(err, conn.Close(ctx))
}

// NewDatabase makes an empty one, and returns its name.
func (p *Postgres) NewDatabase(ctx context.Context) (string, error) {
	name := "firebreak_" + strings.ToLower(rand.Text())
	return name, p.admin(ctx, "CREATE DATABASE "+name+" OWNER firebreak")
}

// Config is how this process reaches a database, from whichever namespace it is in.
func (p *Postgres) Config(name string) database.Postgres {
	config := database.Postgres{URL: p.url("firebreak", name), PasswordFile: p.path(passwordFile), CAFile: p.path(certificateFile)}
	if p.site.Namespace != nil {
		config.Dialer = p.site
	}
	return config
}

// ConfigIn is Config for a service. It puts the files that it names in the service's directory.
func (p *Postgres) ConfigIn(dir, name string) (database.Postgres, error) {
	password, errPassword := p.share(passwordFile, dir, "postgres.password")
	ca, errCA := p.share(certificateFile, dir, "postgres-ca.pem")
	return database.Postgres{URL: p.url("firebreak", name), PasswordFile: password, CAFile: ca}, errors.Join(errPassword, errCA)
}

// NewPostgres starts one on the loopback address, until the test ends.
func NewPostgres(t testing.TB) *Postgres {
	t.Helper()
	p, err := StartPostgres(t.Context(), Site{})
	testenv.Check(t, err)
	t.Cleanup(p.Close)
	return p
}

// Place returns a new, empty database.
func (p *Postgres) Place(t testing.TB) database.Place {
	t.Helper()
	name, err := p.NewDatabase(t.Context())
	testenv.Check(t, err)
	return database.Place{Dir: t.TempDir(), Postgres: p.Config(name), Service: "test"}
}

// SQLite returns a new, empty directory for files.
func SQLite(t testing.TB) database.Place { return database.Place{Dir: t.TempDir(), Service: "test"} }

// EachDatabase runs a suite on SQLite and on PostgreSQL. Each call of place gives a new, empty one.
func EachDatabase(t *testing.T, suite func(t *testing.T, place func(testing.TB) database.Place)) {
	t.Run("sqlite", func(t *testing.T) { suite(t, SQLite) })
	t.Run("postgres", func(t *testing.T) { suite(t, NewPostgres(t).Place) })
}
