package policy_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A sighting is a request as a server gave it to the application.
type sighting struct {
	// Client tells the streams apart: each comes from a loopback address of its own.
	Client                                string
	Method, Host, Path, Override, Upgrade string
}

// A server is a real one on loopback. stop ends it, and returns all that it saw.
type server struct {
	name, addr string
	stop       func() []sighting
}

func startGo(t *testing.T) server {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, err)
	var mu sync.Mutex
	var seen []sighting
	s := &http.Server{ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		client, _, _ := net.SplitHostPort(r.RemoteAddr)
		override := r.Header.Get("X-HTTP-Method-Override") + r.Header.Get("X_HTTP_Method_Override") + r.URL.Query().Get("_method")
		mu.Lock()
		seen = append(seen, sighting{client, r.Method, r.Host, r.URL.Path, override, r.Header.Get("Upgrade")})
		mu.Unlock()
		_, _ = io.Copy(io.Discard, r.Body)
	})}
	go func() { _ = s.Serve(listener) }()
	t.Cleanup(func() { s.Close() })
	return server{"net/http", listener.Addr().String(), func() []sighting {
		testenv.Check(t, s.Shutdown(t.Context()))
		mu.Lock()
		defer mu.Unlock()
		return seen
	}}
}

const nginxConfig = `
daemon off; pid DIR/pid; error_log stderr emerg;
events {}
http {
  client_body_temp_path DIR; proxy_temp_path DIR; fastcgi_temp_path DIR; uwsgi_temp_path DIR; scgi_temp_path DIR;
  underscores_in_headers on; uninitialized_variable_warn off;
  log_format seen escape=json '{"Client":"$remote_addr","Method":"$request_method","Host":"$host","Path":"$uri",'
    '"Override":"$http_x_http_method_override$arg__method","Upgrade":"$http_upgrade"}';
  access_log DIR/seen seen if=$served;
  server { listen ADDR; location / { set $served 1; return 200; } }
}`

func startNginx(t *testing.T) server {
	program, err := exec.LookPath("nginx")
	if err != nil {
		if program, err = exec.LookPath(filepath.Join(string(testenv.Prefix()), "build", "host", "nginx")); err != nil {
			t.Skip("needs nginx on PATH or in build/host; run `make test`")
		}
	}
	// nginx takes a socket that is open already, so no other program can get the port in between.
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testenv.Check(t, err)
	defer listener.Close()
	socket, err := listener.File()
	testenv.Check(t, err)
	defer socket.Close()
	dir, addr := t.TempDir(), listener.Addr().String()
	config := filepath.Join(dir, "nginx.conf")
	testenv.Check(t, os.WriteFile(config, []byte(strings.NewReplacer("DIR", dir, "ADDR", addr).Replace(nginxConfig)), 0o600))
	cmd := exec.CommandContext(t.Context(), program, "-p", dir, "-c", config)
	cmd.Env, cmd.ExtraFiles, cmd.Stderr = []string{"NGINX=3;"}, []*os.File{socket}, t.Output()
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // So that it ends its worker.
	testenv.Check(t, cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	t.Cleanup(func() { _ = wait() })
	return server{"nginx", addr, func() (seen []sighting) {
		testenv.Check(t, cmd.Process.Signal(syscall.SIGQUIT))
		testenv.Check(t, wait())
		text, err := os.ReadFile(filepath.Join(dir, "seen"))
		testenv.Check(t, err)
		for line := range bytes.Lines(text) {
			var s sighting
			testenv.Check(t, json.Unmarshal(line, &s))
			seen = append(seen, s)
		}
		return seen
	}}
}

// send returns once the server has done all that it will with a stream.
func send(addr string, from netip.Addr, stream string) error {
	conn, err := net.DialTCP("tcp4", &net.TCPAddr{IP: from.AsSlice()}, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
	if err != nil {
		return err
	}
	defer conn.Close()
	// A server that has had enough may reset the connection at any point.
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, stream)
	_ = conn.CloseWrite()
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("no end to the answer to %q", stream)
	}
	return conn.SetLinger(0)
}
