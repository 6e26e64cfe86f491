package test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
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

const everyone, drivers, answerers = "admin operator auditor agent", "admin agent", "admin operator"

// publicRoles is stated apart from the protos, so that widening a rule takes two changes. A method that is not listed fails.
var publicRoles = map[protoreflect.Name]string{
	"CreateTenant": "", "ListTenants": "", "CreateToken": "admin", "ListTokens": "admin", "RevokeToken": "admin",
	"CreateEngagement": "admin", "UpdateEngagement": "admin", "GetEngagement": everyone, "GetAuthority": everyone, "ListEngagements": everyone,
	"CreateTemplate": "admin", "DeleteTemplate": "admin", "ListTemplates": everyone, "BuildTemplate": "admin", "GetTemplate": everyone,
	"CreateSandbox": drivers, "DeleteSandbox": drivers, "GetSandbox": everyone, "ListSandboxes": everyone,
	"ForkSandbox": drivers, "RollBackSandbox": drivers, "HibernateSandbox": drivers, "WakeSandbox": drivers, "CloseEngagement": "admin",
	"PostMessage": "admin operator agent", "ReadMessages": everyone, "ListTopics": everyone, "ReadAttachment": everyone,
	"CreateSnapshot": drivers, "DeleteSnapshot": drivers, "GetSnapshot": everyone, "ListSnapshots": everyone,
	"ListNodes": "", "CordonNode": "", "DrainNode": "", "RemoveNode": "", "CreateJoinToken": "", "JoinNode": "join",
	"Exec": drivers, "StartCommand": drivers, "WriteStdin": drivers, "CancelCommand": drivers, "GetCommand": everyone, "StreamCommand": everyone,
	"ListCommands": everyone, "SignalCommand": drivers, "ResizeTerminal": drivers, "ExtendSandbox": drivers, "ConnectPort": drivers,
	"ListFiles": drivers, "StatFile": drivers, "MoveFile": drivers, "RemoveFile": drivers,
	"RecordTrajectory": drivers, "WriteFile": drivers, "ReadFile": drivers, "StreamEvents": "admin operator auditor", "GetCheckpoint": "admin operator auditor",
	"ListHolds": everyone, "GetHold": everyone, "WatchHolds": everyone, "ListGrants": everyone, "ApproveHold": answerers, "DenyHold": answerers, "RevokeGrant": answerers,
	"ListReplicas": everyone, "StreamReplicaLog": "admin operator auditor", "SnapshotReplicas": drivers, "ListReplicaSnapshots": everyone,
	"DeleteReplicaSnapshot": drivers, "ResetReplicas": drivers, "ListBranches": everyone, "DeleteBranch": drivers,
	"CreateCallbackName": drivers, "SetCallbackResponse": drivers, "DeleteCallbackName": drivers, "ListCallbackNames": everyone, "ReadCallbacks": everyone, "StreamCallbacks": everyone,
	"Pause": answerers, "Resume": answerers, "Kill": answerers, "ExportSnapshot": answerers, "ListHalts": "admin operator auditor",
	"QueryEvents": "admin operator auditor", "ListDestinations": "admin operator auditor",
	"ExportEvidence": "admin operator auditor", "GetEvidenceKey": "admin operator auditor", "RedactEvidence": "admin",
	"SetSecret": "admin", "DeleteSecret": "admin", "ListSecrets": "admin operator auditor",
	"CreateConsoleLink": "admin operator auditor", "GetConsoleUser": "admin operator auditor",
	"GetTenant": "admin operator auditor", "UpdateTenant": "", "PurgeTenant": "", "GetUsage": "admin auditor", "SignIn": "oidc",
	"StreamAudit": "admin auditor", "ExportAudit": "admin auditor", "MakeSnapshotDurable": drivers,
	"CreateNetwork": "", "UpdateNetwork": "", "DeleteNetwork": "", "GetNetwork": "admin operator auditor", "ListNetworks": "admin operator auditor",
	"ReadDecoys": "", "GetPlatformRules": "", "UpdatePlatformRules": "",
	"ListProposals": "admin operator auditor", "GetProposal": "admin operator auditor", "ApproveProposal": "", "RejectProposal": "",
	"BackUp": "", "RestoreBackup": "", "GetKeyStatus": "", "BeginCARotation": "", "AdvanceCARotation": "", "RotateSealingKey": "", "RotateEvidenceKey": "",
}

func TestEachPublicMethodAdmitsOnlyItsRoles(t *testing.T) {
	w := shared(t)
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
	equal(t, "methods", len(all), len(publicRoles))
	for role, token := range tokens {
		conn := w.as(t, token, "").Conn()
		for _, method := range all {
			err := invoke(t.Context(), conn, method, &emptypb.Empty{})
			roles, listed := publicRoles[method.Name()]
			allowed := (role == "platform" && roles != "oidc") || slices.Contains(strings.Fields(roles), role)
			if code := status.Code(err); !listed || (code == codes.PermissionDenied) == allowed || code == codes.Unauthenticated || code == codes.Internal {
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

func TestAStreamEndsWithItsToken(t *testing.T) {
	w := shared(t)
	name := w.engagement(t)
	for why, ttl := range map[string]string{"revoked": "1h", "expired": "4s"} {
		secret := w.token(t, "default", "auditor", "--ttl", ttl, "--description", "for a stream")
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		var ended error
		for e, err := range w.as(t, secret, "").Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: name, Follow: true}) {
			if ended = err; e.GetId() == 1 && why == "revoked" {
				contains(t, w.ok(t, "token", "list"), "for a stream")
				w.ok(t, "token", "revoke", strings.Split(secret, "_")[2])
			}
		}
		cancel()
		wantCode(t, ended, codes.Unauthenticated, why)
	}
}
