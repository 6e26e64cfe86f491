package test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestTheGoSDKsExamplesRun(t *testing.T) {
	t.Parallel()
	u := shared(t).goUser(t)
	u.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if item := r.PostFormValue("q"); item != "" {
			fmt.Fprint(w, "Found a ", item)
		} else {
			fmt.Fprint(w, "Welcome to the shop")
		}
	}), "app.shop.test")
	_, err := u.CreateEngagement(t.Context(), "shop.yaml", engagementFile("shop-q1", "2h", "app.shop.test"))
	check(t, err)
	r := u.succeeds(u.program("tests/go.test", "-examples", "-test.v", "-test.run", "^Example", "-test.timeout", "15m"))
	// One with no "Output:" would only be compiled.
	for path, text := range sources(t, "_test.go") {
		for _, match := range regexp.MustCompile(`(?m)^func (Example\w*)\(`).FindAllStringSubmatch(text, -1) {
			if strings.HasPrefix(path, "sdk/go/") {
				contains(t, r.stdout, "--- PASS: "+match[1]+" (")
			}
		}
	}
	contains(t, r.stdout, "--- PASS: Example (")
	equal(t, "sandboxes left", len(drained(t, u.ListSandboxes(t.Context(), nil))), 0)
}

func TestTheGoPageShowsOnlyCodeThatRuns(t *testing.T) {
	flat := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	examples := flat(read(t, "sdk/go/example_test.go"))
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, "docs/go.md"), -1)
	if len(blocks) == 0 {
		t.Fatal("the page has no code")
	}
	for _, block := range blocks {
		if !strings.Contains(examples, flat(block[1])) {
			t.Errorf("no example has:\n%s", block[1])
		}
	}
}

// errorOf drops a call's result.
func errorOf[T any](_ T, err error) error { return err }

// failureOf returns the error that an iterator ends with.
func failureOf[T any](items iter.Seq2[T, error]) (err error) {
	for _, err = range items {
	}
	return err
}

// The CLI makes most of these calls through the generated clients, so no other test has the SDK's methods for them.
func TestTheGoSDKAdministersATenant(t *testing.T) {
	t.Parallel()
	u, ctx := shared(t).goUser(t), t.Context()
	name := u.engagement(t)

	e, err := u.GetEngagement(ctx, name)
	check(t, err)
	equal(t, "the engagement", e.GetTenant()+"/"+e.GetName(), u.tenant+"/"+name)
	authority, err := u.GetAuthority(ctx, name)
	check(t, err)
	contains(t, authority, "BEGIN CERTIFICATE")
	head, err := u.GetCheckpoint(ctx, &firebreakv1.GetCheckpointRequest{Engagement: name})
	check(t, err)
	contains(t, head.GetCheckpoint(), name)
	link, err := u.CreateConsoleLink(ctx, name)
	check(t, err)
	contains(t, link.GetUrl(), "://")
	me, err := u.GetConsoleUser(ctx)
	check(t, err)
	equal(t, "its role", me.GetRole(), firebreakv1.Role_ROLE_ADMIN)

	template, err := u.CreateTemplate(ctx, &firebreakv1.CreateTemplateRequest{Name: "copy"})
	check(t, err)
	check(t, u.DeleteTemplate(ctx, template.GetName()))
	wantCode(t, errorOf(u.GetTemplate(ctx, "copy")), codes.NotFound, "copy")

	network := &firebreakv1.Network{Name: "office", Ranges: []string{"10.77.0.0/24"}}
	check(t, errorOf(u.platform.CreateNetwork(ctx, network)))
	network.Domains = []string{"office.test"}
	check(t, errorOf(u.platform.UpdateNetwork(ctx, network)))
	network, err = u.GetNetwork(ctx, "office")
	check(t, err)
	equal(t, "the network", fmt.Sprint(network.GetRanges(), network.GetDomains()), "[10.77.0.0/24] [office.test]")
	check(t, errorOf(u.platform.DeleteNetwork(ctx, "office")))
	wantCode(t, errorOf(u.GetNetwork(ctx, "office")), codes.NotFound, "office")

	check(t, errorOf(u.platform.UpdateTenant(ctx, &firebreakv1.Tenant{Name: u.tenant, ScopeApproval: true}, "scope_approval")))
	propose := func(rule string) string {
		e, err := u.UpdateEngagement(ctx, "test.yaml", engagementFile(name, "1h", rule))
		check(t, err)
		proposal, err := u.GetProposal(ctx, e.GetApproval().GetProposal())
		check(t, err)
		contains(t, fmt.Sprint(proposal.GetWidenings()), rule)
		return proposal.GetId()
	}
	e, err = u.platform.RejectProposal(ctx, propose("theirs.test"), "not yours")
	check(t, err)
	equal(t, "why it was rejected", e.GetApproval().GetReason(), "not yours")
	e, err = u.platform.ApproveProposal(ctx, propose("ours.test"), "yours")
	check(t, err)
	equal(t, "its scope", fmt.Sprint(e.GetScope().GetInclude()), "[ours.test]")

	// These would disturb the other tests, so here they are only refused.
	wantCode(t, errorOf(u.platform.CordonNode(ctx, "absent", true)), codes.NotFound, "absent")
	wantCode(t, failureOf(u.platform.DrainNode(ctx, &firebreakv1.DrainNodeRequest{Name: "absent"})), codes.NotFound, "absent")
	wantCode(t, u.platform.RemoveNode(ctx, "absent"), codes.NotFound, "absent")
	wantCode(t, errorOf(u.platform.ReadDecoys(ctx, &firebreakv1.ReadDecoysRequest{Engagement: name})), codes.FailedPrecondition, "not sealed")
	if testenv.Long() {
		t.Run("AndThePlatform", goSDKAdministersThePlatform)
	}
}

func goSDKAdministersThePlatform(t *testing.T) {
	w, ctx := private(t), t.Context()
	check(t, w.start())
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Persistent: true})
	moves := drained(t, w.DrainNode(ctx, &firebreakv1.DrainNodeRequest{Name: g.GetNode()}))
	if len(moves) != 1 || moves[0].GetId() != g.GetId() || moves[0].GetFailure() == nil {
		t.Errorf("draining the only host gave %v", moves)
	}
	for _, cordoned := range []bool{true, false} {
		node, err := w.CordonNode(ctx, g.GetNode(), cordoned)
		check(t, err)
		equal(t, "the cordon", node.GetCordoned(), cordoned)
	}

	check(t, errorOf(w.UpdatePlatformRules(ctx, &firebreakv1.UpdatePlatformRulesRequest{Forbid: []string{"corp.test"}})))
	rules, err := w.GetPlatformRules(ctx)
	check(t, err)
	contains(t, fmt.Sprint(rules.GetForbidden()), "corp.test")

	before, err := w.GetKeyStatus(ctx)
	check(t, err)
	signing, err := w.RotateEvidenceKey(ctx)
	check(t, err)
	sealing, err := w.RotateSealingKey(ctx, &firebreakv1.RotateSealingKeyRequest{})
	check(t, err)
	after, err := w.GetKeyStatus(ctx)
	check(t, err)
	equal(t, "the keys", after.GetEvidenceKey()+after.GetSealing().GetKeyId(), signing+sealing.GetKeyId())
	if signing == before.GetEvidenceKey() || sealing.GetKeyId() == before.GetSealing().GetKeyId() {
		t.Errorf("the keys went from %v to %v", before, after)
	}
}

// A brokenWriter takes nothing.
type brokenWriter struct{ error }

func (w brokenWriter) Write([]byte) (int, error) { return 0, w.error }

func TestTheGoSDKsStreamsEndWithTheirReadersAndWriters(t *testing.T) {
	t.Parallel()
	u, ctx := shared(t).goUser(t), t.Context()
	set := u.replicasFrom(t, "replicas: [{name: web.replica.test, template: base, ports: [8080], command: %s}]", rowServer)
	web, broken := set.replica("web.replica.test"), errors.New("broken on purpose")

	data := bytes.Repeat([]byte(rand.Text()), 40_000) // Several messages.
	check(t, errorOf(u.WriteFile(ctx, web.path("/data"), bytes.NewReader(data))))
	file, err := u.OpenFile(ctx, web.path("/data"))
	check(t, err)
	check(t, errors.Join(iotest.TestReader(file, data), file.Close()))
	wantCode(t, errorOf(u.OpenFile(ctx, web.path("/absent"))), codes.NotFound, "/absent")
	web.sh("truncate -s 1G /large") // More than any buffer on the way.
	for _, how := range []string{"close", "cancel"} {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		file, err := u.OpenFile(ctx, web.path("/large"))
		check(t, err)
		if how == "close" {
			check(t, file.Close())
		} else {
			cancel()
		}
		wantCode(t, errorOf(io.Copy(io.Discard, file)), codes.Canceled, "")
	}
	equal(t, "a log's failure", u.ReplicaLog(ctx, &firebreakv1.StreamReplicaLogRequest{Engagement: set.engagement, Replica: web.GetReplica(), Follow: true}, brokenWriter{broken}), broken)

	name, err := u.MintCallbackName(ctx, &firebreakv1.CreateCallbackNameRequest{Engagement: set.engagement})
	check(t, err)
	web.sh("curl -fsS http://%s/{1,2,3}", name.GetHost())
	eventually(t, func() error {
		var requests []string
		for _, callback := range drained(t, u.Callbacks(ctx, &firebreakv1.ReadCallbacksRequest{Engagement: set.engagement, PageSize: 1})) {
			if callback.GetProtocol() == "http" {
				requests = append(requests, callback.GetSummary())
			}
		}
		if got := strings.Join(requests, " "); got != "GET /1 GET /2 GET /3" {
			return fmt.Errorf("the callbacks are %q", got)
		}
		return nil
	})

	web.sh("rm /large")
	check(t, errorOf(u.SnapshotReplicas(ctx, set.engagement, "", "saved")))
	check(t, u.DeleteReplicaSnapshot(ctx, set.engagement, "saved"))
	wantCode(t, errorOf(u.ResetReplicas(ctx, set.engagement, "", "saved")), codes.NotFound, "saved")
	saved, err := u.Snapshot(ctx, set.sandbox().GetId(), "saved")
	check(t, err)
	found, err := u.GetSnapshot(ctx, set.engagement, "saved")
	check(t, err)
	equal(t, "the snapshot", found.GetId(), saved.GetId())

	header := &firebreakv1.BuildTemplateHeader{Name: "layered", From: "base", Setup: []*firebreakv1.Argv{{Words: []string{"cat", "/motto"}}}}
	if _, err := u.BuildTemplateFrom(ctx, header, iotest.ErrReader(broken), nil); !errors.Is(err, broken) {
		t.Errorf("a build from a broken reader gave %v", err)
	}
	header.Name = "unlogged"
	if _, err := u.BuildTemplateFrom(ctx, header, nil, brokenWriter{broken}); !errors.Is(err, broken) {
		t.Errorf("a build with a broken log gave %v", err)
	}
	if testenv.Long() { // It boots two VMs.
		var layer, log bytes.Buffer
		archive := tar.NewWriter(&layer)
		check(t, errors.Join(archive.WriteHeader(&tar.Header{Name: "motto", Mode: 0o644, Size: 5}), errorOf(io.WriteString(archive, "tidy\n")), archive.Close()))
		header.Name = "whole"
		template, err := u.BuildTemplateFrom(ctx, header, &layer, &log)
		check(t, err)
		equal(t, "the template", template.GetName(), "whole")
		contains(t, log.String(), "\ntidy\n")
	}
}
