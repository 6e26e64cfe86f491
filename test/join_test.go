package test

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func TestAHostJoinsOnceAndCanBeRemoved(t *testing.T) {
	w := private(t)
	const lifetime = 20 * time.Second
	check(t, w.startCluster(1, 0, func(s *lab.Service) { s.Config.Scheduler.CertificateLifetime = lifetime }))
	m, err := w.cluster.AddMachine("host1")
	check(t, err)
	proxy, nodeagent, err := w.cluster.AddHost(m)
	check(t, errors.Join(err, os.Mkdir(nodeagent.Config.Dir, 0o700)))
	contains(t, fmt.Sprint(nodeagent.Start(t.Context())), "firebreak node join")
	refused := func(secret, why string) {
		t.Helper()
		contains(t, fmt.Sprint(w.cluster.Join(t.Context(), m, secret)), why)
	}

	brief := w.ok(t, "node", "token", "host1", "--ttl", "1s")
	var made struct{ ID, Token string }
	check(t, json.Unmarshal([]byte(w.ok(t, "node", "token", "host1", "--json")), &made))
	bearer, fingerprint, _ := strings.Cut(made.Token, ".")
	refused("nonsense", "not a join token")
	refused(bearer+"."+strings.Repeat("0", 64), "not of the cluster that the token is for")
	refused(w.token(t, "default", "admin")+"."+fingerprint, "may not call JoinNode")
	refused(w.token(t, "default", "platform")+"."+fingerprint, "needs a join token")
	time.Sleep(time.Second)
	if err := w.cluster.Join(t.Context(), m, brief); err == nil {
		t.Error("an expired token joined a host")
	}
	// It is good for nothing else, and an admin can neither see nor make one.
	for _, method := range methods(t, w.Conn()) {
		if err := invoke(t.Context(), w.as(t, bearer, "").Conn(), method, &emptypb.Empty{}); method.Name() != "JoinNode" && status.Code(err) != codes.PermissionDenied && status.Code(err) != codes.Unauthenticated {
			t.Errorf("a join token calling %s: %v", method.Name(), err)
		}
	}
	for token, err := range w.as(t, w.token(t, "default", "admin"), "").ListTokens(t.Context()) {
		if check(t, err); token.GetId() == made.ID {
			t.Error("an admin sees the join token")
		}
	}

	cmd := w.access.Command(t.Context(), "node", "join", "--json", "--nodeagent", nodeagent.ConfigFile(), "--proxy", proxy.ConfigFile())
	cmd.Stdin = strings.NewReader(made.Token + "\n")
	equal(t, "the join", w.finish(t, cmd), run{stdout: `{"id":"host1","state":"joined"}` + "\n"})
	refused(made.Token, "not valid")
	first := credentialsOf(t, nodeagent)
	w.revive(t, proxy, nodeagent)
	refused(w.ok(t, "node", "token", "host1"), `a host named "host1" is up`)

	// Once the first certificates have expired, new connections still work, in both directions.
	g := w.guest(t)
	time.Sleep(time.Until(first.Expiry().Add(time.Second)))
	scheduler := w.servicesIn(pki.Scheduler)[0]
	for _, s := range []*lab.Service{scheduler, proxy, w.servicesIn(pki.Monitor)[0]} {
		s.Stop()
		w.revive(t, s)
	}
	eventually(t, func() error { return countIs(len(g.events("sandbox.create")), 1) })
	equal(t, "a command", g.sh("echo renewed"), "renewed")
	contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "echo renewed")

	renew := func(as *pki.Credentials) (*x509.Certificate, error) {
		_, request, err := pki.NewRequest()
		check(t, err)
		reply, err := meshv1.NewCertificateServiceClient(w.dialService(t, scheduler, as.Client(pki.Scheduler))).RenewCertificate(t.Context(), &meshv1.RenewCertificateRequest{Request: request})
		if err != nil {
			return nil, err
		}
		return x509.ParseCertificate(reply.GetCertificate())
	}
	_, err = renew(first)
	wantCode(t, err, codes.Unavailable, "")
	for _, s := range w.cluster.Services {
		cert, err := renew(credentialsOf(t, s))
		check(t, err)
		equal(t, "who it is for", cert.URIs[0].Path, "/"+string(s.Role)+"/"+s.Machine.Name)
		if s.Role == pki.Scheduler || s.Role == pki.Etcd {
			check(t, cert.VerifyHostname(s.Machine.Addr))
		}
	}

	contains(t, w.cli(t, "node", "remove", "host1").stderr, "is up")
	nodeagent.Stop()
	refused(w.ok(t, "node", "token", "host1"), "has sandboxes")
	contains(t, w.ok(t, "node", "remove", "host1", "--json"), `{"id":"host1"`)
	equal(t, "its sandbox", g.now().GetState(), firebreakv1.SandboxState_SANDBOX_STATE_LOST)
	equal(t, "hosts", w.ok(t, "node", "list", "--json"), "")
	_, err = renew(credentialsOf(t, proxy))
	wantCode(t, err, codes.FailedPrecondition, "must join again")
	contains(t, fmt.Sprint(nodeagent.Start(t.Context())), "must join again")
	check(t, w.DeleteSandbox(t.Context(), g.GetId()))

	proxy.Stop()
	check(t, w.cluster.Join(t.Context(), m, w.ok(t, "node", "token", "host1")))
	w.revive(t, proxy, nodeagent)
	eventually(t, func() error { return countIs(len(w.vmms()), 0) })
}

func TestMistakesInSettingUpAClusterFail(t *testing.T) {
	w := twoHosts(t)
	nodeagent, etcd := w.cluster.Service(pki.NodeAgent, "host1"), w.servicesIn(pki.Etcd)[0]
	issued := filepath.Join(t.TempDir(), "etcd")
	w.ok(t, "cluster", "issue", "etcd", "stranger", "--from", w.access.DataDir, "--dir", issued, "--host", "127.0.0.1")
	for want, args := range map[string][]string{
		"holds a cluster's CA already": {"cluster", "init", w.access.DataDir},
		"firebreak node join":          {"cluster", "issue", "nodeagent", "a", "--from", w.access.DataDir, "--dir", t.TempDir()},
		"needs --host":                 {"cluster", "issue", "scheduler", "a", "--from", w.access.DataDir, "--dir", t.TempDir()},
		"loading the CA":               {"cluster", "issue", "monitor", "a", "--from", t.TempDir(), "--dir", t.TempDir()},
		"another process is using it":  {"serve", "nodeagent", "--config", nodeagent.ConfigFile()},
		"line 3: field lables":         {"serve", "etcd", "--config", writeFile(t, "c.yaml", "dir: /none\nlisten: 127.0.0.1:0\nlables: {}\n")},
		`does not list "stranger"`:     {"serve", "etcd", "--config", writeFile(t, "c.yaml", "dir: "+issued+"\nlisten: 127.0.0.1:0\netcd_member: {peers: {a: '127.0.0.1:1'}}\n")},
	} {
		if r := w.cli(t, args...); r.exit != 1 || !strings.Contains(r.stderr, want) {
			t.Errorf("%q: %+v; want %q", args, r, want)
		}
	}

	// Only a member of etcd may speak to its peer port.
	for s, admitted := range map[*lab.Service]bool{etcd: true, nodeagent: false} {
		client := &http.Client{Transport: &http.Transport{
			TLSClientConfig: credentialsOf(t, s).Client(pki.Etcd), DisableKeepAlives: true,
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return etcd.Machine.Dial(ctx, address) },
		}}
		response, err := client.Get("https://" + etcd.Config.EtcdMember.Peers[etcd.Machine.Name] + "/version")
		if equal(t, fmt.Sprint("whether the ", s, " is admitted"), err == nil, admitted); err == nil {
			response.Body.Close()
		}
	}
}
