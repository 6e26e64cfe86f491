package service

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace/noop"
	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// A stage runs services in this process, and keeps their log.
type stage struct {
	t         *testing.T
	authority *pki.Authority

	mu  sync.Mutex
	log bytes.Buffer
}

func newStage(t *testing.T) *stage {
	t.Chdir(t.TempDir()) // For Run changes it.
	t.Setenv(LogVariable, "")
	authority, err := pki.OpenAuthority(filepath.Join(t.TempDir(), pki.AuthorityFile))
	testenv.Check(t, err)
	s, old := &stage{t: t, authority: authority}, slog.Default()
	logger, err := LogConfig{}.Logger(s, "test")
	testenv.Check(t, err)
	slog.SetDefault(logger)
	t.Cleanup(func() { slog.SetDefault(old) })
	return s
}

func (s *stage) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log.Write(p)
}

// logged returns the last line with a message.
func (s *stage) logged(message string) (found map[string]any) {
	s.t.Helper()
	testenv.Eventually(s.t, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		for line := range strings.Lines(s.log.String()) {
			var fields map[string]any
			if testenv.Check(s.t, json.Unmarshal([]byte(line), &fields)); fields["msg"] == message {
				found = fields
			}
		}
		if found == nil {
			return fmt.Errorf("%q is not in %s", message, &s.log)
		}
		return nil
	})
	return found
}

func (s *stage) issue(role pki.Role) (string, *pki.Credentials) {
	dir := s.t.TempDir()
	testenv.Check(s.t, s.authority.Issue(dir, pki.Identity{Role: role, Instance: "one"}))
	creds, err := pki.Load(dir)
	testenv.Check(s.t, err)
	return dir, creds
}

func loadText(t *testing.T, dir, more string) (Config, error) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	testenv.Check(t, os.WriteFile(path, fmt.Appendf(nil, "dir: %s\nlisten: 127.0.0.1:0\n%s", dir, more), 0o600))
	return LoadConfig(path)
}

// run returns what asks the service to stop, and then waits for it.
func (s *stage) run(role pki.Role, text string, ready func(string), main Main) (ask func(), ended func()) {
	dir, _ := s.issue(role)
	config, err := loadText(s.t, dir, text)
	testenv.Check(s.t, err)
	ctx, ask := context.WithCancel(s.t.Context())
	done := make(chan error, 1)
	go func() { done <- Run(ctx, role, config, ready, main) }()
	ended = sync.OnceFunc(func() { testenv.Check(s.t, <-done) })
	s.t.Cleanup(ended)
	return ask, ended
}

func (s *stage) etcd() (address string, stop func()) {
	dir, _ := s.issue(pki.Etcd)
	config := embed.NewConfig()
	config.Dir, config.LogLevel, config.TickMs, config.ElectionMs = filepath.Join(dir, "data"), "panic", 20, 200
	config.ListenClientUrls, config.ListenPeerUrls, config.EnableGRPCGateway = []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}, nil, false
	config.ClientTLSInfo = transport.TLSInfo{CertFile: filepath.Join(dir, pki.IdentityFile), KeyFile: filepath.Join(dir, pki.IdentityFile)}
	server, err := embed.StartEtcd(config)
	testenv.Check(s.t, err)
	stop = sync.OnceFunc(server.Close)
	s.t.Cleanup(stop)
	<-server.Server.ReadyNotify()
	return server.Clients[0].Addr().String(), stop
}

func (s *stage) get(path string) string {
	s.t.Helper()
	reply, err := http.Get(fmt.Sprint("http://", s.logged("serving metrics and probes")["address"], path))
	testenv.Check(s.t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	testenv.Check(s.t, err)
	return fmt.Sprint(reply.StatusCode, " ", string(text))
}

func (s *stage) await(path string, parts ...string) {
	s.t.Helper()
	testenv.Eventually(s.t, func() error {
		text := s.get(path)
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return fmt.Errorf("%s lacks %q: %s", path, part, text)
			}
		}
		return nil
	})
}

// slowProxy answers once it is released, if its service still runs.
type slowProxy struct {
	meshv1.UnimplementedProxyServiceServer
	entered, release chan struct{}
	running          func() error
}

func (p *slowProxy) FlushProxy(context.Context, *meshv1.FlushProxyRequest) (*meshv1.FlushProxyResponse, error) {
	close(p.entered)
	<-p.release
	return &meshv1.FlushProxyResponse{}, p.running()
}

func TestAServiceIsReadyOnlyWhileItCanWorkAndStopsInGoodOrder(t *testing.T) {
	s := newStage(t)
	etcd, stopEtcd := s.etcd()
	var monitor rpc.Lifecycle
	_, monitorCreds := s.issue(pki.Monitor)
	monitorAt, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, err)
	go rpc.Serve(monitor.In(t.Context()), rpc.NewMeshServer(monitorCreds), monitorAt) //nolint:errcheck // It ends with the test.

	proxy, start, address := &slowProxy{entered: make(chan struct{}), release: make(chan struct{})}, make(chan struct{}), make(chan string, 1)
	config := fmt.Sprintf("etcd: [%q]\nmonitor: %q\nmetrics: {listen: \"127.0.0.1:0\"}\nshutdown: {timeout: 2m}", etcd, monitorAt.Addr())
	ask, ended := s.run(pki.Proxy, config, func(at string) { address <- at }, func(ctx context.Context, env Env) error {
		listener, err := env.Listen(ctx)
		if err != nil {
			return err
		}
		server := rpc.NewMeshServer(env.Credentials)
		proxy.running = ctx.Err
		meshv1.RegisterProxyServiceServer(server, proxy)
		select {
		case <-start:
		case <-ctx.Done():
		}
		env.Ready(listener.Addr().String())
		return rpc.Serve(ctx, server, listener)
	})
	s.await("/readyz", "503 starting", "etcd: ok")
	s.await("/livez", "200 live")
	close(start)
	_, nodeagent := s.issue(pki.NodeAgent)
	conn, err := rpc.Dial(nodeagent, pki.Proxy, <-address)
	testenv.Check(t, err)
	defer conn.Close()
	state := func(ready bool, parts ...string) {
		t.Helper()
		if s.await("/readyz", parts...); (rpc.Ready(t.Context(), conn) == nil) != ready {
			t.Errorf("gRPC's health disagrees with %q", parts)
		}
	}

	state(false, "503 not ready", "monitor: failing")
	monitor.SetReady(true)
	state(true, "200 ready", "certificate: ok", "disk: ok", "etcd: ok", "monitor: ok")
	page := metricstest.Parse(t, strings.TrimPrefix(s.get("/metrics"), "200 "))
	page.Want(map[string]float64{`firebreak_ready`: 1, `firebreak_check_passing{check="etcd"}`: 1})
	if metricstest.Promtool(t, page.Text, "check", "metrics"); page.Series["firebreak_certificate_expiry_timestamp_seconds"] < float64(time.Now().Unix()) {
		t.Error("its certificate's expiry is missing")
	}
	s.await("/debug/pprof/", "404")
	stopEtcd()
	state(false, "503 not ready", "etcd: failing")
	s.await("/metrics", `firebreak_check_passing{check="etcd"} 0`, "firebreak_ready 0")
	s.await("/livez", "200 live")

	call := make(chan error, 1)
	go func() {
		_, err := meshv1.NewProxyServiceClient(conn).FlushProxy(t.Context(), &meshv1.FlushProxyRequest{Tenant: "acme", Engagement: "shop"}, grpc.WaitForReady(true))
		call <- err
	}()
	<-proxy.entered
	ask()
	s.await("/readyz", "503 stopping")
	time.Sleep(500 * time.Millisecond) // For it to end too soon, if it is going to.
	close(proxy.release)
	testenv.Check(t, <-call)
	ended()
	if line := s.logged("stopping"); line["service"] != "test" || line["instance"] != "one" {
		t.Errorf("it logged %v", line)
	}
}

func TestAServiceServesThroughItsDelayAndOneThatIsStartingStopsAtOnce(t *testing.T) {
	for _, started := range []bool{true, false} {
		s, running := newStage(t), make(chan struct{})
		delay := map[bool]time.Duration{true: time.Second, false: time.Hour}[started]
		ask, ended := s.run(pki.Scheduler, fmt.Sprintf("shutdown: {delay: %s}", delay), func(string) {}, func(ctx context.Context, env Env) error {
			if started {
				env.Ready("")
			}
			close(running)
			<-ctx.Done()
			if _, err := os.Stat(ResolvConfFile); err != nil || env.Roots == nil {
				return errors.New("a scheduler lacks its host's resolvers or CAs")
			}
			return nil
		})
		<-running
		began := time.Now()
		ask()
		if ended(); started && time.Since(began) < delay {
			t.Error("it did not wait")
		}
		if strings.Contains(s.log.String(), "serving metrics") {
			t.Error("it serves metrics by default")
		}
	}
}

func TestAServiceWithNoRoomForEvidenceIsNotReady(t *testing.T) {
	s := newStage(t)
	s.run(pki.Scheduler, "spool_mib: 1000000000000\nmetrics: {listen: \"127.0.0.1:0\"}", func(string) {}, func(ctx context.Context, env Env) error {
		env.Ready("")
		<-ctx.Done()
		return nil
	})
	s.await("/readyz", "503 not ready", "disk: failing")
	if line := s.logged("not ready"); !strings.Contains(fmt.Sprint(line["error"]), "MiB free") {
		t.Errorf("it logged %v", line)
	}
}

func TestBadTermsOfObservationAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		"metrics: {listen: 9464}": "metrics.listen", "log: {level: loud}": "log.level", "log: {format: xml}": "log.format",
		"shutdown: {timeout: 0s}": "shutdown.timeout", "shutdown: {delay: -1s}": "shutdown.delay", "shutdown: {delay: 2h}": "at most 1h",
	} {
		if _, err := loadText(t, "dir", text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestLogsFollowTheirLevelAndNameTheirTrace(t *testing.T) {
	const id = "11111111111111111111111111111111"
	ctx := tracing.Resume(t.Context(), "00-"+id+"-2222222222222222-01")
	for variable, want := range map[string]int{"": 1, "debug": 2, "error": 0} {
		t.Setenv(LogVariable, variable)
		var out bytes.Buffer
		logger, err := LogConfig{Level: "warn"}.Logger(&out, "proxy")
		testenv.Check(t, err)
		logger.InfoContext(ctx, "one")
		logger.WarnContext(ctx, "two\nlines")
		if strings.Count(out.String(), "\n") != want || strings.Count(out.String(), `"service":"proxy","trace_id":"`+id) != want {
			t.Errorf("with %q: %s", variable, &out)
		}
	}
	t.Setenv(LogVariable, "loud")
	if _, err := (LogConfig{}).Logger(io.Discard, "proxy"); err == nil || !strings.Contains(err.Error(), LogVariable) {
		t.Errorf("got %v", err)
	}
}

func TestTracingFollowsOpenTelemetrysVariables(t *testing.T) {
	const receiver = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for variables, want := range map[string][2]int{
		"": {0, 0}, receiver: {1000, 1000}, receiver + "OTEL_TRACES_SAMPLER=always_off": {0, 0}, receiver + "OTEL_SDK_DISABLED=true": {0, 0},
		receiver + "OTEL_TRACES_SAMPLER=parentbased_traceidratio OTEL_TRACES_SAMPLER_ARG=0.25": {100, 400},
	} {
		t.Run(variables, func(t *testing.T) {
			for variable := range strings.FieldsSeq("OTEL_EXPORTER_OTLP_ENDPOINT= " + variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			stop, err := startTracing(t.Context(), pki.Identity{Role: pki.Scheduler, Instance: "one"})
			testenv.Check(t, err)
			defer otel.SetTracerProvider(noop.NewTracerProvider())
			defer stop()
			sampled := 0
			for range 1000 {
				if _, span := tracing.Begin(t.Context(), "never sent"); span.IsRecording() {
					sampled++
				}
			}
			if sampled < want[0] || sampled > want[1] {
				t.Errorf("%d of 1,000 were sampled", sampled)
			}
		})
	}
}
