package gateway

import (
	"net/netip"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// Routes keep an honest proxy from asking for any of these, so no test with guests gets this far.
func TestAReplicasHostJudgesEachTunnelItself(t *testing.T) {
	rule, err := scope.ParseInclude("web.test")
	testenv.Check(t, err)
	e := &fakeEngagement{policy: &policy.Engagement{Expires: time.Now().Add(time.Hour), Replicas: []policy.Replica{
		{Names: []scope.Name{"web.test"}, Rule: rule, Addr: netip.MustParseAddr("198.18.129.1"), UDP: []uint16{53}},
	}}}
	g := &Gateway{engagement: mediate.Engagement{Standing: e}}
	g.Recorder = newRecorder(&meshv1.Attachment{Tenant: "t", Engagement: "e", Branch: "main", Replica: "web.test"}, e, nil)
	open := func(change func(*meshv1.TunnelHeader)) codes.Code {
		h := &meshv1.TunnelHeader{
			From: &meshv1.Attachment{Tenant: "t", Engagement: "e", Branch: "main"}, Destination: meshv1.Destination_DESTINATION_REPLICA, Name: "web.test", Port: 53, Udp: true,
		}
		change(h)
		_, err := g.acceptTunnel(t.Context(), h)
		return status.Code(err)
	}
	for what, change := range map[string]func(*meshv1.TunnelHeader){
		"another tenant":     func(h *meshv1.TunnelHeader) { h.From.Tenant = "other" },
		"another engagement": func(h *meshv1.TunnelHeader) { h.From.Engagement = "other" },
		"another branch":     func(h *meshv1.TunnelHeader) { h.From.Branch = "other" },
		"another name":       func(h *meshv1.TunnelHeader) { h.Name = "db.test" },
		"another port":       func(h *meshv1.TunnelHeader) { h.Port = 54 },
		"no peer":            func(h *meshv1.TunnelHeader) { h.From.Replica = "db.test" },
		"a staging target":   func(h *meshv1.TunnelHeader) { h.Staging = true },
		"a build":            func(h *meshv1.TunnelHeader) { h.From.Build = true },
	} {
		if code := open(change); code != codes.PermissionDenied {
			t.Errorf("%s: %s", what, code)
		}
	}
	for n := range maxInbound + 1 {
		want := map[bool]codes.Code{true: codes.OK, false: codes.ResourceExhausted}[n < maxInbound]
		if code := open(func(*meshv1.TunnelHeader) {}); code != want {
			t.Fatalf("tunnel %d: %s", n+1, code)
		}
	}
}
