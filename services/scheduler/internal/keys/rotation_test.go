package keys

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// A cluster is schedulers' keys over a real etcd.
type cluster struct {
	t     *testing.T
	store *state.Store
	from  string
}

type scheduler struct {
	*Store
	stop func()
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{t, statetest.Store(t), t.TempDir()}
	check(t, enrol.Init(c.from))
	return c
}

func (c *cluster) issue(name string) string {
	dir := c.t.TempDir()
	check(c.t, enrol.Issue(c.from, dir, pki.Identity{Role: pki.Scheduler, Instance: name}, []string{"127.0.0.1"}))
	return dir
}

func (c *cluster) open(dir string) *Store {
	creds, err := pki.Load(dir)
	check(c.t, err)
	s, err := Open(c.store, creds)
	check(c.t, err)
	return s
}

func (c *cluster) start(dir string) scheduler {
	s := c.open(dir)
	stop, err := s.Keep(context.Background())
	check(c.t, err)
	c.t.Cleanup(stop)
	testenv.Eventually(c.t, func() error {
		_, err := c.store.Keepers().Get(c.t.Context(), state.Key{s.id})
		return err
	})
	return scheduler{s, stop}
}

var shop = &firebreakv1.Engagement{Tenant: "acme", Name: "shop", Credentials: []*firebreakv1.Credential{{Secret: "key"}}}

func (c *cluster) fill(s *Store) *meshv1.GetKeysResponse {
	for _, value := range []string{"earlier", "present"} {
		_, err := s.SetSecret(c.t.Context(), state.Key{"acme", "key"}, []byte(value))
		check(c.t, err)
	}
	keys, err := s.Unseal(c.t.Context(), shop)
	if check(c.t, err); len(keys.GetSecrets()["key"].GetValues()) != 2 {
		c.t.Fatal(keys)
	}
	return keys
}

func (c *cluster) opens(s *Store, want *meshv1.GetKeysResponse) {
	c.t.Helper()
	if got, err := s.Unseal(c.t.Context(), shop); !proto.Equal(got, want) {
		c.t.Errorf("%s unseals something else: %v", s.creds.Identity, err)
	}
}

// opened counts the sealed values in etcd that a key opens.
func (c *cluster) opened(key *seal.Key) (n int) {
	count := func(kind, name string, values ...[]byte) {
		for _, sealed := range values {
			if _, err := key.Open(placeOf(kind, state.Key{name}), sealed); err == nil {
				n++
			}
		}
	}
	for entry, err := range c.store.Secrets.List(c.t.Context(), nil, "") {
		check(c.t, err)
		count("secret", entry.Name, entry.Record.GetSealed()...)
	}
	for entry, err := range c.store.Authorities.List(c.t.Context(), nil, "") {
		check(c.t, err)
		count("CA", entry.Name, entry.Record.GetSealedKey())
	}
	return n
}

// neverHeld fails if any revision of etcd's has one of some secrets in it.
func (c *cluster) neverHeld(secrets ...[]byte) {
	now, err := c.store.Now(c.t.Context())
	check(c.t, err)
	for revision := range now {
		all, err := c.store.Client.Get(c.t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(revision+1))
		check(c.t, err)
		for _, kv := range all.Kvs {
			if slices.ContainsFunc(secrets, func(secret []byte) bool { return bytes.Contains(kv.Value, secret) }) {
				c.t.Fatalf("%s had a key in it", kv.Key)
			}
		}
	}
}

func TestAfterARotationTheOldSealingKeyOpensNothing(t *testing.T) {
	c := newCluster(t)
	downDir := c.issue("down")
	first, second := c.start(c.issue("first")), c.start(c.issue("second"))
	want, old := c.fill(first.Store), first.Ring()[0]
	revision, err := c.store.Secrets.Revision(t.Context(), state.Key{"acme", "key"})
	check(t, err)

	var writing errgroup.Group
	var done atomic.Bool
	writing.Go(func() (err error) {
		for n := 0; !done.Load() && err == nil; n++ {
			_, err = second.SetSecret(t.Context(), state.Key{"acme", fmt.Sprint("busy-", n%20)}, fmt.Append(nil, n))
		}
		return err
	})
	key, _, err := first.RotateSealingKey(t.Context())
	done.Store(true)
	check(t, errors.Join(err, writing.Wait()))
	if c.opened(old) != 0 || c.opened(key) < 3 {
		t.Errorf("the old key opens %d values, and the new one %d", c.opened(old), c.opened(key))
	}
	if now, err := c.store.Secrets.Revision(t.Context(), state.Key{"acme", "key"}); now != revision {
		t.Errorf("proxies see a change: %v", err)
	}
	c.neverHeld(key.Reveal(), []byte(hex.EncodeToString(key.Reveal())))

	// One that was down seals nothing until another has sent it the key.
	if _, err := c.open(downDir).SetSecret(t.Context(), state.Key{"acme", "key"}, []byte("stale")); !errors.Is(err, errBehind) {
		t.Errorf("with the old key: %v", err)
	}
	first.stop()
	for _, s := range []scheduler{first, second, c.start(downDir)} {
		c.opens(s.Store, want)
		if ring, err := seal.Load(s.creds.Dir()); len(ring) != 1 || ring[0].ID() != key.ID() {
			t.Errorf("%s has %d keys on its disk: %v", s.creds.Identity, len(ring), err)
		}
	}
}

func TestASealThatRacesARotationIsMadeAgain(t *testing.T) {
	c := newCluster(t)
	s := c.start(c.issue("first"))
	var used []string
	check(t, c.store.Transact(t.Context(), func(tx *state.Tx) error {
		key, err := s.sealer(tx)
		if check(t, err); used == nil {
			_, _, err = s.RotateSealingKey(t.Context())
		}
		used = append(used, key.ID())
		c.store.Secrets.Write(tx, state.Key{"acme", "key"}, &meshv1.SecretRecord{})
		return err
	}))
	if len(used) != 2 || used[1] != s.Ring()[0].ID() {
		t.Errorf("it sealed with %v", used)
	}
}

func TestAnySchedulerFinishesARotationOfTheSealingKey(t *testing.T) {
	for steps, name := range []string{"only the dead one had the key", "all had it", "it was in use", "half was resealed"} {
		t.Run(name, func(t *testing.T) {
			c, ctx := newCluster(t), t.Context()
			dead, otherDir := c.start(c.issue("dead")), c.issue("other")
			want, old := c.fill(dead.Store), dead.Ring()[0]
			var other scheduler
			if steps > 0 {
				other = c.start(otherDir)
			}
			id, err := dead.beginSealing(ctx)
			check(t, errors.Join(err, dead.awaitSchedulers(ctx)))
			if steps > 1 {
				check(t, dead.changeSealing(ctx, func(r *meshv1.SealingRecord) { r.Previous, r.Present, r.Next = r.GetPresent(), id, "" }, id))
			}
			if steps > 2 {
				_, err := resealTable(ctx, dead.Store, c.store.Secrets)
				check(t, err)
			}
			if dead.stop(); steps == 0 {
				other = c.start(otherDir)
			}
			c.opens(other.Store, want)
			if about, err := other.SealingStatus(ctx); !about.GetRotating() {
				t.Errorf("its state: %v, %v", about, err)
			}
			key, resealed, err := other.RotateSealingKey(ctx)
			if check(t, err); (key.ID() == id) != (steps > 0) || resealed != 2 || c.opened(old) != 0 {
				t.Errorf("it went on with %s after %s, and resealed %d", key.ID(), id, resealed)
			}
			c.opens(c.start(dead.creds.Dir()).Store, want)
		})
	}
}

func TestARotationKeepsTheOldKeyIfAValueDoesNotOpen(t *testing.T) {
	c, bad := newCluster(t), state.Key{"acme", "damaged"}
	s := c.start(c.issue("first"))
	want := c.fill(s.Store)
	check(t, c.store.Secrets.Put(t.Context(), bad, &meshv1.SecretRecord{Sealed: [][]byte{{1, 2, 3}}}))
	if _, _, err := s.RotateSealingKey(t.Context()); !strings.Contains(fmt.Sprint(err), "acme/damaged") {
		t.Errorf("got %v", err)
	}
	c.opens(s.Store, want)
	check(t, c.store.Secrets.Delete(t.Context(), bad))
	_, _, err := s.RotateSealingKey(t.Context())
	check(t, err)
	c.opens(s.Store, want)
}

func TestResealingKnowsEverySealedField(t *testing.T) {
	var found []string
	seen := map[protoreflect.FullName]bool{}
	var walk func(protoreflect.MessageDescriptor)
	walk = func(message protoreflect.MessageDescriptor) {
		if seen[message.FullName()] {
			return
		}
		seen[message.FullName()] = true
		for i := range message.Fields().Len() {
			if field := message.Fields().Get(i); field.Message() != nil {
				walk(field.Message())
			} else if field.Kind() == protoreflect.BytesKind && strings.Contains(string(field.Name()), "sealed") {
				found = append(found, fmt.Sprint(message.Name(), ".", field.Name()))
			}
		}
	}
	for _, record := range statetest.Store(t).Lasting() {
		walk(record.ProtoReflect().Descriptor())
	}
	if slices.Sort(found); fmt.Sprint(found) != "[AuthorityRecord.sealed_key SecretRecord.sealed]" {
		t.Errorf("reseal and resealAll must cover %v", found)
	}
}

func TestARotationOfTheCAWaitsForEveryMember(t *testing.T) {
	c, ctx := newCluster(t), t.Context()
	downDir := c.issue("down")
	first, second := c.start(c.issue("first")), c.start(c.issue("second"))
	old := first.held()[0]
	next, endorsement, err := enrol.Successor(c.from)
	check(t, err)
	for _, name := range []string{"host1", "removed"} {
		check(t, c.store.Hosts.Put(ctx, state.Key{name}, &meshv1.HostRecord{Node: &meshv1.NodeRecord{Name: name}, Removed: name == "removed"}))
	}
	check(t, c.store.Members.Put(ctx, state.Key{"listener", "gone"}, &meshv1.MemberRecord{}))
	report := func(role string, issuer *pki.Authority, renews bool, roots ...*pki.Authority) {
		r := &meshv1.TrustReport{Issuer: issuer.Fingerprint(), Renews: renews}
		for _, ca := range roots {
			r.Roots = append(r.Roots, ca.Fingerprint())
		}
		check(t, c.store.TrustReports().Put(ctx, state.Key{role, "host1"}, r))
	}
	is := func(want string, signer *pki.Authority) {
		t.Helper()
		testenv.Eventually(t, func() error {
			about, err := second.CAStatus(ctx)
			got := fmt.Sprint(about.GetStage(), " ", len(about.GetRoots()))
			for _, l := range about.GetWaiting() {
				got += " " + l.GetId()
			}
			if got != "CA_STAGE_"+want {
				return errors.Join(err, errors.New(got))
			}
			return nil
		})
		check(t, c.store.Transact(ctx, func(tx *state.Tx) error {
			ca, _, err := second.Signer(tx)
			if err == nil && ca.Fingerprint() != signer.Fingerprint() {
				t.Errorf("at %s the other CA signs", want)
			}
			return err
		}))
	}
	without := []string{"listener/gone"}
	refused := func(err error, why string) {
		t.Helper()
		if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v; want %q", err, why)
		}
	}

	forged, err := next.Endorse(next)
	check(t, err)
	refused(first.BeginCA(ctx, next, forged), "not endorsed")
	is("SETTLED 1", old)
	check(t, errors.Join(first.BeginCA(ctx, next, endorsement), first.BeginCA(ctx, next, endorsement)))
	is("TRUSTING 2 listener/gone nodeagent/host1 proxy/host1", old)
	first.stop() // The other has the key by now.
	third, err := pki.OpenAuthority(filepath.Join(t.TempDir(), "third"))
	check(t, err)
	refused(second.BeginCA(ctx, third, nil), "under way")

	report("proxy", old, true, old, next)
	report("nodeagent", old, true, old)
	refused(second.AdvanceCA(ctx, trusting, without), "nodeagent/host1: it does not trust")
	report("nodeagent", old, false, old, next)
	refused(second.AdvanceCA(ctx, trusting, without), "lists no schedulers")
	report("nodeagent", old, true, old, next)
	refused(second.AdvanceCA(ctx, trusting, nil), "listener/gone")
	check(t, errors.Join(second.AdvanceCA(ctx, trusting, without), second.AdvanceCA(ctx, trusting, without)))
	is("REISSUING 2 listener/gone nodeagent/host1 proxy/host1", next)

	report("proxy", next, true, old, next)
	refused(second.AdvanceCA(ctx, reissuing, without), "from the old CA")
	report("nodeagent", next, true, old, next)
	check(t, second.AdvanceCA(ctx, reissuing, without))
	report("proxy", next, true, next)
	is("SETTLED 1 nodeagent/host1", next)

	c.neverHeld(next.Reveal()[len(next.PEM()):])
	for _, s := range []scheduler{second, c.start(downDir)} {
		if held := c.open(s.creds.Dir()).held(); held[0].Fingerprint() != next.Fingerprint() || held[1] != nil {
			t.Errorf("%s does not have the new CA alone", s.creds.Identity)
		}
	}
}
