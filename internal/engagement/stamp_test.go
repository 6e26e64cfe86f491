package engagement

import (
	"encoding/pem"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func network(t *testing.T, text string) *firebreakv1.Network {
	t.Helper()
	n := &firebreakv1.Network{}
	testenv.Check(t, prototext.Unmarshal([]byte(text), n))
	return n
}

func TestANetworkIsCheckedAndSpeltOneWay(t *testing.T) {
	certificate, key, err := mint.New("corp")
	testenv.Check(t, err)
	ca := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))
	given := network(t, `name: "a" ranges: "10.0.0.0-10.0.0.255" source_addresses: "::ffff:192.0.2.1" resolvers: ["10.0.0.53", "10.0.0.54:5353"] domains: "*.Corp.test."`)
	given.Ca = "a comment\n" + ca
	n, err := ReadNetwork(given)
	testenv.Check(t, err)
	if got := fmt.Sprint(n.GetRanges(), n.GetSourceAddresses(), n.GetResolvers(), n.GetDomains()); got != "[10.0.0.0/24] [192.0.2.1] [10.0.0.53:53 10.0.0.54:5353] [corp.test]" || n.GetCa() != ca {
		t.Errorf("got %v", n)
	}
	const some = `ranges: "10.0.0.0/8" `
	for text, mistake := range map[string]string{
		``: "at least one", `ranges: "a.test"`: `ranges: "a.test"`, `ranges: "10.0.0.1:80"`: "no port", `ranges: "169.254.0.0/16"`: "nothing opens",
		some + `source_addresses: "127.0.0.1"`: "loopback", some + `source_addresses: "10.0.0.0/8"`: "one host", some + `source_addresses: "2001:db8::1"`: "same family",
		some + `resolvers: "10.0.0.53"`: "which names", some + `resolvers: "dns.test" domains: "a.test"`: `resolvers: "dns.test"`, some + `domains: "a b"`: `domains: "a b"`,
		some + `ca: "text"`: "no PEM", some + fmt.Sprintf("ca: %q", ca+string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))): "only certificates",
	} {
		if _, err := ReadNetwork(network(t, text)); !strings.Contains(fmt.Sprint(err), mistake) {
			t.Errorf("%.80s: got %v; want %q", text, err, mistake)
		}
	}
}

func TestAnEngagementIsToldOnlyOfWhatItNames(t *testing.T) {
	e, _ := parse(t, `
scope: {include: [10.1.2.0/24, 10.7.0.1, "https://db.prod.test", "*.shop.test"]}
channels: {tooling: {hosts: [mirror.lab.test]}}
webhooks: {url: "https://hooks.prod.test:8443/x", secret: s}`)
	networks := []*firebreakv1.Network{
		network(t, `name: "corp" ranges: "10.1.0.0/16" source_addresses: "192.0.2.21" node_labels {key: "zone" value: "a"}`),
		network(t, `name: "lab" ranges: "10.2.0.0/16" domains: "lab.test" node_labels {key: "zone" value: "b"}`),
		network(t, `name: "spare" ranges: "203.0.113.0/24" source_addresses: "192.0.2.22"`),
	}
	rules := &firebreakv1.PlatformRules{Version: 7, Forbidden: []string{"*.prod.test", "10.1.2.77", "vault.shop.test", "10.66.0.0/16"}, SourceAddresses: []string{"198.51.100.0/30"}}
	testenv.Check(t, Stamp(e, networks, rules))
	if got := fmt.Sprint(e.GetNetworks(), e.GetOtherNetworks()); got != fmt.Sprint(networks[:2], networks[2:]) {
		t.Errorf("got %s", got)
	}
	told := fmt.Sprint(PlatformNotices(e), e)
	for _, want := range []string{"forbids db.prod.test, hooks.prod.test to", "forbids some of 10.1.2.0/24, *.shop.test to", "do not have all of 10.7.0.1,", "networks corp and lab, which differ in the label zone"} {
		if !strings.Contains(told, want) {
			t.Errorf("missing %q in %s", want, told)
		}
	}
	for _, rule := range rules.GetForbidden() {
		if strings.Contains(told, rule) {
			t.Errorf("the tenant is told of %s", rule)
		}
	}
	compiled, err := Policy(e)
	testenv.Check(t, err)
	if in, d := Check(compiled, "https://db.prod.test", now); in || d.Channel != policy.ChannelForbidden || compiled.Site.WayTo(netip.MustParseAddr("203.0.113.1")).Network != "spare" {
		t.Errorf("got %+v, and %+v", d, compiled.Site)
	}

	if got := fmt.Sprint(SourceAddresses(e, rules)); got != "[192.0.2.21 198.51.100.0/30]" {
		t.Errorf("got %s", got)
	}
	e.Scope.Include = e.GetScope().GetInclude()[:1]
	if got := fmt.Sprint(SourceAddresses(e, rules)); got != "[192.0.2.21]" {
		t.Errorf("with all of its scope in one network, got %s", got)
	}
	e.Networks[0].Ranges = []string{"10.1"}
	if _, err := Policy(e); err == nil {
		t.Error("a network that cannot be read leaves a policy")
	}
}
