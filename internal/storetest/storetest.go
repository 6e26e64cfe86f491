// Package storetest starts a real PostgreSQL and a real S3 server, SeaweedFS, for tests. Each speaks TLS,
// wants a password, has a temporary directory of its own, and ends with the process that started it.
// A server's Stop, Start and Close must not be called at once.
package storetest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	loopback = "127.0.0.1"
	// startTimeout catches hangs, not slowness.
	startTimeout = 5 * time.Minute
	// The files that a server shares with its clients.
	certificateFile, keyFile = "certificate.pem", "key.pem"
)

// A Site is where a server listens. The zero Site is this process's loopback address.
type Site struct {
	// Namespace is a lab node's, and Addr that node's IPv4 address.
	Namespace *thread.Namespace
	Addr      string
}

func (s Site) host() string {
	if s.Addr == "" {
		return loopback
	}
	return s.Addr
}

// do calls f on a thread of its own, in the namespace.
func (s Site) do(f func() error) error {
	if s.Namespace == nil {
		return thread.Run(f)
	}
	return s.Namespace.Do(f)
}

// DialContext connects from the site itself.
func (s Site) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = s.do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// freePorts returns some from below those that the kernel gives to clients, so that none is taken while its server is stopped.
func (s Site) freePorts(n int) (ports []string, err error) {
	err = s.do(func() error {
		for range 1000 {
			var pick [2]byte
			_, _ = rand.Read(pick[:])
			port := strconv.Itoa(10000 + (int(pick[0])<<8|int(pick[1]))%10000)
			if listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", net.JoinHostPort(s.host(), port)); err == nil {
				defer listener.Close()
				if ports = append(ports, port); len(ports) == n {
					return nil
				}
			}
		}
		return fmt.Errorf("no port is free on %s", s.host())
	})
	return ports, err
}

// installed returns the directory in which set-up puts the servers.
func installed() string {
	if dir := os.Getenv("FIREBREAK_TEST_SERVERS"); dir != "" {
		return dir
	}
	return filepath.Join(string(testenv.Prefix()), "build", "servers")
}

// A server is one process at a time, on the same directory and ports.
type server struct {
	site    Site
	dir     string
	process *os.Process
	exited  chan struct{}
}

func newServer(site Site, name string) (s server, err error) {
	s.site = site
	if s.dir, err = os.MkdirTemp("", "firebreak-"+name+"-"); err != nil {
		return s, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return s, err
	}
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 1, 0), IPAddresses: []net.IP{net.ParseIP(site.host())},
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	template.Subject.CommonName = name
	certificate, errCertificate := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, errKey := x509.MarshalPKCS8PrivateKey(key)
	return s, errors.Join(errCertificate, errKey,
		s.write(certificateFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})),
		s.write(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})))
}

func (s *server) path(name string) string { return filepath.Join(s.dir, name) }

func (s *server) write(name string, data []byte) error {
	return os.WriteFile(s.path(name), data, 0o600)
}

// share copies a file into a service's directory, and returns its name there.
func (s *server) share(name, dir, as string) (string, error) {
	data, err := os.ReadFile(s.path(name))
	return as, errors.Join(err, os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, as), data, 0o600))
}

// start returns once ready returns nil. orphaned is the signal that it gets if this process ends first.
func (s *server) start(ctx context.Context, cmd *exec.Cmd, orphaned syscall.Signal, ready func(context.Context) error) error {
	if s.process != nil {
		return nil
	}
	log, err := os.OpenFile(s.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Pdeathsig = s.dir, log, log, orphaned
	started, exited := make(chan error, 1), make(chan struct{})
	go func() {
		defer close(exited)
		// The signal comes when the thread ends, so that is kept for as long as the server runs.
		started <- s.site.do(func() error {
			if err := cmd.Start(); err != nil {
				return err
			}
			started <- nil
			_ = cmd.Wait()
			return nil
		})
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited

	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	go func() {
		select {
		case <-exited:
			cancel()
		case <-ctx.Done():
		}
	}()
	for err := ready(ctx); err != nil; err = ready(ctx) {
		if !wait.Sleep(ctx, 100*time.Millisecond) {
			s.stop(orphaned)
			text, _ := os.ReadFile(s.path("log"))
			return fmt.Errorf("%s did not start: %w\n%s", cmd.Path, err, text[max(len(text)-4000, 0):])
		}
	}
	return nil
}

func (s *server) stop(signal syscall.Signal) {
	if s.process != nil {
		_ = s.process.Signal(signal)
		<-s.exited
		s.process = nil
	}
}
