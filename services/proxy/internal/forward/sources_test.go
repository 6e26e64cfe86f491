package forward

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

func TestAnEngagementHasAShareOfTheConnections(t *testing.T) {
	s := &station{proxy: &Proxy{}, flows: maxFlows}
	if _, err := s.admit(scope.Destination{}); !strings.Contains(fmt.Sprint(err), "limit of 1024 connections") {
		t.Errorf("got %v", err)
	}
}

func TestConnectionsAreBoundedForEachSourceAndInAll(t *testing.T) {
	var table sources
	var leaves []func()
	fill := func(network int) (admitted int) {
		addr := netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 6: byte(network >> 8), 7: byte(network)})
		for range maxSourceConnections + 1 {
			addr = addr.Next() // All of a /64 is one source.
			if s, leave := table.enter(addr); s != nil {
				admitted, leaves = admitted+1, append(leaves, leave)
			}
		}
		return admitted
	}
	const full = maxConnections / maxSourceConnections
	for network := range full {
		if n := fill(network); n != maxSourceConnections {
			t.Fatalf("source %d has %d connections", network, n)
		}
	}
	leaves[0]()
	leaves[0]()
	if n := fill(full); n != 1 {
		t.Errorf("%d connections took the place of one", n)
	}
	for i := range 2 * maxSources {
		table.enter(netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 1, 6: byte(i >> 8), 7: byte(i)}))
	}
	if len(table.byPrefix) > maxSources {
		t.Errorf("it remembers %d sources", len(table.byPrefix))
	}
	if leaves[len(leaves)-1](); fill(1) != 0 {
		t.Error("it forgot a source that has connections")
	}
}
