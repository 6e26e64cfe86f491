// Package outbound is the monitor's only way to an address that a tenant names. It gets an engagement's
// endpoints and their secrets from a scheduler, and posts to them under the forbidden and private rules.
package outbound

import (
	"context"
	"crypto/x509"
	"net/netip"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// A Caller is a Client, or in tests a fake of one.
type Caller interface {
	// Terms returns an engagement's endpoints and their secrets.
	Terms(context.Context, evidence.LogName) (Terms, error)
	// Keep has Terms answer while no scheduler does, until ctx ends.
	Keep(context.Context, evidence.LogName)
	// Post makes one request. Its error is a *Failure.
	Post(context.Context, Request) (Reply, error)
}

// A Client is safe for concurrent use.
type Client struct {
	Schedulers []meshv1.OutboundServiceClient
	Resolver   *resolve.Resolver
	Roots      *x509.CertPool
	// Networks are the private ranges that engagements may list, besides their tenants' own.
	Networks []netip.Prefix
	// Labels are the host's, which say whose networks it serves.
	Labels map[string]string

	mu   sync.Mutex
	kept map[evidence.LogName]*kept
}
