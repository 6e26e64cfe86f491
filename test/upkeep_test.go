package test

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestEtcdRefusesEachServiceOutsideItsRole(t *testing.T) {
	t.Parallel()
	onDev, inCluster := shared(t), twoHosts(t)
	// What each must be able to read, and must not, and what it must not write.
	for role, tables := range map[pki.Role]struct{ reads, cannotRead, cannotWrite string }{
		pki.Scheduler: {"tokens", "", "nodes monitors listeners"},
		pki.NodeAgent: {"claims", "tokens secrets authorities keepers holds", "engagements tokens sandboxes trust members"},
		pki.Proxy:     {"engagements", "tokens secrets authorities keepers sandboxes", "engagements tokens networks platform claims trust members"},
		pki.Monitor:   {"halts", "tokens secrets authorities keepers", "engagements tokens tenants trust"},
		pki.Listener:  {"holds", "tokens secrets authorities keepers hold-contents", "engagements tokens holds trust"},
	} {
		for _, conn := range []*grpc.ClientConn{
			onDev.dial(t, "etcd", credentials.NewTLS(onDev.credentials(t, string(role)).Client(pki.Etcd))),
			inCluster.dialService(t, inCluster.servicesIn(pki.Etcd)[0], credentialsOf(t, inCluster.servicesIn(role)[0]).Client(pki.Etcd)),
		} {
			etcd := etcdserverpb.NewKVClient(conn)
			list := func(table string) error {
				_, err := etcd.Range(t.Context(), &etcdserverpb.RangeRequest{Key: []byte("/firebreak/" + table + "/"), RangeEnd: []byte("/firebreak/" + table + "0"), KeysOnly: true})
				return err
			}
			check(t, list(tables.reads))
			for table := range strings.FieldsSeq(tables.cannotRead) {
				equal(t, fmt.Sprint("the ", role, " reading ", table), status.Code(list(table)), codes.PermissionDenied)
			}
			for table := range strings.FieldsSeq(tables.cannotWrite) { // Of a key that there is not, so that a failure spoils no other test.
				_, err := etcd.DeleteRange(t.Context(), &etcdserverpb.DeleteRangeRequest{Key: []byte("/firebreak/" + table + "/none")})
				equal(t, fmt.Sprint("the ", role, " writing ", table), status.Code(err), codes.PermissionDenied)
			}
			_, err := etcdserverpb.NewAuthClient(conn).UserList(t.Context(), &etcdserverpb.AuthUserListRequest{})
			wantCode(t, err, codes.PermissionDenied, "")
		}
	}
	// The command for an operator's own etcd finds nothing to change in ours.
	contains(t, inCluster.ok(t, "cluster", "etcd-roles", inCluster.servicesIn(pki.Etcd)[0].Config.Listen, "--from", inCluster.access.DataDir, "--json"), "authenticating")
}

const withCredential = "scope: {include: [%s]}\ncredentials: [{name: key, host: %[1]s, secret: %s, as: bearer, always: true}]"

// verifies exports an engagement's evidence, and checks it against a public key.
func (w *world) verifies(t *testing.T, engagement, key string) {
	t.Helper()
	bundle := filepath.Join(t.TempDir(), "bundle")
	w.ok(t, "evidence", "export", "-e", engagement, "-o", bundle)
	contains(t, w.ok(t, "evidence", "verify", bundle, "--key", writeFile(t, "key", key)), "verified")
}

var sealingPoints, restorePoints = []string{"sealing.halfway", "sealing.made", "sealing.switched"}, []string{"restore.committed", "restore.loaded", "restore.stored"}

func TestEachKeyRotatesOnARunningCluster(t *testing.T) {
	w := private(t)
	check(t, w.startCluster(3, 2, func(s *lab.Service) { s.Config.NodeAgent.LostAfter = time.Hour }))
	app, secret, from, schedulers := w.site(t, nil), w.newSecret(t, ""), w.access.DataDir, w.servicesIn(pki.Scheduler)
	name := w.engagementFrom(t, withCredential, app.name, secret)
	var guests []guest
	for _, host := range []string{"host1", "host2"} {
		guests = append(guests, w.createOn(t, host, &firebreakv1.CreateSandboxRequest{Engagement: name}))
	}
	vms := w.vmms()
	allWork := func(t *testing.T) {
		t.Helper()
		for _, g := range guests {
			eventually(t, func() error {
				result, err := w.Exec(t.Context(), g.GetId(), shell("curl -fsS -m 20 "+app.url("/"+g.GetId())))
				return cmp.Or(err, countIs(int(result.GetCommand().GetExitCode()), 0))
			})
			request := lastRequest(t, app.secure)
			equal(t, "the last request", request.URI+" "+request.Header.Get("Authorization"), "/"+g.GetId()+" Bearer "+secret.value)
		}
		if !maps.Equal(w.vmms(), vms) {
			t.Errorf("the VMs were %v, and are %v", vms, w.vmms())
		}
	}
	allWork(t)

	t.Run("SigningKey", func(t *testing.T) {
		old := w.ok(t, "evidence", "key")
		key := w.ok(t, "cluster", "rotate", "signing-key")
		if key == old {
			t.Fatal("the key is as it was")
		}
		contains(t, w.ok(t, "cluster", "keys"), key)
		allWork(t)
		w.verifies(t, name, key)
	})

	t.Run("SealingKey", func(t *testing.T) {
		old, err := seal.Load(from)
		check(t, err)
		for _, name := range testenv.Size(sealingPoints[:1], sealingPoints) {
			point, interrupted := armIn(t, name, schedulers[0]), make(chan error, 1)
			doomed := w.through(t, schedulers[0])
			go func() {
				_, err := doomed.Upkeep.RotateSealingKey(t.Context(), &firebreakv1.RotateSealingKeyRequest{})
				interrupted <- err
			}()
			point.await()
			schedulers[0].Kill()
			point.release()
			wantCode(t, <-interrupted, codes.Unavailable, "")
			contains(t, w.ok(t, "cluster", "keys", "--json"), `"state":"rotating"`)
			contains(t, w.ok(t, "cluster", "rotate", "sealing-key", "--from", from), "sealed 2 records")
			w.revive(t, schedulers[0])
		}

		stored := &meshv1.SecretRecord{}
		check(t, proto.Unmarshal([]byte(w.stored(t, "secrets")[0][1]), stored))
		place := "the secret default/" + secret.name
		if _, err := old.Open(place, stored.GetSealed()[0]); err == nil {
			t.Error("the old key opens the secret")
		}
		for _, dir := range []string{from, schedulers[0].Config.Dir, schedulers[1].Config.Dir} {
			eventually(t, func() error {
				ring, err := seal.Load(dir)
				_, openErr := ring.Open(place, stored.GetSealed()[0])
				return cmp.Or(err, openErr, countIs(len(ring), 1))
			})
		}
		secret = w.setSecret(t, secret.name, rand.Text())
		allWork(t)
	})

	t.Run("CA", func(t *testing.T) {
		down := []*lab.Service{w.cluster.Service(pki.NodeAgent, "host2"), w.cluster.Service(pki.Proxy, "host2")}
		stale, monitor := filepath.Join(t.TempDir(), "scheduler"), w.servicesIn(pki.Monitor)[0]
		w.ok(t, "cluster", "issue", "scheduler", "stale", "--from", from, "--dir", stale, "--host", "127.0.0.1")
		for _, s := range down {
			s.Stop()
		}
		if r := w.cli(t, "cluster", "rotate", "ca", "--from", from, "--timeout", "1s"); r.exit != 1 {
			t.Fatalf("with a host down: %+v", r)
		}
		if r := w.cli(t, "cluster", "rotate", "ca", "--from", from, "--finish", "--timeout", "1s"); r.exit != 1 {
			t.Fatalf("finishing with a host down: %+v", r)
		}
		eventually(t, func() error {
			reply, err := w.Upkeep.GetKeyStatus(t.Context(), &firebreakv1.GetKeyStatusRequest{})
			return cmp.Or(err, countIs(len(reply.GetCa().GetWaiting()), 2))
		})
		contains(t, w.ok(t, "cluster", "keys"), "trusting", "nodeagent/host2", "proxy/host2")
		w.revive(t, down...)
		contains(t, w.ok(t, "cluster", "rotate", "ca", "--from", from), "--finish")

		// As clients must, and as one that had stolen a certificate could.
		both, err := pki.ReadRoots(from)
		check(t, errors.Join(err, countIs(len(both), 2), pki.WriteRoots(stale, both...), w.Client.Close()))
		w.Client, err = w.access.Client()
		check(t, err)
		thief, err := pki.Load(stale)
		check(t, err)
		callers := map[*lab.Service]*grpc.ClientConn{}
		health := func(conn *grpc.ClientConn) error {
			_, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			return err
		}
		for _, s := range append([]*lab.Service{monitor, w.servicesIn(pki.Etcd)[0], schedulers[0]}, down...) {
			callers[s] = w.dialService(t, s, thief.Client(s.Role))
			check(t, health(callers[s]))
		}

		for range 2 { // The second does nothing.
			contains(t, w.ok(t, "cluster", "rotate", "ca", "--from", from, "--finish", "--json"), `"state":"settled"`, `"waiting":[]`)
		}
		for s, conn := range callers {
			equal(t, fmt.Sprint("the old CA's certificate at the ", s), status.Code(health(conn)), codes.Unavailable)
		}
		for _, s := range w.cluster.Services {
			creds := credentialsOf(t, s)
			equal(t, fmt.Sprint("the CAs of the ", s), fmt.Sprint(creds.Roots(), creds.Issuer()), fmt.Sprint([]string{pki.Fingerprint(both[1])}, pki.Fingerprint(both[1])))
		}
		ca, err := pki.LoadAuthority(filepath.Join(from, pki.AuthorityFile))
		check(t, err)
		equal(t, "the CA that cluster issue signs with", ca.Fingerprint(), pki.Fingerprint(both[1]))
		allWork(t)
		w.verifies(t, name, w.ok(t, "evidence", "key"))

		m, err := w.cluster.AddMachine("host3")
		check(t, err)
		proxy, _, err := w.cluster.AddHost(m)
		check(t, errors.Join(err, w.cluster.Join(t.Context(), m, w.ok(t, "node", "token", "host3")), proxy.Start(t.Context())))
	})
}

func TestABackupRestoresIntoAnEmptyClusterAndItsEvidenceVerifies(t *testing.T) {
	old, fresh := twoHosts(t), private(t)
	check(t, fresh.startCluster(1, 1, nil))
	// Each world has a lab of its own, and the engagement is to be used in the second.
	app, tenant := fresh.site(t, nil), old.ok(t, "tenant", "create", uniqueName("restored"))
	admin := old.token(t, tenant, "admin")
	customer := old.as(t, admin, "")
	secret := customer.newSecret(t, "")
	name := customer.engagementFrom(t, withCredential, app.name, secret)
	g := customer.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name})
	g.sh("echo before the backup")
	snapshot := old.ok(t, "--tenant", tenant, "sandbox", "snapshot", g.GetId())

	file, passphrase, key := filepath.Join(t.TempDir(), "backup"), writeFile(t, "passphrase", rand.Text()+"\n"), old.ok(t, "evidence", "key")
	contains(t, old.cli(t, "cluster", "backup", "-o", file).stderr, "--passphrase-file")
	id := old.ok(t, "cluster", "backup", "-o", file, "--passphrase-file", passphrase)
	contains(t, old.ok(t, "cluster", "restore", file, "--passphrase-file", passphrase, "--check"), id, "whole")
	text, err := os.ReadFile(file)
	if check(t, err); bytes.Contains(text, []byte(tenant)) {
		t.Error("the backup is not encrypted")
	}
	for want, r := range map[string]run{
		"is not empty":        old.cli(t, "cluster", "restore", file, "--passphrase-file", passphrase),
		"cut short":           fresh.cli(t, "cluster", "restore", writeFile(t, "short", string(text[:len(text)-1])), "--passphrase-file", passphrase),
		"passphrase is wrong": fresh.cli(t, "cluster", "restore", file, "--passphrase-file", writeFile(t, "wrong", rand.Text())),
	} {
		if r.exit != 1 || !strings.Contains(r.stderr, want) {
			t.Errorf("got %+v; want %q", r, want)
		}
	}
	equal(t, "tenants after those", len(fresh.stored(t, "tenants")), 1)

	for _, point := range testenv.Size(restorePoints[:1], restorePoints) {
		fresh.crashIn(t, fresh.servicesIn(pki.Scheduler)[0], point, "cluster", "restore", file, "--passphrase-file", passphrase)
	}
	report := fresh.ok(t, "cluster", "restore", file, "--passphrase-file", passphrase)
	contains(t, report, id, tenant+"/"+g.GetId(), tenant+"/"+snapshot, "host2")
	customer = fresh.as(t, admin, "")
	contains(t, fresh.ok(t, "--tenant", tenant, "events", "-e", name), "echo before the backup", "halt.pause", "sandbox.lost")
	bundle := filepath.Join(t.TempDir(), "bundle")
	fresh.ok(t, "--tenant", tenant, "evidence", "export", "-e", name, "-o", bundle)
	contains(t, fresh.ok(t, "evidence", "verify", bundle, "--key", writeFile(t, "key", key)), "verified")

	_, err = customer.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: name})
	wantCode(t, err, codes.FailedPrecondition, "is paused")
	customer.unpause(t, g.engagementTarget())
	customer.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name}).sh("curl -fsS %s", app.url("/"))
	equal(t, "the header", lastRequest(t, app.secure).Header.Get("Authorization"), "Bearer "+secret.value)
}
