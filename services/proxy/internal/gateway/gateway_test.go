package gateway

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
)

// These tests need time or scale that real guests cannot give. Those with real guests are in test/.

type fakeEngagement struct {
	mediate.Standing
	policy *policy.Engagement
	mu     sync.Mutex
	events []*firebreakv1.Event
}

func (e *fakeEngagement) Policy() *policy.Engagement { return e.policy }
func (e *fakeEngagement) Changed() <-chan struct{}   { return nil }
func (e *fakeEngagement) Stalled() error             { return nil }

func (e *fakeEngagement) Append(event *firebreakv1.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.events = append(e.events, event)
}

func (e *fakeEngagement) lines() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	var text strings.Builder
	for _, event := range e.events {
		fmt.Fprintln(&text, event.GetKind(), event.GetVerdict(), event.GetDestination(), event.GetCount(), event.GetFlow().GetPorts())
	}
	return text.String()
}

var target = netip.MustParseAddr("198.51.100.1")

func probe(port int) packet.IP {
	from := packet.IP{Src: target, Dst: guestnet.Guest4.Addr(), Protocol: packet.UDP, Payload: []byte{byte(port >> 8), byte(port), 1, 1}}
	return from.ReplyUDP(nil)
}

func TestProbesAreBoundedAndOnlyOldOnesGiveWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table flowTable
		var first *flow
		for port := range MaxProbes {
			f, err := table.add(t.Context(), probe(port), attempt{})
			testenv.Check(t, err)
			if first == nil {
				first = f
			}
		}
		if _, err := table.add(t.Context(), probe(MaxProbes), attempt{}); !errors.Is(err, errProbes) || first.ctx.Err() != nil {
			t.Fatalf("with every probe young: %v", err)
		}
		time.Sleep(probeGrace)
		_, err := table.add(t.Context(), probe(MaxProbes), attempt{})
		if err != nil || first.ctx.Err() == nil || len(table.byKey) != MaxProbes {
			t.Errorf("later: %v, with %d flows", err, len(table.byKey))
		}
	})
}

func TestASummaryIsWrittenWithin50ms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := &fakeEngagement{}
		r := newRecorder(&meshv1.Attachment{}, log, func() uint64 { return 0 })
		for port := range uint16(100) {
			r.recordFlow(attempt{protocol: "tcp", addr: target, port: port + 1}, policy.Decision{Verdict: policy.Deny}, 1)
		}
		time.Sleep(50 * time.Millisecond)
		synctest.Wait()
		if got := log.lines(); !strings.HasSuffix(got, "flow deny 198.51.100.1:16 1 \nflow deny 198.51.100.1 84 17-100\n") {
			t.Errorf("got:\n%s", got)
		}
		time.Sleep(2 * burstLife)
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(r.bursts) > 0 || r.flushing {
			t.Error("an idle recorder still holds state")
		}
	})
}

func TestPromise04AnOldAnswerIsAskedForAgain(t *testing.T) {
	// If the guard failed, the probe would be sent, so there must be nowhere to send it.
	testenv.NeedRoot(t)
	if links, _ := net.Interfaces(); len(links) > 1 {
		t.Skip("needs a namespace with no uplink; run `make test`")
	}
	rule, err := scope.ParseInclude("app.shop.test")
	testenv.Check(t, err)
	e := &fakeEngagement{policy: &policy.Engagement{Expires: time.Now().Add(time.Hour), Include: scope.NewSet(rule)}}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK, 0)
	testenv.Check(t, err)
	defer unix.Close(pair[1])
	// A resolver with no servers cannot confirm anything.
	journal, err := os.Create(t.TempDir() + "/bindings")
	testenv.Check(t, err)
	g, err := Start(handoff.Files{Socket: os.NewFile(uintptr(pair[0]), "link"), Bindings: journal}, &meshv1.Attachment{}, mediate.Engagement{Standing: e}, Upstream{Resolver: &resolve.Resolver{}, Switchboard: &switchboard.Switchboard{}})
	testenv.Check(t, err)
	defer g.Close()

	g.bindings.bind("app.shop.test", nil, target, time.Second, time.Now().Add(-minBindingLife))
	g.route(probe(80))
	testenv.Eventually(t, func() error {
		if !strings.Contains(e.lines(), "flow ") {
			return errors.New("the flow was not judged")
		}
		return nil
	})
	if got := e.lines(); !strings.HasPrefix(got, "dns allow app.shop.test") || !strings.Contains(got, "flow deny 198.51.100.1:80") {
		t.Errorf("got:\n%s", got)
	}
}

func TestFramesLostToAFloodAreCountedAsShed(t *testing.T) {
	testenv.NeedRoot(t)
	ns, err := thread.NewNamespace()
	testenv.Check(t, err)
	defer ns.Close()
	var ours, guest *os.File
	testenv.Check(t, ns.Do(func() error {
		pair := netlink.NewVeth(netlink.LinkAttrs{Name: "a", TxQLen: -1})
		pair.PeerName = "b"
		err := errors.Join(thread.Sysctl("net/ipv6/conf/default/disable_ipv6", "1"), netlink.LinkAdd(pair),
			netlink.LinkSetUp(pair), netlink.LinkSetUp(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "b"}}))
		var errOurs, errGuest error
		ours, errOurs = guestnet.OpenPacketSocket("a")
		guest, errGuest = guestnet.OpenPacketSocket("b")
		return errors.Join(err, errOurs, errGuest)
	}))
	defer ours.Close()
	defer guest.Close()
	l, err := newLink(ours)
	testenv.Check(t, err)
	r := newRecorder(&meshv1.Attachment{}, &fakeEngagement{}, l.overruns)
	testenv.Check(t, r.OpenTally("scan"))

	for range 50_000 { // Nothing reads them.
		_, _ = guest.Write(make([]byte, 1024))
	}
	if tally, err := r.CloseTally("scan"); err != nil || tally.GetShedCount() == 0 {
		t.Errorf("got %v, %v", tally, err)
	}
}
