package metrics_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const monitoring = "../../deploy/monitoring/"

var roles = []pki.Role{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Listener, pki.Monitor, pki.Etcd}

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	testenv.Check(t, err)
	return text
}

// everything is what all the services serve.
func everything(t *testing.T) map[string]float64 {
	all := map[string]float64{}
	for _, role := range roles {
		maps.Copy(all, metricstest.Scrape(t, role).Series)
	}
	return all
}

func alert(detector, action string) *firebreakv1.Event {
	return &firebreakv1.Event{Kind: "alert", Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Detector: detector, Action: action}}}
}

func TestEventsAreCounted(t *testing.T) {
	now := everything(t)
	for series, e := range map[string]*firebreakv1.Event{
		`flows_total{channel="target",verdict="allow"}`:          {Kind: "flow", Channel: "target", Verdict: "allow"},
		`http_requests_total{channel="tooling",verdict="hold"}`:  {Kind: "http", Channel: "tooling", Verdict: "hold"},
		`dns_queries_total{channel="internet",verdict="deny"}`:   {Kind: "dns", Channel: "internet", Verdict: "deny"},
		`flow_bytes_total{channel="model",direction="received"}`: {Kind: "flow.end", Channel: "model", Detail: &firebreakv1.Event_Flow{Flow: &firebreakv1.FlowDetail{BytesReceived: 1}}},
		`stalled_packets_total`:                                  {Kind: "stall"},
		`hold_events_total{event="approve"}`:                     {Kind: "hold.approve"},
		`halt_events_total{event="kill"}`:                        {Kind: "halt.kill"},
		`sandbox_starts_total{from="template"}`:                  {Kind: "sandbox.create"},
		`sandbox_starts_total{from="snapshot"}`:                  {Kind: "sandbox.create", Detail: &firebreakv1.Event_Vm{Vm: &firebreakv1.SandboxDetail{Snapshot: "snap-1"}}},
		`sandbox_starts_total{from="wake"}`:                      {Kind: "sandbox.wake"},
		`sandboxes_lost_total`:                                   {Kind: "sandbox.lost"},
		`alerts_total{action="alert",detector="bypass"}`:         alert("bypass", "alert"),
		`alerts_total{action="log",detector="rule"}`:             alert("rule:acme-own", "log"),
	} {
		before := now
		metrics.Count(e)
		now = everything(t)
		for name, value := range now {
			if change := value - before[name]; strings.HasPrefix(name, "firebreak_") && change != map[bool]float64{true: 1}[name == "firebreak_"+series] {
				t.Errorf("%v changed %s by %v", e, name, change)
			}
		}
		if _, found := before["firebreak_"+series]; !found {
			t.Errorf("%s did not start at zero, so an alert would miss its first increase", series)
		}
	}
	for channel := range policy.Defaults {
		if _, found := now[fmt.Sprintf(`firebreak_flows_total{channel=%q,verdict="allow"}`, channel)]; !found {
			t.Errorf("the channel %s has no series", channel)
		}
	}
}

func TestHostileInputAddsNoSeries(t *testing.T) {
	send := func(text string) {
		for _, kind := range []string{text, "flow", "flow.end", "http", "dns", "stall", "hold." + text, "halt." + text, "sandbox." + text, "alert", "finding"} {
			for _, e := range []*firebreakv1.Event{alert(text, text), alert("rule:"+text, "alert")} {
				e.Kind, e.Channel, e.Verdict, e.Tenant, e.Engagement, e.Sandbox, e.Destination, e.Reason = kind, text, text, text, text, text, text, text
				metrics.Count(e)
			}
		}
		metrics.Calls.Add(1, "firebreak.v1.SandboxService/"+text, text)
		metrics.CallDuration.Observe(1, text)
		metrics.CheckPassing.Set(1, text)
	}
	send("hostile") // This makes the series for "other".
	before := everything(t)
	for i := range 200 {
		send(fmt.Sprintf("hostile\"}\n\xff%d", i))
	}
	for name := range everything(t) {
		if _, known := before[name]; !known || strings.Contains(name, "hostile") {
			t.Fatalf("it added %s", name)
		}
	}
}

// populate gives a value to the gauges that have none until a service runs.
func populate(t *testing.T) {
	statetest.Store(t)
	for _, g := range []metrics.Gauge{
		metrics.Ready, metrics.CertificateExpiry, metrics.CertificateRenewal, metrics.DiskFree, metrics.DiskSize,
		metrics.SpoolUsed, metrics.SpoolFullest, metrics.SpoolOldest, metrics.SpoolLogs,
	} {
		g.Set(0)
	}
	for _, g := range []metrics.Gauge{
		metrics.CheckPassing, metrics.Stalled, metrics.Hosts, metrics.Sandboxes, metrics.CapacityVMs, metrics.CapacityMemory, metrics.HaltsInForce,
	} {
		g.SetAll(nil)
	}
	for _, method := range []string{"v1.SandboxService/CreateSandbox", "v1.SandboxService/ForkSandbox"} {
		metrics.Calls.Add(1, "firebreak."+method, "Internal")
		metrics.Calls.Add(1, "firebreak."+method, "OK")
		metrics.CallDuration.Observe(1, "firebreak."+method)
	}
}

type rule struct {
	Alert  string `yaml:"alert,omitempty"`
	Record string `yaml:"record,omitempty"`
	Expr   string
}

type group struct {
	Name  string
	Rules []rule
}

func alertRules(t *testing.T) (rules []rule) {
	var file struct{ Groups []group }
	testenv.Check(t, yaml.Unmarshal(read(t, monitoring+"alerts.yaml"), &file))
	for _, g := range file.Groups {
		rules = append(rules, g.Rules...)
	}
	return rules
}

// panels returns the dashboard's queries as rules.
func panels(t *testing.T) (rules []rule) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testenv.Check(t, json.Unmarshal(read(t, monitoring+"dashboard.json"), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules = append(rules, rule{Record: fmt.Sprint("panel:", len(rules)), Expr: strings.ReplaceAll(target.Expr, "$__rate_interval", "5m")})
		}
	}
	return rules
}

func TestPromtoolAcceptsTheRulesAndTheDashboard(t *testing.T) {
	queries, err := yaml.Marshal(map[string][]group{"groups": {{"dashboard", panels(t)}}})
	testenv.Check(t, err)
	file := filepath.Join(t.TempDir(), "dashboard.yaml")
	testenv.Check(t, os.WriteFile(file, queries, 0o600))
	metricstest.Promtool(t, "", "check", "rules", monitoring+"alerts.yaml", file)
}

func TestEachAlertFiresWhenItShouldAndOnlyThen(t *testing.T) {
	metricstest.Promtool(t, "", "test", "rules", monitoring+"alerts_test.yaml")
	var file struct {
		Tests []struct {
			Cases []struct {
				Name   string `yaml:"alertname"`
				Firing []any  `yaml:"exp_alerts"`
			} `yaml:"alert_rule_test"`
		}
	}
	testenv.Check(t, yaml.Unmarshal(read(t, monitoring+"alerts_test.yaml"), &file))
	fires, rests := map[string]bool{}, map[string]bool{}
	for _, test := range file.Tests {
		for _, c := range test.Cases {
			fires[c.Name], rests[c.Name] = fires[c.Name] || len(c.Firing) > 0, rests[c.Name] || len(c.Firing) == 0
		}
	}
	page := string(read(t, "../../docs/observability.md"))
	for _, r := range alertRules(t) {
		if !fires[r.Alert] || !rests[r.Alert] || !strings.Contains(page, "`"+r.Alert+"`") {
			t.Errorf("%s needs a test in which it fires, one in which it does not, and a row in the docs", r.Alert)
		}
	}
}

var (
	selector = regexp.MustCompile(`\b([a-z]+(?:_[a-z0-9]+)+)\b(\{[^}]*\}|\()?`)
	matcher  = regexp.MustCompile(`(\w+)(=~?)"([^"]*)"`)
	labelsOf = regexp.MustCompile(`\b(?:by|on|ignoring|without) ?\([^)]*\)`)
)

func TestEveryMetricThatIsNamedExists(t *testing.T) {
	populate(t)
	for _, role := range roles {
		metricstest.Promtool(t, metricstest.Scrape(t, role).Text, "check", "metrics")
	}
	series, checked := slices.Collect(maps.Keys(everything(t))), 0
	for _, r := range slices.Concat(alertRules(t), panels(t)) {
		for _, named := range selector.FindAllStringSubmatch(labelsOf.ReplaceAllString(r.Expr, ""), -1) {
			if named[2] == "(" {
				continue // A function.
			}
			checked++
			if !slices.ContainsFunc(series, func(s string) bool {
				name, labels, _ := strings.Cut(s, "{")
				return name == named[1] && !slices.ContainsFunc(matcher.FindAllStringSubmatch(named[2], -1), func(m []string) bool {
					return !regexp.MustCompile(`\b` + m[1] + `="(` + m[3] + `)"`).MatchString(labels)
				})
			}) {
				t.Errorf("no service serves %s, which is in %s", named[0], r.Expr)
			}
		}
	}
	if checked < 50 {
		t.Errorf("only %d metrics are named", checked)
	}

	page := string(read(t, "../../docs/observability.md"))
	for _, role := range roles {
		for _, name := range regexp.MustCompile(`# TYPE firebreak_(\w+)`).FindAllStringSubmatch(metricstest.Scrape(t, role).Text, -1) {
			if !strings.Contains(page, "`"+name[1]+"`") {
				t.Errorf("the docs lack %s", name[1])
			}
		}
	}
	testenv.Eventually(t, metrics.EtcdHasLeader)
}
