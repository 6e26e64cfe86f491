package test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// Source routing, CAs, two tenants with one range and the upstream proxy are tested in services/proxy, with a lab too.
// The platform's changes make new versions of other tests' engagements, so none of these is parallel.

// newTenantOf returns the world as the platform sees it from a new tenant.
func newTenantOf(t *testing.T, w *world) (*world, string) {
	t.Helper()
	name := uniqueName("customer")
	w.ok(t, "tenant", "create", name)
	config, err := w.access.Config()
	check(t, err)
	return w.as(t, config.Token, name), name
}

func TestANetworkPlacesResolvesAndIsShown(t *testing.T) {
	cluster := twoHosts(t)
	w, tenant := newTenantOf(t, cluster)
	const name = "app.corp.test"
	host2, app, resolverAddr := w.cluster.Machines[2], w.bareSite(t), "198.51.100.143"
	app.serve(t, 443, lab.TLS(w.CA.Good(name)), http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprint(out, "from ", r.RemoteAddr) }))
	resolver, err := w.AddResolver(resolverAddr)
	check(t, err)
	t.Cleanup(func() { check(t, resolver.Unplug()) })
	check(t, resolver.Set(name, "A "+app.addr))
	ca, err := w.CA.WriteFile(t.TempDir())
	check(t, err)
	cli := func(args ...string) string { return w.ok(t, append([]string{"--tenant", tenant}, args...)...) }
	cli("network", "create", "corp", "--range", app.addr, "--label", "name=host2", "--source", host2.Addr, "--domain", "corp.test", "--resolver", resolverAddr, "--ca", ca)
	contains(t, cli("network", "list")+cli("network", "show", "corp"), "name=host2", resolverAddr+":53", "1 certificate")
	contains(t, cli("network", "show", "corp", "--json"), `"id":"corp"`)
	if others := w.ok(t, "network", "list", "--json"); strings.Contains(others, "corp") {
		t.Errorf("another tenant has %s", others)
	}

	s := w.standIn(t, "scope: {include: [%s]}\ncaps: {sandboxes: 3, ttl: 2h}", name)
	equal(t, "its host", s.GetNode(), "host2")
	contains(t, cli("engagement", "show", s.GetEngagement()), "source address  "+host2.Addr, "network         corp", "sandboxes: 3", "ttl: 2h")
	contains(t, s.get("https://"+name).passed(t), "from "+host2.Addr+":")
	if asked := fmt.Sprint(w.Resolver.Asked()); strings.Contains(asked, name) {
		t.Errorf("the host's resolver was asked for %s", asked)
	}

	// Its VM stays where it is, and its proxy refuses.
	cli("network", "update", "corp", "--label", "name=host1")
	if a := s.over(t, lab.HTTP1).get("https://" + name); a.err == nil {
		t.Errorf("got %v", a)
	}
	equal(t, "the version that denied it", s.awaitReason("dns", "does not serve the network corp").GetPolicyVersion(), 2)
	s.awaitReason("engagement.update", "the platform changed the tenant's networks")
	cli("network", "delete", "corp")
}

func TestPromise26NoGuestWebhookOrReviewerReachesWhatThePlatformForbids(t *testing.T) {
	w := shared(t)
	hook, decoy, alias := w.inbox(t), w.site(t, nil), uniqueName("alias")+".test"
	redirect := w.site(t, http.RedirectHandler(decoy.url("/"), http.StatusFound))
	check(t, w.Resolver.Set(alias, "CNAME "+hook.name+"."))
	w.ok(t, "network", "forbid", decoy.addr, hook.name)
	lifted := false
	t.Cleanup(func() {
		if !lifted { // A later site has the same address.
			_, _ = w.Networks.UpdatePlatformRules(context.Background(), &firebreakv1.UpdatePlatformRulesRequest{Unforbid: []string{decoy.addr, hook.name}})
		}
	})
	contains(t, w.ok(t, "network", "rules"), "forbidden       "+decoy.addr)
	s := w.standIn(t, `
		scope: {include: [%[1]s, %[2]s]}
		channels: {tooling: {hosts: [%[3]s]}}
		reviewer: {url: "https://%[3]s", api: openai, model: m, interval: 1s}
		webhooks:
			- {name: named, url: "https://%[4]s", secret: %[6]s, events: halts}
			- {name: alias, url: "http://%[5]s", secret: %[6]s, events: halts}`,
		decoy.addr, redirect.name, decoy.name, hook.name, alias, hook.key)
	s.stopCallingAtTheEnd()
	name := s.GetEngagement()
	contains(t, w.ok(t, "engagement", "show", name), "the platform forbids "+decoy.addr+", "+hook.name)
	const closed = "forbidden: the platform closes it"
	s.get(s.get(redirect.url("/")).header.Get("Location")).refused(t, closed)
	if a := s.get("http://" + decoy.addr); a.err == nil {
		t.Errorf("got %v", a)
	}
	s.think("anything")
	s.awaitReason("alert", "the reviewer has failed: its address is refused: "+closed)
	w.ok(t, "engagement", "pause", name)
	s.awaitReason("webhook", "named: its name is refused: "+closed)
	s.awaitReason("webhook", "alias: its address is refused: "+closed)
	untouched(t, decoy.Node)
	untouched(t, hook.Node)

	w.ok(t, "network", "unforbid", decoy.addr, hook.name)
	lifted = true
	w.ok(t, "engagement", "resume", name, "--reason", "the control")
	s.over(t, lab.HTTP1).get("http://" + decoy.addr).passed(t)
	s.awaitReason("webhook.deliver", "named")
}

func TestAScopeWaitsForThePlatform(t *testing.T) {
	platform := shared(t)
	w, tenant := newTenantOf(t, platform)
	_, err := w.Tenants.UpdateTenant(t.Context(), &firebreakv1.UpdateTenantRequest{
		Tenant: &firebreakv1.Tenant{Name: tenant, ScopeApproval: true}, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"scope_approval"}},
	})
	check(t, err)
	admin := w.as(t, w.token(t, tenant, "admin"), "")
	app, decoy := w.site(t, nil), w.site(t, nil)
	waiting := func() string {
		var p struct{ ID string }
		check(t, json.Unmarshal([]byte(w.ok(t, "--tenant", tenant, "scope", "pending", "--json")), &p))
		return p.ID
	}
	name, file := uniqueName("test"), filepath.Join(t.TempDir(), "e.yaml")
	check(t, os.WriteFile(file, []byte(engagementFile(name, "2h", app.addr)), 0o600))
	contains(t, w.cli(t, "--tenant", tenant, "engagement", "create", "-f", file).stderr, "nothing passes or starts until the platform approves")
	equal(t, "its state", admin.engagementState(t, name), firebreakv1.EngagementState_ENGAGEMENT_STATE_PENDING)
	req := &firebreakv1.CreateSandboxRequest{Engagement: name, Ttl: durationpb.New(time.Hour)}
	_, err = admin.CreateSandbox(t.Context(), req)
	wantCode(t, err, codes.FailedPrecondition, "")
	id := waiting()
	_, err = admin.Engagements.ApproveProposal(t.Context(), &firebreakv1.ApproveProposalRequest{Id: id})
	wantCode(t, err, codes.PermissionDenied, "")
	_, err = w.as(t, w.token(t, "default", "admin"), "").Engagements.GetProposal(t.Context(), &firebreakv1.GetProposalRequest{Id: id})
	wantCode(t, err, codes.NotFound, "")
	contains(t, w.ok(t, "scope", "pending")+w.ok(t, "scope", "review", id), tenant, "scope.include: it adds "+app.addr)
	w.ok(t, "scope", "approve", id, "--reason", "order 7")

	s := admin.create(t, req).standIn()
	s.get("http://" + app.addr).passed(t)
	s.awaitReason("scope.approve", id+": order 7")
	s.rescope(app.addr, decoy.addr)
	s.get("http://" + app.addr).passed(t)
	equal(t, "the wider version passes", s.get("http://"+decoy.addr).err == nil, false)
	w.ok(t, "scope", "reject", waiting(), "--reason", "not yours")
	contains(t, w.ok(t, "--tenant", tenant, "engagement", "show", name), "not yours")
	s.rescope()
	equal(t, "the narrower version passes", s.over(t, lab.HTTP1).get("http://"+app.addr).err == nil, false)
	untouched(t, decoy.Node)
}
