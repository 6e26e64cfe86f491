// Package vault holds one engagement's CA and secrets in a proxy's memory, and puts each secret where
// its credential says and nowhere else. Its types are safe for concurrent use.
package vault

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

const (
	// fetchTimeout bounds the wait for a scheduler, or for a token.
	fetchTimeout = 10 * time.Second
	// maxRetired is how many values that are no longer stored stay scrubbed.
	maxRetired = 1024
)

// Config is what a Vault works with.
type Config struct {
	// Key is the tenant and the engagement.
	Key   state.Key
	Store *state.Store
	Keys  meshv1.KeyServiceClient
	// The rest are for fetching OAuth tokens.
	Roots    *x509.CertPool
	Resolver *resolve.Resolver
	Exit     *upstream.Proxy
	Policy   func() *policy.Engagement
	Append   func(*firebreakv1.Event)
	Halts    *halt.Mirror
}

// A Vault is for one engagement on one host.
type Vault struct {
	config    Config
	scrubber  scrub.Scrubber
	authority atomic.Pointer[mint.Authority]
	// edition is nil until the first Refresh.
	edition atomic.Pointer[edition]

	refreshing sync.Mutex

	mu sync.Mutex
	// known is what the scrubber has but for the clients' tokens, the longest out of use first.
	known   []string
	clients map[string]*client
}

// An edition is one state of an engagement's credentials and of their secrets.
type edition struct {
	credentials []*firebreakv1.Credential
	revisions   map[string]int64
	// bare means that there has never been a secret.
	bare bool

	keys     atomic.Pointer[Keys]
	fetching flight
}

// New returns a Vault that has nothing until it is refreshed.
func New(config Config) *Vault { return &Vault{config: config} }

// Refresh notes any change to an engagement's credentials or their secrets. It never waits for a scheduler.
func (v *Vault) Refresh(ctx context.Context, e *firebreakv1.Engagement) error {
	v.refreshing.Lock()
	defer v.refreshing.Unlock()
	next := &edition{credentials: e.GetCredentials(), revisions: map[string]int64{}}
	if names := engagement.SecretsOf(e); len(names) > 0 {
		all, err := v.config.Store.Secrets.Revisions(ctx, v.config.Key[:1])
		if err != nil {
			return fmt.Errorf("checking for changed secrets: %w", err)
		}
		for _, name := range names {
			next.revisions[name] = all[name]
		}
	}
	v.publish(ctx, next)
	return nil
}

// publish makes an edition the present one, if it differs from that.
func (v *Vault) publish(ctx context.Context, next *edition) {
	last := v.edition.Load()
	same := func(a, b *firebreakv1.Credential) bool { return proto.Equal(a, b) }
	if last != nil && maps.Equal(last.revisions, next.revisions) && slices.EqualFunc(last.credentials, next.credentials, same) {
		return
	}
	next.bare = last == nil && len(next.revisions) == 0
	v.edition.Store(next)
	if last != nil && len(next.revisions) > 0 {
		// Streams that are open must learn the new values, though no request may come to ask for them.
		next.fetching.start(ctx, func(ctx context.Context) error { return v.fetch(ctx, next) })
	}
}

var errUnread = errors.New("the engagement's credentials have not been read yet")

// Authority returns the engagement's CA.
func (v *Vault) Authority(ctx context.Context) (*mint.Authority, error) {
	if a := v.authority.Load(); a != nil {
		return a, nil
	}
	e := v.edition.Load()
	if e == nil {
		return nil, errUnread
	}
	if err := e.fetching.do(ctx, func(ctx context.Context) error { return v.fetch(ctx, e) }); err != nil {
		return nil, err
	}
	return v.authority.Load(), nil
}

// Keys returns the credentials as of the last Refresh. They are nil if there have never been any.
func (v *Vault) Keys(ctx context.Context) (*Keys, error) {
	e := v.edition.Load()
	if e == nil {
		return nil, errUnread
	}
	if e.bare {
		return nil, nil //nolint:nilnil // A nil *Keys works, and does nothing.
	}
	if keys := e.keys.Load(); keys != nil {
		return keys, nil
	}
	if err := e.fetching.do(ctx, func(ctx context.Context) error { return v.fetch(ctx, e) }); err != nil {
		return nil, err
	}
	return e.keys.Load(), nil
}

func (v *Vault) fetch(ctx context.Context, e *edition) error {
	if e.keys.Load() != nil {
		return nil
	}
	reply, err := v.config.Keys.GetKeys(ctx, &meshv1.GetKeysRequest{Tenant: v.config.Key[0], Engagement: v.config.Key[1]}, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("no scheduler gave the engagement's keys: %s", status.Convert(err).Message())
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.authority.Load() == nil {
		authority, err := mint.Load(reply.GetAuthorityCertificate(), reply.GetAuthorityKey())
		if err != nil {
			return fmt.Errorf("the engagement's CA: %w", err)
		}
		v.authority.Store(authority)
	}
	v.learn(reply.GetSecrets())
	keys, err := v.newKeys(e.credentials, reply.GetSecrets())
	if err == nil {
		e.keys.Store(keys)
	}
	return err
}

// learn has values scrubbed, which must come before any is used.
func (v *Vault) learn(secrets map[string]*meshv1.SecretValues) {
	stored := map[string]bool{}
	for _, secret := range secrets {
		for _, value := range secret.GetValues() {
			for _, text := range scrub.Sensitive(string(value)) {
				stored[text] = true
			}
		}
	}
	retired := slices.DeleteFunc(v.known, func(text string) bool { return stored[text] })
	excess := max(0, len(retired)-maxRetired)
	v.scrubber.Forget(retired[:excess]...)
	v.known = slices.AppendSeq(retired[excess:], maps.Keys(stored))
	v.scrubber.Add(v.known...)
}

// Scrubber is for what is stored. It knows what the vault does, even while it cannot fetch the rest.
func (v *Vault) Scrubber(ctx context.Context) *scrub.Scrubber {
	if keys, err := v.Keys(ctx); err == nil {
		return keys.Scrubber()
	}
	return &v.scrubber
}
