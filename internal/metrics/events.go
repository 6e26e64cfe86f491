package metrics

import (
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// What events say.
var (
	channel = oneOf("channel", "target", "tooling", "dependency", "model", "internet", "board", "listener", "service", "target-egress", "forbidden")
	verdict = oneOf("verdict", "allow", "hold", "deny", "shed")

	flows     = counter(proxies, "flows_total", "Flows that were judged.", channel, verdict)
	requests  = counter(proxies, "http_requests_total", "Guests' HTTP exchanges that have ended or were refused.", channel, verdict)
	queries   = counter(proxies, "dns_queries_total", "Guests' DNS queries that were judged.", channel, verdict)
	flowBytes = counter(proxies, "flow_bytes_total", "What flows that have ended carried, as their guests saw it.", channel, oneOf("direction", "sent", "received"))
	dropped   = counter(proxies, "stalled_packets_total", "Packets that were dropped unjudged: in a stall or a halt, or for coming too fast.")

	holds = counter(roles{pki.Proxy, pki.Scheduler}, "hold_events_total", "Holds that were opened, were answered, or ended with no answer of their own.",
		oneOf("event", "open", "approve", "deny", "end"))
	halts = counter(servers, "halt_events_total", "Halts that were decided, and that this service enforced and lifted, once for each engagement.",
		oneOf("event", "pause", "kill", "resume", "enforce", "lift"))
	starts = counter(roles{pki.NodeAgent}, "sandbox_starts_total", "VMs that were about to start. Forks are from a snapshot.",
		oneOf("from", "template", "snapshot", "rollback", "wake"))
	losses = counter(schedulers, "sandboxes_lost_total", "Sandboxes that were given up with their hosts.")
	alerts = counter(roles{pki.Monitor}, "alerts_total", "Alerts and findings. Every rule of an engagement's own counts as the detector rule.",
		oneOf("detector", append(sortedKeys(spec.Defaults), "rule", "reviewer", "monitor")...),
		oneOf("action", string(spec.Log), string(spec.Alert), string(spec.PauseSandbox), string(spec.PauseEngagement)))
)

// Count counts what an event stands for. Only the service that produces an event counts it.
func Count(e *firebreakv1.Event) {
	n := max(e.GetCount(), 1)
	_, what, _ := strings.Cut(e.GetKind(), ".")
	switch e.GetKind() {
	case "flow":
		flows.Add(n, e.GetChannel(), e.GetVerdict())
	case "flow.end":
		flowBytes.Add(e.GetFlow().GetBytesSent(), e.GetChannel(), "sent")
		flowBytes.Add(e.GetFlow().GetBytesReceived(), e.GetChannel(), "received")
	case "http":
		requests.Add(n, e.GetChannel(), e.GetVerdict())
	case "dns":
		queries.Add(n, e.GetChannel(), e.GetVerdict())
	case "stall":
		dropped.Add(n)
	case "hold.open", "hold.approve", "hold.deny", "hold.end":
		holds.Add(1, what)
	case "halt.pause", "halt.kill", "halt.resume", "halt.enforce", "halt.lift":
		halts.Add(1, what)
	case "sandbox.create":
		if what = "template"; e.GetVm().GetSnapshot() != "" {
			what = "snapshot"
		}
		starts.Add(1, what)
	case "sandbox.rollback", "sandbox.wake":
		starts.Add(1, what)
	case "sandbox.lost":
		losses.Add(1)
	case "alert", "finding":
		detector, _, _ := strings.Cut(e.GetAlert().GetDetector(), ":")
		alerts.Add(1, detector, e.GetAlert().GetAction())
	}
}
