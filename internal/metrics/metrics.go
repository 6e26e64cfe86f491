// Package metrics declares every Prometheus metric, for the whole process. Each label has a closed set of values, and
// any other becomes "other", so nothing that a tenant or a guest chooses can make a series. All of it is safe for
// concurrent use.
package metrics

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

const namespace = "firebreak"

// roles are the services that serve a metric.
type roles []pki.Role

var (
	all        = roles{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Listener, pki.Monitor, pki.Etcd}
	servers    = roles{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Listener, pki.Monitor}
	producers  = roles{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Listener}
	schedulers = roles{pki.Scheduler}
	proxies    = roles{pki.Proxy}
)

// A service's own state.
var (
	Ready        = gauge(all, "ready", "1 if the service has started, passes all of its checks and is not stopping.")
	CheckPassing = gauge(all, "check_passing", "1 if a check of readiness passes.",
		oneOf("check", "certificate", "disk", "etcd", "monitor", "proxy", "storage"))
	CertificateExpiry  = gauge(all, "certificate_expiry_timestamp_seconds", "When the service's certificate ends.")
	CertificateRenewal = gauge(all, "certificate_renewal_timestamp_seconds", "When it is due to be renewed, if the service has schedulers to ask.")
	DiskFree           = gauge(all, "disk_free_bytes", "Free space on the filesystem of the service's directory.")
	DiskSize           = gauge(all, "disk_size_bytes", "The size of that filesystem.")
)

// The calls that a service takes. A method is named in full, such as firebreak.v1.SandboxService/CreateSandbox.
var (
	method = label{name: "method", allows: func(name string) bool {
		_, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.Replace(name, "/", ".", 1)))
		return err == nil
	}}

	Calls        = counter(servers, "calls_total", "Calls that have ended.", method, oneOf("code", statusCodes()...))
	CallDuration = histogram(servers, "call_duration_seconds", "How long calls took that succeeded, but for those that wait for news.",
		[]float64{.005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30, 120}, method)
	CallsOpen = gauge(servers, "calls_open", "Calls and streams in progress.").atZero()
)

// A guest's agent can answer with any number.
func statusCodes() (names []string) {
	for code := range codes.Unauthenticated + 1 {
		names = append(names, code.String())
	}
	return names
}

// A service's spool.
var (
	SpoolUsed    = gauge(producers, "spool_used_bytes", "Evidence that waits for the monitor.")
	SpoolFullest = gauge(producers, "spool_fullest_ratio", "How much of its quota the fullest engagement uses. It stalls above 0.75.")
	SpoolOldest  = gauge(producers, "spool_wait_seconds", "The longest that an engagement has had evidence waiting with none taken.")
	SpoolLogs    = gauge(producers, "spool_engagements", "Engagements that have space reserved.")
	Stalled      = gauge(producers, "stalled_engagements", "Engagements that the spool stalls.", oneOf("reason", "full", "unread", "failed"))
	Events       = counter(producers, "events_total", "Events that were recorded, were taken by the monitor, or did not fit.",
		oneOf("stage", "recorded", "sent", "lost"))
	SendFailures = counter(producers, "spool_send_failures_total", "Batches that the monitor did not take. They are sent again.")
)

// A proxy's holds.
var (
	HoldsPending = gauge(proxies, "holds_pending", "Holds that this proxy has opened and that wait for an answer.").atZero()
	HeldRequests = gauge(proxies, "held_requests", "Requests that wait in holds.").atZero()
	HoldDuration = histogram(proxies, "hold_duration_seconds", "How long the holds that this proxy opened were pending.",
		[]float64{1, 5, 15, 30, 60, 120, 300, 900, 3600}, oneOf("outcome", "approved", "denied", "timed_out", "withdrawn"))
)

// The cluster, which only the leader reports.
var (
	part = oneOf("part", "used", "free")

	Leader    = gauge(schedulers, "leader", "1 if this scheduler is the one that reconciles.").atZero()
	Hosts     = gauge(schedulers, "hosts", "Hosts. Those that are up take new sandboxes.", oneOf("state", "up", "cordoned", "disk_full", "down", "lost"))
	Sandboxes = gauge(schedulers, "sandboxes", "Sandboxes and replicas, by the state in their records.",
		oneOf("state", "creating", "running", "failed", "deleting", "hibernating", "hibernated", "restoring", "lost", "killed"))
	CapacityVMs    = gauge(schedulers, "capacity_vms", "Places for VMs: those that are claimed, and those left on hosts that take new ones.", part)
	CapacityMemory = gauge(schedulers, "capacity_memory_bytes", "Guests' memory, in the same way.", part)
	HaltsInForce   = gauge(schedulers, "halts_in_force", "Pauses and kills that stand.", oneOf("scope", "sandbox", "engagement", "tenant", "platform"))
)

func sortedKeys[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }
