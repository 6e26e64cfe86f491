package service

import (
	"fmt"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
)

const maxMonitors = 16

// Calls take turns, and those that are safe to repeat go on to the next monitor. So one that is up, and has lost its
// database, keeps nobody.
const anyMonitor = `{
	"loadBalancingConfig": [{"round_robin": {}}],
	"methodConfig": [{
		"name": [{"service": "firebreak.mesh.v1.IngestService"}, {"service": "firebreak.v1.EventService"}, {"service": "firebreak.v1.EvidenceService"}],
		"retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.05s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}
	}]
}`

// DialMonitors returns a connection to whichever are up of some addresses with commas between.
func DialMonitors(creds *pki.Credentials, addresses string) (*grpc.ClientConn, error) {
	list := strings.Split(addresses, ",")
	if len(list) == 1 {
		return rpc.Dial(creds, pki.Monitor, addresses)
	} else if len(list) > maxMonitors {
		return nil, fmt.Errorf("monitor has %d addresses, and may have %d", len(list), maxMonitors)
	}
	var all resolver.State
	for _, address := range list {
		address = strings.TrimSpace(address)
		if _, _, err := net.SplitHostPort(address); err != nil {
			return nil, fmt.Errorf("monitor must be addresses and ports with commas between, and has %q", address)
		}
		all.Addresses = append(all.Addresses, resolver.Address{Addr: address})
	}
	fixed := manual.NewBuilderWithScheme("passthrough") // In place of rpc.Dial's, which knows one address.
	fixed.InitialState(all)
	return rpc.Dial(creds, pki.Monitor, all.Addresses[0].Addr, grpc.WithResolvers(fixed), grpc.WithDefaultServiceConfig(anyMonitor),
		// One that has gone silent must be given up well before an engagement would stall.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}))
}
