package test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A receivedSpan is one as the OpenTelemetry Collector's receiver has understood it.
type receivedSpan struct {
	TraceID, SpanID, ParentSpanID, Name string
	service, text                       string
}

type spanReceiver struct {
	address string
	mu      sync.Mutex
	spans   []receivedSpan
}

func startSpanReceiver(t *testing.T, w *world) *spanReceiver {
	node := w.target(t)
	r := &spanReceiver{address: node.v4 + ":4317"}
	cmd := exec.Command("otlp-receiver", r.address)
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	check(t, errors.Join(stdinErr, stdoutErr, node.Do(cmd.Start)))
	t.Cleanup(func() { _, _ = stdin.Close(), cmd.Wait() })
	lines := bufio.NewReader(stdout)
	first, _ := lines.ReadString('\n')
	equal(t, "what the receiver says", first, "ready\n")
	go func() {
		for decoder := json.NewDecoder(lines); ; {
			var batch struct {
				ResourceSpans []struct {
					Resource   json.RawMessage
					ScopeSpans []struct{ Spans []json.RawMessage }
				}
			}
			if decoder.Decode(&batch) != nil {
				return
			}
			for _, resource := range batch.ResourceSpans {
				_, service, _ := strings.Cut(string(resource.Resource), `"firebreak-`)
				service, _, _ = strings.Cut(service, `"`)
				for _, scope := range resource.ScopeSpans {
					r.add(service, scope.Spans)
				}
			}
		}
	}()
	return r
}

func (r *spanReceiver) add(service string, spans []json.RawMessage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, text := range spans {
		span := receivedSpan{service: service, text: string(text)}
		_ = json.Unmarshal(text, &span) // The receiver wrote it.
		span.Name = span.Name[strings.LastIndexByte(span.Name, '/')+1:]
		r.spans = append(r.spans, span)
	}
}

func (r *spanReceiver) all() []receivedSpan {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.spans)
}

// oneTrace waits for the tree under the only root with a name that is about an id. Each of wanted is a service and a span of its.
func (r *spanReceiver) oneTrace(t *testing.T, name, about string, wanted ...string) (id string) {
	t.Helper()
	eventually(t, func() error {
		spans := r.all()
		roots := slices.DeleteFunc(slices.Clone(spans), func(s receivedSpan) bool {
			return s.Name != name || s.ParentSpanID != "" || !strings.Contains(s.text, about)
		})
		if len(roots) != 1 {
			return fmt.Errorf("%d traces begin with %s", len(roots), name)
		}
		id = roots[0].TraceID
		spans = slices.DeleteFunc(spans, func(s receivedSpan) bool { return s.TraceID != id })
		var found []string
		for _, span := range spans {
			if span != roots[0] && !slices.ContainsFunc(spans, func(s receivedSpan) bool { return s.SpanID == span.ParentSpanID }) {
				return fmt.Errorf("the %s's %s has no parent", span.service, span.Name)
			}
			found = append(found, span.service+" "+span.Name)
		}
		for _, want := range wanted {
			if !slices.Contains(found, want) {
				return fmt.Errorf("the trace of %s lacks %s: %q", name, want, found)
			}
		}
		return nil
	})
	return id
}

func (w *world) probe(t *testing.T, s *lab.Service, path string) (status int, text string) {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
		return w.Host.Dial(ctx, address)
	}}}
	reply, err := client.Get("http://" + s.Config.Metrics.Listen + path)
	check(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	check(t, err)
	return reply.StatusCode, string(body)
}

func (w *world) awaitReadiness(t *testing.T, want int, services ...*lab.Service) {
	t.Helper()
	for _, s := range services {
		eventually(t, func() error {
			if status, text := w.probe(t, s, "/readyz"); status != want {
				return fmt.Errorf("the %s says %s", s, text)
			}
			return nil
		})
	}
}

func TestAClusterCanBeWatched(t *testing.T) {
	w := private(t)
	receiver := startSpanReceiver(t, w)
	port := 9463
	var err error
	w.cluster, err = w.StartCluster(context.Background(), lab.ClusterOptions{
		Program: testenv.Prefix().Program(), Dir: w.dir, Driver: testenv.Driver(), Controls: 1, Hosts: 1,
		Env: []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + receiver.address, "OTEL_BSP_SCHEDULE_DELAY=200"},
		Configure: func(s *lab.Service) {
			port++
			s.Config.Metrics.Listen, s.Config.Log.Level = fmt.Sprint(s.Machine.Addr, ":", port), "debug"
		},
	})
	check(t, err)
	w.access = &w.cluster.Access
	w.Client, err = w.access.Client()
	check(t, err)
	w.awaitReadiness(t, http.StatusOK, w.cluster.Services...)
	only := func(role pki.Role) *lab.Service { return w.servicesIn(role)[0] }

	app, decoy := w.site(t, nil), w.site(t, nil)
	g := w.guestFrom(t, "scope: {include: [%s]}", app.name)
	g.fork(1)
	s := g.standIn()
	const guests = "11111111111111111111111111111111"
	held := s.begin("POST", app.url("/hunter2"), "hunter2", "Traceparent", "00-"+guests+"-2222222222222222-01")
	hold := s.awaitHold()
	s.approve(hold)
	(<-held).passed(t)
	s.run("curl -s http://%s; true", decoy.addr)
	s.awaitEvent("alert", func(*firebreakv1.Event) bool { return true })

	t.Run("Traces", func(t *testing.T) {
		create := receiver.oneTrace(t, "CreateSandbox", g.GetId(), "nodeagent CreateVM", "nodeagent evidence.commit", "proxy attach", "monitor Ingest")
		receiver.oneTrace(t, "ForkSandbox", "", "nodeagent TakeSnapshot", "nodeagent CreateVM", "proxy attach")
		contains(t, hold.GetTraceparent(), receiver.oneTrace(t, "hold", hold.GetId(), "proxy hold", "scheduler hold.answer", "proxy hold.release"))
		for _, span := range receiver.all() {
			if strings.Contains(span.text, "hunter2") || strings.Contains(span.text, guests) {
				t.Errorf("a span has what the guest sent: %s", span.text)
			}
			if span.ParentSpanID == "" && !slices.Contains([]string{"CreateJoinToken", "JoinNode", "CreateEngagement", "CreateSandbox", "ForkSandbox", "Exec", "ReadFile", "hold", "ApproveHold"}, span.Name) {
				t.Errorf("the %s began a trace with %s", span.service, span.Name)
			}
		}
		for _, role := range []pki.Role{pki.Scheduler, pki.NodeAgent} {
			contains(t, only(role).Log(), `"trace_id":"`+create)
		}
	})

	t.Run("Metrics", func(t *testing.T) {
		for role, wanted := range map[pki.Role][]string{
			pki.Etcd: {`etcd_server_has_leader`},
			pki.Scheduler: {
				`firebreak_leader`, `firebreak_sandboxes{state="running"}`, `firebreak_capacity_vms{part="free"}`, `firebreak_hold_events_total{event="approve"}`,
				`firebreak_call_duration_seconds_count{method="firebreak.v1.SandboxService/CreateSandbox"}`,
				`firebreak_call_duration_seconds_count{method="firebreak.v1.SandboxService/ForkSandbox"}`,
			},
			pki.NodeAgent: {`firebreak_sandbox_starts_total{from="template"}`, `firebreak_sandbox_starts_total{from="snapshot"}`, `firebreak_events_total{stage="sent"}`},
			pki.Proxy: {
				`firebreak_flows_total{channel="internet",verdict="deny"}`, `firebreak_http_requests_total{channel="target",verdict="allow"}`,
				`firebreak_hold_duration_seconds_count{outcome="approved"}`,
			},
			pki.Listener: {`firebreak_check_passing{check="storage"}`},
			pki.Monitor:  {`firebreak_check_passing{check="storage"}`, `firebreak_alerts_total{action="alert",detector="held"}`},
		} {
			var text string
			eventually(t, func() error {
				_, text = w.probe(t, only(role), "/metrics")
				page := metricstest.Parse(t, text)
				for _, series := range append(wanted, "firebreak_ready", "firebreak_certificate_expiry_timestamp_seconds", `firebreak_check_passing{check="etcd"}`) {
					if page.Series[series] <= 0 {
						return fmt.Errorf("the %s has no %s", role, series)
					}
				}
				return nil
			})
			metricstest.Promtool(t, text, "check", "metrics")
			for _, chosen := range []string{g.GetEngagement(), g.GetId(), hold.GetId(), app.name, decoy.addr, "hunter2"} {
				if strings.Contains(text, chosen) {
					t.Errorf("the %s's metrics have %s", role, chosen)
				}
			}
		}
	})

	t.Run("Stopping", func(t *testing.T) {
		// A command that is running when its scheduler is stopped finishes, and a stream that follows the log is ended.
		stream, err := w.Evidence.StreamEvents(t.Context(), &firebreakv1.StreamEventsRequest{Engagement: g.GetEngagement(), Follow: true, Kinds: []string{"command.start"}})
		check(t, err)
		finished := make(chan error, 1)
		go func() {
			_, err := w.Exec(t.Context(), g.GetId(), shell("sleep 3 # lingering"))
			finished <- err
		}()
		for text := ""; !strings.Contains(text, "lingering"); {
			reply, err := stream.Recv()
			check(t, err)
			text = reply.String()
		}
		only(pki.Scheduler).Stop()
		check(t, <-finished)
		for err == nil {
			_, err = stream.Recv()
		}
		wantCode(t, err, codes.Unavailable, "stopping")

		only(pki.Monitor).Stop()
		w.awaitReadiness(t, http.StatusServiceUnavailable, only(pki.Proxy), only(pki.NodeAgent), only(pki.Listener))
		w.revive(t, only(pki.Monitor), only(pki.Scheduler))
		w.awaitReadiness(t, http.StatusOK, w.cluster.Services...)
	})

	t.Run("Logs", func(t *testing.T) {
		for _, s := range w.cluster.Services {
			for line := range strings.Lines(s.Log()) {
				var fields struct{ Level, Msg, Service, Instance string }
				if err := json.Unmarshal([]byte(line), &fields); err != nil || fields.Msg == "" || fields.Service != string(s.Role) || fields.Instance != s.Machine.Name {
					t.Errorf("the %s logged %q", s, line)
				}
			}
		}
	})
}
