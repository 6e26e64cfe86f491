package etcd

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// A mesh is a CA, and real members of etcd on loopback.
type mesh struct {
	t         *testing.T
	ca        *pki.Authority
	members   []*pki.Credentials
	addresses []string
	stops     []func()
	config    service.EtcdMemberConfig
}

func newCA(t *testing.T) *pki.Authority {
	ca, err := pki.OpenAuthority(filepath.Join(t.TempDir(), pki.AuthorityFile))
	check(t, err)
	return ca
}

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

func newMesh(t *testing.T, size int) *mesh {
	m := &mesh{t: t, ca: newCA(t), config: service.EtcdMemberConfig{Peers: map[string]string{}}}
	for n := range size {
		m.members = append(m.members, m.issue(pki.Etcd, fmt.Sprint("member", n)))
		if size > 1 {
			m.config.Peers[fmt.Sprint("member", n)] = freeAddress(t)
		}
	}
	t.Cleanup(m.stop)
	return m
}

func (m *mesh) issue(role pki.Role, name string) *pki.Credentials {
	dir := m.t.TempDir()
	check(m.t, m.ca.Issue(dir, pki.Identity{Role: role, Instance: name}, "127.0.0.1"))
	creds, err := pki.Load(dir)
	check(m.t, err)
	return creds
}

func (m *mesh) start() {
	m.addresses = make([]string, len(m.members))
	var starting errgroup.Group
	for i, creds := range m.members {
		ctx, cancel := context.WithCancel(context.Background())
		ready, ended := make(chan string, 1), make(chan error, 1)
		env := service.Env{Config: service.Config{Listen: "127.0.0.1:0", EtcdMember: m.config}, Credentials: creds, Ready: func(address string) { ready <- address }}
		go func() {
			ended <- Main(ctx, env)
			close(ready)
		}()
		m.stops = append(m.stops, func() {
			if cancel(); m.addresses[i] != "" {
				if err := <-ended; err != nil {
					m.t.Error(err)
				}
			}
		})
		starting.Go(func() error {
			if m.addresses[i] = <-ready; m.addresses[i] == "" {
				return <-ended
			}
			return nil
		})
	}
	check(m.t, starting.Wait())
}

func (m *mesh) stop() {
	var stopping sync.WaitGroup
	for _, stop := range m.stops {
		stopping.Go(stop)
	}
	stopping.Wait()
	m.stops = nil
}

func (m *mesh) open(creds *pki.Credentials) *state.Store {
	m.t.Helper()
	store, err := state.Open(m.t.Context(), m.addresses, creds)
	check(m.t, err)
	m.t.Cleanup(func() { store.Close() })
	return store
}

func (m *mesh) as(role pki.Role) *state.Store { return m.open(m.issue(role, "test")) }

// tablesOf finds them apart from how package state does.
func tablesOf(store *state.Store) (names []string) {
	add := func(value reflect.Value) {
		if table, ok := reflect.TypeAssert[interface{ Name() string }](value); ok {
			names = append(names, table.Name())
		}
	}
	for field, value := range reflect.ValueOf(store).Elem().Fields() {
		if field.IsExported() {
			add(value)
		}
	}
	for _, method := range reflect.ValueOf(store).Methods() {
		if t := method.Type(); t.NumIn() == 0 && t.NumOut() == 1 && strings.HasPrefix(t.Out(0).Name(), "Table[") {
			add(method.Call(nil)[0])
		}
	}
	return names
}

// access is stated here apart from the rules, so that widening one takes two changes. Its letters are for the
// scheduler, nodeagent, proxy, monitor and listener: r reads, w reads and writes, and - does neither.
var access = map[string]string{
	"tenants": "w-rr-", "purged": "w----", "tokens": "w----", "usage": "w----", "weights": "w----", "allowances": "w----", "admissions": "w----",
	"platform": "w-r--", "networks": "w----", "proposals": "w----", "unsettled": "w----", "engagements": "wrrrr",
	"secrets": "w----", "secret-marks": "w-r--", "authorities": "w----",
	"templates": "w----", "images": "ww---", "image-bakes": "ww---", "bakes": "rw---", "builds": "w----",
	"sandboxes": "wr---", "claims": "ww---", "exits": "ww---", "requests": "w----",
	"snapshots": "ww---", "snapshot-names": "w----", "folders": "w----", "branches": "ww---", "routes": "w-r--", "sets": "w----",
	"ledgers": "w-w--", "dockets": "w-w--", "holds": "w-w-r", "hold-contents": "w-w--", "halts": "wwwww", "halt-changes": "wwwww",
	"hosts": "wwrr-", "nodes": "rw---", "proxies": "w-wr-", "listeners": "r-rrw", "monitors": "r--w-",
	"members": "w-r--", "members/proxy": "w-w--", "members/monitor": "w-rw-", "members/nodeagent": "wwr--", "members/listener": "w-r-w",
	"trust": "wrrrr", "trust-reports": "w----", "trust-reports/proxy": "w-w--", "trust-reports/etcd": "w----",
	"sealing": "w----", "keepers": "w----", "restoring": "w----", "election": "w----", "locks": "w----",
	"a-later-table": "w----",
}

var roles = []pki.Role{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Monitor, pki.Listener}

func allowed(t *testing.T, err error) bool {
	t.Helper()
	if err != nil && !strings.Contains(err.Error(), "permission denied") {
		t.Fatal(err)
	}
	return err == nil
}

func TestEachRoleHasExactlyItsTables(t *testing.T) {
	m := newMesh(t, 1)
	m.start()
	for _, name := range tablesOf(m.as(pki.Scheduler)) {
		if access[name] == "" {
			t.Errorf("say who may use the table %q", name)
		}
	}
	for i, role := range roles {
		t.Run(string(role), func(t *testing.T) {
			t.Parallel()
			ctx, client := t.Context(), m.as(role).Client
			for table, letters := range access {
				prefix, key := "/firebreak/"+table+"/", "/firebreak/"+table+"/a/"+string(role)
				_, getErr := client.Get(ctx, key)
				_, listErr := client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
				_, ifErr := client.Txn(ctx).If(clientv3.Compare(clientv3.Value(key), "=", "a guess")).Commit()
				watching, stop := context.WithCancel(ctx)
				created := <-client.Watch(watching, prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
				stop()
				_, putErr := client.Txn(ctx).Then(clientv3.OpPut(key, "")).Commit()
				_, deleteErr := client.Delete(ctx, key)
				reads, writes := letters[i] != '-', letters[i] == 'w'
				got := []bool{allowed(t, getErr), allowed(t, listErr), allowed(t, ifErr), allowed(t, created.Err()), allowed(t, putErr), allowed(t, deleteErr)}
				if !slices.Equal(got, []bool{reads, reads, reads, reads, writes, writes}) {
					t.Errorf("%s: get, list, compare, watch, put and delete are %v; want %c", table, got, letters[i])
				}
			}
			_, disableErr := client.AuthDisable(ctx)
			_, grantErr := client.UserGrantRole(ctx, string(role), "root")
			_, compactErr := client.Compact(ctx, 1)
			_, memberErr := client.MemberRemove(ctx, 1)
			_, outsideErr := client.Put(ctx, "/elsewhere", "")
			snapshot, copyErr := etcdserverpb.NewMaintenanceClient(client.ActiveConnection()).Snapshot(ctx, &etcdserverpb.SnapshotRequest{})
			if copyErr == nil {
				_, copyErr = snapshot.Recv()
			}
			for i, err := range []error{disableErr, grantErr, compactErr, memberErr, outsideErr, copyErr} {
				if allowed(t, err) {
					t.Errorf("it may do the administrator's call %d", i)
				}
			}
		})
	}
}

func TestALeaseIsItsRolesAloneAndStillRunsOut(t *testing.T) {
	m := newMesh(t, 1)
	m.start()
	ctx, nodeagent, proxy := t.Context(), m.as(pki.NodeAgent), m.as(pki.Proxy)
	register := func(name string, seconds int64) clientv3.LeaseID {
		lease, err := nodeagent.Client.Grant(ctx, seconds)
		check(t, err)
		check(t, nodeagent.Nodes.Put(ctx, state.Key{name}, &meshv1.NodeRecord{}, clientv3.WithLease(lease.ID)))
		return lease.ID
	}
	kept := register("kept", 600)
	register("brief", 5)
	if _, err := proxy.Client.Revoke(ctx, kept); allowed(t, err) {
		t.Error("a proxy took a host down")
	}
	_, err := nodeagent.Client.KeepAliveOnce(ctx, kept)
	check(t, err)
	testenv.Eventually(t, func() error {
		if names, err := nodeagent.Nodes.Names(ctx, nil); len(names) != 1 || !names["kept"] {
			return errors.Join(err, fmt.Errorf("%v are up", names))
		}
		return nil
	})
	_, err = nodeagent.Client.Revoke(ctx, kept)
	check(t, err)
}

func TestAuthenticationComesOnOverExistingData(t *testing.T) {
	m := newMesh(t, 1)
	m.start()
	ctx, admin, key := t.Context(), m.as(pki.Etcd), state.Key{"acme", "token"}
	_, wideErr := admin.Client.RoleGrantPermission(ctx, "proxy", "/firebreak/tokens/", "/firebreak/tokens0", clientv3.PermissionType(clientv3.PermRead))
	_, rootErr := admin.Client.UserGrantRole(ctx, "proxy", "root")
	_, goneErr := admin.Client.UserDelete(ctx, "scheduler")
	_, offErr := admin.Client.AuthDisable(ctx)
	check(t, errors.Join(wideErr, rootErr, goneErr, offErr, m.as(pki.Listener).Tokens.Put(ctx, key, &meshv1.TokenRecord{})))
	m.stop()
	m.start()
	_, err := m.as(pki.Scheduler).Tokens.Get(ctx, key)
	check(t, err)
	if _, err := m.as(pki.Proxy).Tokens.Get(ctx, key); allowed(t, err) {
		t.Error("a proxy read a token")
	}
	// A restart with nothing to change disturbs no call that is under way.
	admin = m.as(pki.Etcd)
	before, beforeErr := admin.Client.AuthStatus(ctx)
	check(t, errors.Join(beforeErr, admin.Authorize(ctx)))
	if after, err := admin.Client.AuthStatus(ctx); err != nil || after.AuthRevision != before.AuthRevision {
		t.Errorf("the roles went from %v to %v, %v", before, after, err)
	}
}

func TestAFullEtcdMakesRoomAndTakesWritesAgain(t *testing.T) {
	m := newMesh(t, 1)
	m.config.QuotaMiB = 16
	m.start()
	store, key := m.as(pki.Proxy), state.Key{"acme", "hold"}
	put := func() error {
		return store.HoldContents.Put(t.Context(), key, &meshv1.HoldContent{Request: make([]byte, 1<<20)})
	}
	testenv.Eventually(t, func() error {
		if err := put(); !strings.Contains(fmt.Sprint(err), "space exceeded") {
			return errors.Join(err, errors.New("it is not full"))
		}
		return nil
	})
	testenv.Eventually(t, put)
}

func TestHistoryGoesOnceTheSealingKeyHasBeenRotated(t *testing.T) {
	m := newMesh(t, 1)
	m.start()
	ctx, store := t.Context(), m.as(pki.Scheduler)
	revision, err := store.Now(ctx)
	check(t, errors.Join(err, store.Sealing().Put(ctx, state.Only, &meshv1.SealingRecord{Present: "new"})))
	testenv.Eventually(t, func() error {
		if _, err := store.Client.Get(ctx, "/firebreak/secrets/a", clientv3.WithRev(revision)); !errors.Is(err, rpctypes.ErrCompacted) {
			return errors.Join(err, errors.New("the old revision can be read"))
		}
		return nil
	})
}

func TestThreeMembersChangeTheirCAWhileTheyServe(t *testing.T) {
	m := newMesh(t, 3)
	m.start()
	ctx, old, next := t.Context(), m.ca, newCA(t)
	scheduler, staleMember := m.issue(pki.Scheduler, "test"), m.issue(pki.Etcd, "stale")
	store := m.open(scheduler)
	session, end, err := store.Session(ctx, 60)
	check(t, err)
	defer end()
	check(t, store.Keepers().Put(ctx, state.Key{"leased"}, &meshv1.KeeperRecord{}, clientv3.WithLease(session.Lease())))
	reach := func(issuer *pki.Authority, trusted ...*pki.Authority) {
		t.Helper()
		trust, want := &meshv1.TrustRecord{Signer: issuer.Fingerprint()}, &meshv1.TrustReport{Issuer: issuer.Fingerprint()}
		for _, ca := range trusted {
			trust.Roots, want.Roots = append(trust.Roots, ca.Root()), append(want.Roots, ca.Fingerprint())
		}
		check(t, scheduler.Trust(trust.GetRoots(), ""))
		testenv.Eventually(t, func() error { return store.Trust.Put(ctx, state.Only, trust) })
		for _, creds := range m.members {
			testenv.Eventually(t, func() error {
				if report, err := store.TrustReports().Get(ctx, state.Key{"etcd", creds.Identity.Instance}); !proto.Equal(report, want) {
					return errors.Join(err, fmt.Errorf("%s reports %v", creds.Identity, report))
				}
				return nil
			})
		}
	}
	peersAdmit := func(creds *pki.Credentials) (n int) {
		for _, address := range m.config.Peers {
			conn, err := tls.Dial("tcp", address, creds.Client(pki.Etcd))
			check(t, err)
			fmt.Fprint(conn, "GET /version HTTP/1.0\r\n\r\n")
			if reply, _ := io.ReadAll(conn); bytes.Contains(reply, []byte("etcdserver")) {
				n++
			}
			conn.Close()
		}
		return n
	}

	reach(old, old, next)
	for _, creds := range append([]*pki.Credentials{scheduler}, m.members...) {
		check(t, creds.Renew(func(request []byte) ([]byte, error) {
			return next.Sign(request, creds.Identity, []string{"127.0.0.1"}, time.Hour)
		}))
	}
	reach(next, old, next)
	check(t, staleMember.Trust([][]byte{old.Root(), next.Root()}, ""))
	stale := m.open(staleMember)
	if n := peersAdmit(staleMember); n != 3 {
		t.Errorf("%d members take the old CA's certificate while it is trusted", n)
	}
	reach(next, next)
	if n := peersAdmit(staleMember); n != 0 || peersAdmit(m.members[0]) != 3 {
		t.Errorf("%d members take the old CA's certificate for a peer's, or not all take the new one's", n)
	}
	brief, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if _, err := stale.Trust.Get(brief, state.Only); err == nil {
		t.Error("a client with the old CA's certificate still reads")
	}
	testenv.Eventually(t, func() error {
		_, err := store.Keepers().Get(ctx, state.Key{"leased"})
		return err
	})
}
