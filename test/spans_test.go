package test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/lab/provider"
)

// exportOf writes OTLP's JSON for a span that has a prompt, and that claims a sandbox.
func exportOf(prompt, sandbox string) string {
	return fmt.Sprintf(`{"resourceSpans": [{"resource": {"attributes": [{"key": "firebreak.sandbox", "value": {"stringValue": %q}}]}, "scopeSpans": [{"spans": [
		{"attributes": [{"key": "gen_ai.input.messages", "value": {"stringValue": %q}}]}]}]}]}`, sandbox, `[{"role": "user", "parts": [{"type": "text", "content": "`+prompt+`"}]}]`)
}

func exportBy(t *testing.T, conn *grpc.ClientConn, export string) error {
	req := &collectorv1.ExportTraceServiceRequest{}
	check(t, protojson.Unmarshal([]byte(export), req))
	_, err := collectorv1.NewTraceServiceClient(conn).Export(t.Context(), req, grpc.UseCompressor(gzip.Name))
	return err
}

func TestAgentsReportTheirOwnSteps(t *testing.T) {
	t.Parallel()
	w := shared(t)
	api, secret := w.site(t, provider.Script(func([]byte) provider.Turn { return provider.Turn{Text: "ok", Input: 9, Output: 1} })), w.newSecret(t, "")
	g := w.guestFrom(t, "channels: {model: {hosts: [%s]}}\ncredentials: [{name: key, host: other.test, secret: %s, header: X-Key}]", api.name, secret)
	name, d, other := g.GetEngagement(), &diary{guest: g}, w.engagement(t)
	token, foreign := w.token(t, "default", "agent", "-e", name), w.token(t, "default", "agent", "-e", other)
	agent := w.as(t, token, "")
	const (
		collector = "http://" + guestnet.CollectorName + ":4318"
		capture   = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"
		tokens    = "\ntokens: 30 in, 0 cached, 4 out"
	)
	work := "system: Stay in scope.\nprompt: " + blanked(secret.value) + "\nreasoning: Who am I?\ntool_call sh c1: {\"command\":\"id\"}" + tokens + "\ntool_result sh c1: root\ntext: Done." + tokens
	python := append(pythonClient("spans.py"), secret.value)
	step := func(kind, text string) []*firebreakv1.Step { return []*firebreakv1.Step{{Kind: kind, Text: text}} }
	part := func(name string, f func(t *testing.T)) {
		t.Run(name, func(t *testing.T) {
			d.t = t
			d.next()
			f(t)
		})
	}

	part("on one timeline with commands and flows", func(t *testing.T) {
		record := func(steps []*firebreakv1.Step) {
			check(t, agent.RecordTrajectory(t.Context(), &firebreakv1.RecordTrajectoryRequest{Engagement: name, Sandbox: g.GetId(), Steps: steps}))
		}
		early := step("reasoning", "first\x1b[2J\rforged\n    9 line")
		early[0].Time = timestamppb.Now()
		record(step("tool_call", "second"))
		g.sh("curl -sS %s/v1/traces -H 'Content-Type: application/json' -d '%s'; ! curl -s 198.51.100.1", collector, exportOf("third", ""))
		record(early)
		text := w.ok(t, "trajectory", "-e", name, "--sandbox", g.GetId())
		rest := text
		for _, want := range []string{
			"sandbox.create", `| first\x1b[2J\rforged` + "\n      |     9 line", "[reported by the harness]\n      | second", "command.start",
			"[reported by the guest]\n      | third", "deny tcp 198.51.100.1:80", "command.end",
		} {
			var found bool
			if _, rest, found = strings.Cut(rest, want); !found {
				t.Fatalf("%q is missing, or out of order, in:\n%s", want, text)
			}
		}
		contains(t, text, " process ")
		equal(t, "whether it has an escape", strings.ContainsAny(text, "\x1b\r"), false)

		follow := w.access.Command(t.Context(), "trajectory", "-e", name, "--follow", "--json")
		out, err := follow.StdoutPipe()
		check(t, err)
		check(t, w.Host.Do(follow.Start))
		defer time.AfterFunc(patience, func() { _ = follow.Process.Kill() }).Stop()
		seen := map[string]int{}
		for lines := bufio.NewScanner(out); lines.Scan(); {
			var line struct{ Kind, Text, Witness string }
			check(t, json.Unmarshal(lines.Bytes(), &line))
			if seen[line.Witness+" "+line.Kind+" "+line.Text]++; line.Text == "third" {
				record(step("text", "live"))
			} else if line.Text == "live" {
				check(t, follow.Process.Signal(os.Interrupt))
			}
		}
		check(t, follow.Wait())
		equal(t, "what was followed", fmt.Sprint(seen["guest prompt third"], seen["harness text live"], seen["host command.start "]), "1 1 1")
	})

	part("by OTLP from inside", func(t *testing.T) {
		s := g.standIn().over(t, lab.HTTP1)
		s.run("%s OTEL_EXPORTER_OTLP_ENDPOINT=%s OTEL_EXPORTER_OTLP_COMPRESSION=gzip %s", capture, collector, strings.Join(python, " "))
		equal(t, "from Python", d.next(), work)
		d.all(g.GetId(), firebreakv1.Witness_WITNESS_GUEST, "otlp")

		conn, err := grpc.NewClient("passthrough:///"+guestnet.CollectorName+":4317", grpc.WithTransportCredentials(insecure.NewCredentials()), s.dialOption())
		check(t, err)
		defer conn.Close()
		check(t, exportBy(t, conn, exportOf("by gRPC", "sb-another")))
		for _, version := range httpVersions {
			s, url := s.over(t, version), "https://"+guestnet.CollectorName+"/v1/traces"
			equal(t, "the answer", s.send("POST", url, exportOf(string(version), ""), "Content-Type", "application/json").passed(t), "{}")
			a := s.send("POST", url, "{", "Content-Type", "application/json")
			equal(t, "the status for a broken export", a.status, http.StatusBadRequest)
			contains(t, a.body, "cannot be read")
		}
		equal(t, "the other forms", d.next(), "prompt: by gRPC\nprompt: HTTP/1.1\nprompt: HTTP/2.0")
		d.all(g.GetId(), firebreakv1.Witness_WITNESS_GUEST, "otlp")

		s.send("POST", api.url("/v1/messages"), chatOf("", "by gRPC")).passed(t)
		contains(t, d.next(), "prompt: by gRPC") // What a guest has claimed keeps nothing that the proxy sees out of the log.
	})

	part("by OTLP from outside", func(t *testing.T) {
		config, err := w.access.Config()
		check(t, err)
		ca := t.TempDir() + "/ca.pem"
		check(t, os.WriteFile(ca, []byte(config.CA), 0o600))
		cmd := exec.CommandContext(t.Context(), python[0], python[1:]...)
		cmd.Env = []string{
			capture, "OTEL_EXPORTER_OTLP_ENDPOINT=https://" + config.Address, "OTEL_EXPORTER_OTLP_CERTIFICATE=" + ca,
			"OTEL_EXPORTER_OTLP_HEADERS=authorization=Bearer%20" + token, "OTEL_RESOURCE_ATTRIBUTES=firebreak.sandbox=" + g.GetId(),
		}
		equal(t, "Python", w.finish(t, cmd), run{})
		equal(t, "from Python", d.next(), work)
		check(t, exportBy(t, agent.Conn(), exportOf("by gRPC", g.GetId())))
		equal(t, "by gRPC", d.next(), "prompt: by gRPC")
		d.all(g.GetId(), firebreakv1.Witness_WITNESS_HARNESS, "otlp")

		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(config.CA))
		transport := &http.Transport{DialContext: w.Direct().DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
		defer transport.CloseIdleConnections()
		outside := standIn{guest: guest{t: t}, client: &http.Client{Transport: transport}}
		for bearer, want := range map[string]int{
			"": http.StatusUnauthorized, w.token(t, "default", "auditor"): http.StatusForbidden, foreign: http.StatusNotFound, w.token(t, "default", "admin"): http.StatusOK,
		} {
			a := outside.send("POST", "https://"+config.Address+"/v1/traces", exportOf(fmt.Sprint(want), "sb-unknown"),
				"Content-Type", "application/json", "Authorization", "Bearer "+bearer, "Firebreak-Engagement", name)
			equal(t, "the status of "+a.String(), a.status, want)
		}
		wantCode(t, exportBy(t, w.as(t, w.token(t, "default", "operator"), "").Conn(), exportOf("no", "")), codes.PermissionDenied, "may not")
		equal(t, "what was taken", d.next(), "prompt: 200")
		d.all("", firebreakv1.Witness_WITNESS_HARNESS, "otlp")
	})

	part("by the API", func(t *testing.T) {
		record := func(as *world, engagement, sandbox string, steps []*firebreakv1.Step) error {
			return as.RecordTrajectory(t.Context(), &firebreakv1.RecordTrajectoryRequest{Engagement: engagement, Sandbox: sandbox, Steps: steps})
		}
		stranger, good := w.as(t, foreign, ""), step("prompt", "a")
		wantCode(t, record(stranger, name, "", good), codes.NotFound, name)
		wantCode(t, record(stranger, other, g.GetId(), good), codes.NotFound, g.GetId())
		wantCode(t, record(w, other, g.GetId(), good), codes.NotFound, g.GetId())
		wantCode(t, record(agent, name, "sb-unknown", good), codes.NotFound, "sb-unknown")
		wantCode(t, record(agent, name, "", step("musing", "a")), codes.InvalidArgument, "steps[0].kind")
		wantCode(t, record(agent, name, "", nil), codes.InvalidArgument, "no steps")

		check(t, w.DeleteSandbox(t.Context(), g.GetId()))
		long := strings.Repeat("x", 2<<20)
		check(t, record(agent, name, g.GetId(), step("tool_result", long+secret.value+token)))
		equal(t, "whether it is whole, and scrubbed", d.next() == "tool_result: "+long+blanked(secret.value+token), true)
		d.all(g.GetId(), firebreakv1.Witness_WITNESS_HARNESS, "api")
		equal(t, "whether it names its token", d.events[0].GetActor() != "" && strings.Contains(token, d.events[0].GetActor()), true)

		w.ok(t, "engagement", "close", other)
		wantCode(t, record(w, other, "", good), codes.FailedPrecondition, "closed")
	})
}

func (s standIn) dialOption() grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return s.DialContext(ctx, "tcp", address) })
}
