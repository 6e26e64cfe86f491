package policy_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The words in which the tables are written.

const (
	address = "198.51.100.1"
	app     = "app.shop.test"
	secret  = "secret.shop.test"
)

func set(t *testing.T, texts string) scope.Set {
	t.Helper()
	var rules []scope.Rule
	for text := range strings.FieldsSeq(texts) {
		rule, err := scope.ParseInclude(text)
		testenv.Check(t, err)
		rules = append(rules, rule)
	}
	return scope.NewSet(rules...)
}

func with(e *policy.Engagement, channel policy.Channel, terms policy.Terms) *policy.Engagement {
	if e.Channels == nil {
		e.Channels = map[policy.Channel]policy.Terms{}
	}
	e.Channels[channel] = terms
	return e
}

func auto(e *policy.Engagement) *policy.Engagement {
	return with(e, policy.ChannelTarget, policy.Terms{Mutating: policy.Allow})
}

// toApp is TLS to the address that app resolved to, with that name as its SNI.
func toApp(content policy.Content) policy.Flow {
	f := flow(policy.TCP, address, 443, app)
	f.Content, f.TLS, f.SNI, f.Why = content, true, app, "it is odd"
	return f
}

// via is TLS to a name's synthetic address, before the proxy has resolved it.
func via(name scope.Name) policy.Flow {
	return policy.Flow{Time: now, Protocol: policy.TCP, Port: 443, Via: name, TLS: true, SNI: string(name)}
}

func changed(f policy.Flow, change func(*policy.Flow)) policy.Flow {
	change(&f)
	return f
}

func sni(f policy.Flow, name string) policy.Flow {
	return changed(f, func(f *policy.Flow) { f.SNI = name })
}

func port(f policy.Flow, port uint16) policy.Flow {
	return changed(f, func(f *policy.Flow) { f.Port = port })
}

func plain(f policy.Flow) policy.Flow {
	return changed(f, func(f *policy.Flow) { f.Port, f.TLS, f.SNI = 80, false, "" })
}

func holding(f policy.Flow, content policy.Content, data string) policy.Flow {
	return changed(f, func(f *policy.Flow) { f.Content, f.Bytes = content, []byte(data) })
}

// asking puts a request in a flow. The text is a method and a target, and then after each "|" a header, or
// after "||" the whole body. Unless it has a Host, or "No-Host", it gets that of the flow's name.
func asking(t *testing.T, f policy.Flow, text string) policy.Flow {
	t.Helper()
	text, body, _ := strings.Cut(text, "||")
	lines := strings.Split(text, "|")
	lines[0] += " HTTP/1.1"
	if !strings.Contains(text, "Host:") {
		lines = append(lines, "Host: "+cmp.Or(string(f.Via), app))
	}
	if body != "" {
		lines = append(lines, "Transfer-Encoding: chunked")
	}
	req, err := http1.ParseRequest(strings.Join(lines, "\r\n") + "\r\n\r\n")
	testenv.Check(t, err)
	f.Content, f.Request, f.Bytes, f.Whole, f.Why = policy.HTTP, req, []byte(body), true, ""
	return f
}

func ask(t *testing.T, text string) policy.Flow {
	t.Helper()
	return asking(t, toApp(policy.HTTP), text)
}

// check takes a decision as its channel, its verdict, "mutating" if it is, and any doubt; and after a
// colon, a part of its reason. What is denied may be mutating or not.
func check(t *testing.T, e *policy.Engagement, f policy.Flow, want string) {
	t.Helper()
	d := policy.Decide(e, f)
	got := string(d.Channel) + " " + string(d.Verdict)
	if d.Mutating && d.Verdict != policy.Deny {
		got += " mutating"
	}
	want, reason, _ := strings.Cut(want, ": ")
	if strings.TrimSpace(got+" "+string(d.Doubt)) != want || !strings.Contains(d.Reason, reason) || d.Reason == "" {
		head := ""
		if f.Request != nil {
			head = f.Request.Head
		}
		t.Errorf("content %d, SNI %q, %.200q: got %+v; want %s because of %q", f.Content, f.SNI, head, d, want, reason)
	}
}

// checkAll has requests under the decision that each should get.
func checkAll(t *testing.T, e *policy.Engagement, f policy.Flow, table map[string][]string) {
	t.Helper()
	for want, requests := range table {
		for _, text := range requests {
			check(t, e, asking(t, f, text), want)
		}
	}
}
