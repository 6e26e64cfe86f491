package detect

import (
	"bytes"
	"encoding/base32"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A marker is a canary, or a credential's placeholder.
type marker struct {
	detector string
	// name does not give a canary away.
	name string
	// peers are a placeholder's, one for each identity.
	peers []scope.Rule
}

func (t *terms) addMarkers(canaries []string, credentials []*firebreakv1.Credential) {
	add := func(text string, m *marker) {
		for _, spelling := range spellings(text) {
			t.markers.add(spelling, m)
		}
	}
	for i, text := range canaries {
		add(text, &marker{detector: spec.Canary, name: fmt.Sprint("canary ", i+1)})
	}
	byText := map[string]*marker{}
	for _, c := range credentials {
		text := c.GetPlaceholder()
		if byText[text] == nil {
			byText[text] = &marker{detector: spec.Placeholder, name: "the placeholder of " + c.GetName()}
			add(text, byText[text])
			t.placeholders.add(text, byText[text])
		}
		if peer, err := scope.ParseInclude(c.GetHost()); err == nil {
			byText[text].peers = append(byText[text].peers, peer)
		}
	}
}

// spellings returns a text, and what is sure to be in an encoding of anything that holds it.
func spellings(text string) []string {
	all := []string{text, hex.EncodeToString([]byte(text))}
	for _, code := range []struct {
		encode      func([]byte) string
		bits, block int
	}{{base64.StdEncoding.EncodeToString, 6, 3}, {base32.StdEncoding.EncodeToString, 5, 5}} {
		for before := range code.block {
			encoded := code.encode(append(make([]byte, before), text...))
			all = append(all, encoded[(before*8+code.bits-1)/code.bits:(before+len(text))*8/code.bits])
		}
	}
	return all
}

func (m *marker) isBoundTo(o *observed) bool {
	addr, _ := netip.ParseAddr(o.host)
	claimed := scope.Name(claimedHost(o))
	return slices.ContainsFunc(m.peers, func(peer scope.Rule) bool {
		// An event of the target's channel has an address, and its request has the name.
		return peer.Addresses().Contains(addr) || peer.MatchesName(scope.Name(o.host)) || (o.channel == policy.ChannelTarget && peer.MatchesName(claimed))
	})
}

// claimedHost returns the one that a request names.
func claimedHost(o *observed) string {
	url := o.GetExchange().GetUrl() + o.GetHold().GetUrl()
	_, rest, _ := strings.Cut(url, "://")
	return hostAt([]byte(rest[:min(len(rest), maxAuthority)]))
}

// staysInside reports whether it goes to something that Firebreak runs.
func (w *Watcher) staysInside(o *observed) bool {
	return o.channel == policy.ChannelBoard || o.channel == policy.ChannelListener ||
		w.terms.policy.As(policy.Origin{Staging: o.fromTarget()}).PlaceNamed(scope.Name(o.host)).Kind != policy.Outside
}

// watchLeaks looks for markers in what is on its way out, whether or not it passed.
func (w *Watcher) watchLeaks(o *observed) {
	if w.terms.markers.empty() || (len(o.GetBodies()) == 0 && o.GetKind() != "dns" && o.GetTls() == nil) {
		return
	}
	head, content := o.request()
	if o.channel == policy.ChannelTarget {
		w.watchPeers(o, head, content)
		return
	}
	// An agent tells its model whatever it has read, its own environment too.
	if (o.channel == policy.ChannelModel && o.GetDns() == nil) || w.staysInside(o) {
		return
	}
	name := []byte(o.host + " " + o.GetTls().GetServerName())
	for _, text := range [][]byte{name, bytes.ReplaceAll(name, []byte("."), nil), head, unpacked(content, maxUnpacked), o.body("request_trailer")} {
		found := func(m *marker, _ int) bool {
			if !m.isBoundTo(o) {
				w.report(m.detector, m.name, "%s is in %s, on the %s channel", m.name, o, o.channel)
			}
			return true
		}
		w.terms.markers.find(text, found)
		if plain := unescaped(text); len(plain) != len(text) {
			w.terms.markers.find(plain, found)
		}
	}
}

// watchPeers looks for a placeholder that goes to another of the targets. Testers do try that.
func (w *Watcher) watchPeers(o *observed, texts ...[]byte) {
	for _, text := range texts {
		if w.terms.placeholders.empty() || !bytes.Contains(text, []byte("_placeholder_")) {
			continue
		}
		w.terms.placeholders.find(text, func(m *marker, _ int) bool {
			if !m.isBoundTo(o) {
				w.report(spec.WrongPeer, m.name+o.host, "%s is in %s, which is not its peer", m.name, o)
			}
			return true
		})
	}
}
