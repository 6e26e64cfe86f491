package test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/emptypb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// as returns the same world, seen with another token.
func (w *world) as(t *testing.T, token, tenant string) *world {
	t.Helper()
	config, err := w.access.Config()
	check(t, err)
	config.Token, config.Tenant = token, tenant
	other := *w
	other.Client, err = firebreak.Connect(config)
	check(t, err)
	t.Cleanup(func() { other.Client.Close() })
	return &other
}

func (w *world) token(t *testing.T, tenant, role string, more ...string) string {
	t.Helper()
	return w.ok(t, append([]string{"token", "create", "--tenant", tenant, "--role", role}, more...)...)
}

func TestEachPublicMethodAdmitsOnlyItsRoles(t *testing.T) {
	w := shared(t)
	// Stated here apart from the protos, so that widening a rule takes two changes. A new method
	// that is not listed fails.
	const read, drive, answer = "admin operator auditor agent", "admin agent", "admin operator"
	roles := map[protoreflect.Name]string{
		"CreateTenant": "", "ListTenants": "", "CreateToken": "admin", "ListTokens": "admin", "RevokeToken": "admin",
		"CreateEngagement": "admin", "UpdateEngagement": "admin", "GetEngagement": read, "GetAuthority": read, "ListEngagements": read,
		"CreateTemplate": "admin", "DeleteTemplate": "admin", "ListTemplates": read, "BuildTemplate": "admin", "GetTemplate": read,
		"CreateSandbox": drive, "DeleteSandbox": drive, "GetSandbox": read, "ListSandboxes": read,
		"ForkSandbox": drive, "RollBackSandbox": drive, "HibernateSandbox": drive, "WakeSandbox": drive, "CloseEngagement": "admin",
		"PostMessage": "admin operator agent", "ReadMessages": read, "ListTopics": read, "ReadAttachment": read,
		"CreateSnapshot": drive, "DeleteSnapshot": drive, "GetSnapshot": read, "ListSnapshots": read,
		"ListNodes": "", "CordonNode": "", "DrainNode": "", "RemoveNode": "", "CreateJoinToken": "", "JoinNode": "join",
		"Exec": drive, "StartCommand": drive, "WriteStdin": drive, "CancelCommand": drive, "GetCommand": read, "StreamCommand": read,
		"RecordTrajectory": drive, "WriteFile": drive, "ReadFile": drive, "StreamEvents": "admin operator auditor", "GetCheckpoint": "admin operator auditor",
		"ListHolds": read, "GetHold": read, "WatchHolds": read, "ListGrants": read, "ApproveHold": answer, "DenyHold": answer, "RevokeGrant": answer,
		"ListReplicas": read, "StreamReplicaLog": "admin operator auditor", "SnapshotReplicas": drive, "ListReplicaSnapshots": read,
		"DeleteReplicaSnapshot": drive, "ResetReplicas": drive, "ListBranches": read, "DeleteBranch": drive,
		"CreateCallbackName": drive, "SetCallbackResponse": drive, "DeleteCallbackName": drive, "ListCallbackNames": read, "ReadCallbacks": read, "StreamCallbacks": read,
		"Pause": answer, "Resume": answer, "Kill": answer, "ExportSnapshot": answer, "ListHalts": "admin operator auditor",
		"QueryEvents": "admin operator auditor", "ListDestinations": "admin operator auditor",
		"ExportEvidence": "admin operator auditor", "GetEvidenceKey": "admin operator auditor", "RedactEvidence": "admin",
		"SetSecret": "admin", "DeleteSecret": "admin", "ListSecrets": "admin operator auditor",
		"CreateConsoleLink": "admin operator auditor", "GetConsoleUser": "admin operator auditor",
	}
	tokens := map[string]string{"agent": w.token(t, "default", "agent", "-e", w.engagement(t))}
	for _, role := range []string{"platform", "admin", "operator", "auditor"} {
		tokens[role] = w.token(t, "default", role)
	}
	// These are at the public address, and are for certificates alone.
	all := methods(t, w.Conn())
	for _, name := range []protoreflect.Name{"RenewCertificate", "GetKeys", "GetOutbound"} {
		i := slices.IndexFunc(all, func(method protoreflect.MethodDescriptor) bool { return method.Name() == name })
		wantCode(t, invoke(t.Context(), w.Conn(), all[i], &emptypb.Empty{}), codes.Unauthenticated, "a mesh certificate is required")
		all = slices.Delete(all, i, i+1)
	}
	equal(t, "methods", len(all), len(roles))
	for role, token := range tokens {
		conn := w.as(t, token, "").Conn()
		for _, method := range all {
			err := invoke(t.Context(), conn, method, &emptypb.Empty{})
			allowed := role == "platform" || slices.Contains(strings.Fields(roles[method.Name()]), role)
			if code := status.Code(err); (code == codes.PermissionDenied) == allowed || code == codes.Unauthenticated || code == codes.Internal {
				t.Errorf("the %s role calling %s: %v", role, method.Name(), err)
			}
		}
	}

	// A mesh certificate is no token, and neither is one with the wrong secret or tenant.
	noToken := w.dial(t, "scheduler", credentials.NewTLS(w.credentials(t, "nodeagent").Client(pki.Scheduler)))
	admin := tokens["admin"]
	for _, method := range all {
		wantCode(t, invoke(t.Context(), noToken, method, &emptypb.Empty{}), codes.Unauthenticated, "a token is required")
	}
	for _, bad := range []string{"x", admin[:len(admin)-26] + strings.Repeat("A", 26), strings.Replace(admin, "default", "other", 1)} {
		wantCode(t, invoke(t.Context(), w.as(t, bad, "").Conn(), all[0], &emptypb.Empty{}), codes.Unauthenticated, "not valid")
	}
	_, err := grpc_health_v1.NewHealthClient(noToken).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	check(t, err)
}

func TestTokensCannotRiseAndCanBeRevoked(t *testing.T) {
	w := shared(t)
	secret := w.token(t, "default", "admin")
	admin := w.as(t, secret, "")
	_, err := admin.Tenants.CreateToken(t.Context(), &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_PLATFORM})
	wantCode(t, err, codes.PermissionDenied, "platform")
	for token, err := range w.ListTokens(t.Context()) {
		if check(t, err); token.GetRole() == firebreakv1.Role_ROLE_PLATFORM {
			_, err = admin.Tenants.RevokeToken(t.Context(), &firebreakv1.RevokeTokenRequest{Id: token.GetId()})
			wantCode(t, err, codes.NotFound, "no token")
		}
	}
	contains(t, w.cli(t, "token", "create", "--role", "join").stderr, "role")
	contains(t, w.cli(t, "token", "create", "--role", "agent").stderr, "an agent token needs an engagement")

	parts := strings.Split(secret, "_")
	etcd := etcdserverpb.NewKVClient(w.dial(t, "etcd", credentials.NewTLS(w.credentials(t, "scheduler").Client(pki.Etcd))))
	stored, err := etcd.Range(t.Context(), &etcdserverpb.RangeRequest{Key: []byte("/firebreak/tokens/default/" + parts[2])})
	check(t, err)
	if len(stored.Kvs) != 1 || strings.Contains(string(stored.Kvs[0].Value), parts[3]) {
		t.Errorf("the token as stored: %v", stored.Kvs)
	}

	w.ok(t, "token", "revoke", parts[2])
	_, err = admin.Tenants.ListTokens(t.Context(), &firebreakv1.ListTokensRequest{})
	wantCode(t, err, codes.Unauthenticated, "revoked")
}

func TestWhatIsNotYoursLooksMissing(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	_, command := g.try("echo private")
	tenant := w.ok(t, "tenant", "create", uniqueName("acme"))
	otherAdmin := w.as(t, w.token(t, tenant, "admin"), "")
	own := w.engagement(t)
	agent := w.as(t, w.token(t, "default", "agent", "-e", own), "")

	id, name, cmd, snapshot := g.GetId(), g.GetEngagement(), command.GetId(), g.snapshot("private").GetId()
	requests := map[protoreflect.Name]proto.Message{
		"ForkSandbox":      forkOf(id, 1),
		"RollBackSandbox":  &firebreakv1.RollBackSandboxRequest{Id: id, Snapshot: snapshot},
		"HibernateSandbox": &firebreakv1.HibernateSandboxRequest{Id: id},
		"WakeSandbox":      &firebreakv1.WakeSandboxRequest{Id: id},
		"CreateSnapshot":   &firebreakv1.CreateSnapshotRequest{Sandbox: id},
		"GetSnapshot":      &firebreakv1.GetSnapshotRequest{Id: snapshot},
		"DeleteSnapshot":   &firebreakv1.DeleteSnapshotRequest{Id: snapshot},
		"ListSnapshots":    &firebreakv1.ListSnapshotsRequest{Engagement: name},
		"PostMessage":      &firebreakv1.PostMessageRequest{Engagement: name, Topic: "notes", Text: "x"},
		"ReadMessages":     &firebreakv1.ReadMessagesRequest{Engagement: name},
		"ListTopics":       &firebreakv1.ListTopicsRequest{Engagement: name},
		"ReadAttachment":   &firebreakv1.ReadAttachmentRequest{Engagement: name, MessageId: 1, Name: "x"},
		"ListHolds":        &firebreakv1.ListHoldsRequest{Engagement: name},
		"WatchHolds":       &firebreakv1.WatchHoldsRequest{Engagement: name},
		"ListGrants":       &firebreakv1.ListGrantsRequest{Engagement: name},
		"GetEngagement":    &firebreakv1.GetEngagementRequest{Name: name},
		"CreateSandbox":    &firebreakv1.CreateSandboxRequest{Engagement: name},
		"ListSandboxes":    &firebreakv1.ListSandboxesRequest{Engagement: name},
		"GetSandbox":       &firebreakv1.GetSandboxRequest{Id: id},
		"DeleteSandbox":    &firebreakv1.DeleteSandboxRequest{Id: id},
		"Exec":             &firebreakv1.ExecRequest{Sandbox: id, Spec: shell("true")},
		"StartCommand":     &firebreakv1.StartCommandRequest{Sandbox: id, Spec: shell("true")},
		"GetCommand":       &firebreakv1.GetCommandRequest{Sandbox: id, Id: cmd},
		"StreamCommand":    &firebreakv1.StreamCommandRequest{Sandbox: id, Id: cmd},
		"WriteStdin":       &firebreakv1.WriteStdinRequest{Sandbox: id, Id: cmd},
		"CancelCommand":    &firebreakv1.CancelCommandRequest{Sandbox: id, Id: cmd},
		"ReadFile":         &firebreakv1.ReadFileRequest{Sandbox: id, Path: "/etc/passwd"},
		"WriteFile":        &firebreakv1.WriteFileRequest{Item: &firebreakv1.WriteFileRequest_Header{Header: &firebreakv1.WriteFileHeader{Sandbox: id, Path: "/x"}}},
	}
	adminRequests := map[protoreflect.Name]proto.Message{
		"CloseEngagement":  &firebreakv1.CloseEngagementRequest{Name: name},
		"RevokeGrant":      &firebreakv1.RevokeGrantRequest{Engagement: name, Id: "grant-1"},
		"StreamEvents":     &firebreakv1.StreamEventsRequest{Engagement: name},
		"GetCheckpoint":    &firebreakv1.GetCheckpointRequest{Engagement: name},
		"QueryEvents":      &firebreakv1.QueryEventsRequest{Engagement: name},
		"ListDestinations": &firebreakv1.ListDestinationsRequest{Engagement: name},
		"CreateToken":      &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_AGENT, Engagement: name},
		"UpdateEngagement": &firebreakv1.UpdateEngagementRequest{File: &firebreakv1.EngagementFile{Text: engagementFile(name, "1h")}},
	}
	maps.Copy(requests, map[protoreflect.Name]proto.Message{
		"ListReplicas":          &firebreakv1.ListReplicasRequest{Engagement: name},
		"SnapshotReplicas":      &firebreakv1.SnapshotReplicasRequest{Engagement: name},
		"ListReplicaSnapshots":  &firebreakv1.ListReplicaSnapshotsRequest{Engagement: name},
		"DeleteReplicaSnapshot": &firebreakv1.DeleteReplicaSnapshotRequest{Engagement: name, Id: "one"},
		"ResetReplicas":         &firebreakv1.ResetReplicasRequest{Engagement: name},
		"ListBranches":          &firebreakv1.ListBranchesRequest{Engagement: name},
		"DeleteBranch":          &firebreakv1.DeleteBranchRequest{Engagement: name, Name: "one"},
	})
	maps.Copy(requests, map[protoreflect.Name]proto.Message{
		"CreateCallbackName":  &firebreakv1.CreateCallbackNameRequest{Engagement: name},
		"ListCallbackNames":   &firebreakv1.ListCallbackNamesRequest{Engagement: name},
		"SetCallbackResponse": &firebreakv1.SetCallbackResponseRequest{Engagement: name},
		"DeleteCallbackName":  &firebreakv1.DeleteCallbackNameRequest{Engagement: name},
		"ReadCallbacks":       &firebreakv1.ReadCallbacksRequest{Engagement: name},
		"StreamCallbacks":     &firebreakv1.StreamCallbacksRequest{Engagement: name},
	})
	adminRequests["ExportEvidence"] = &firebreakv1.ExportEvidenceRequest{Engagement: name}
	adminRequests["RedactEvidence"] = &firebreakv1.RedactEvidenceRequest{Engagement: name, Containing: []byte("private"), Reason: "x"}
	adminRequests["StreamReplicaLog"] = &firebreakv1.StreamReplicaLogRequest{Engagement: name, Replica: "db"}
	for _, method := range methods(t, w.Conn()) {
		for _, try := range []struct {
			who     *world
			request proto.Message
		}{{otherAdmin, requests[method.Name()]}, {agent, requests[method.Name()]}, {otherAdmin, adminRequests[method.Name()]}} {
			if try.request == nil {
				continue
			}
			got := status.Convert(invoke(t.Context(), try.who.Conn(), method, try.request))
			if got.Code() != codes.NotFound || !slices.Contains([]string{fmt.Sprintf("no sandbox %q", id), fmt.Sprintf("no engagement %q", name), fmt.Sprintf("no snapshot %q", snapshot)}, got.Message()) {
				t.Errorf("%s: %v", method.Name(), got)
			}
		}
	}
	for _, who := range []*world{otherAdmin, agent} {
		for sandbox, err := range who.ListSandboxes(t.Context(), nil) {
			t.Errorf("listed %v, %v", sandbox, err)
		}
		for found, err := range who.ListSnapshots(t.Context(), nil) {
			t.Errorf("listed %v, %v", found, err)
		}
		for _, req := range []*firebreakv1.ForkSandboxRequest{forkOf(snapshot, 1), forkOf("private", 1)} {
			req.Engagement = name
			for _, err := range who.Fork(t.Context(), req) {
				wantCode(t, err, codes.NotFound, fmt.Sprintf("no snapshot %q", req.GetSnapshot()))
			}
		}
		for e, err := range who.ListEngagements(t.Context()) {
			if who != agent || e.GetName() != own {
				t.Errorf("listed %v, %v", e, err)
			}
		}
	}
	_, err := w.as(t, w.token(t, tenant, "admin"), "default").GetSandbox(t.Context(), id)
	wantCode(t, err, codes.NotFound, `no tenant "default"`)

	// Each can work in what is its own, even under a name that another tenant uses.
	equal(t, "the agent's command", agent.create(t, &firebreakv1.CreateSandboxRequest{Engagement: own}).sh("echo mine"), "mine")
	_, err = otherAdmin.CreateEngagement(t.Context(), "e.yaml", engagementFile(name, "1h"))
	check(t, err)
	equal(t, "events under the same name", len(guest{g.Sandbox, t, otherAdmin}.events()), 1)
	equal(t, "the platform's view of the tenant", strings.Count(w.ok(t, "--tenant", tenant, "engagement", "list", "--json"), "\n"), 0)
}
