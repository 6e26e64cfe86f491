package test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// namingRequests has, for each method that a tenant may call, requests that name something: $E is an engagement, $SB a
// sandbox, and so on. A method that can name nothing has "{}", and must then show nothing of another's.
var namingRequests = func() map[string][]string {
	requests := map[string][]string{}
	for _, row := range [][2]string{
		{"ListTokens ListEngagements ListTemplates ListSandboxes ListSnapshots ListSecrets ListHalts GetEvidenceKey GetConsoleUser", `{}`},
		{"GetTenant GetUsage StreamAudit ExportAudit ListNetworks CreateEngagement SetSecret", `{}`},
		{"GetEngagement GetAuthority CloseEngagement", `{"name": "$E"}`},
		{"UpdateEngagement", `{"file": {"text": "name: $E\nexpires: 1h"}}`},
		{"CreateSandbox ListSandboxes ListSnapshots ReadMessages ListTopics ListHolds WatchHolds ListGrants CreateConsoleLink", `{"engagement": "$E"}`},
		{"StreamEvents GetCheckpoint QueryEvents ListDestinations ExportEvidence", `{"engagement": "$E"}`},
		{"ListReplicas SnapshotReplicas ListReplicaSnapshots ResetReplicas ListBranches", `{"engagement": "$E"}`},
		{"CreateCallbackName ListCallbackNames SetCallbackResponse DeleteCallbackName ReadCallbacks StreamCallbacks", `{"engagement": "$E"}`},
		{"DeleteReplicaSnapshot RevokeGrant", `{"engagement": "$E", "id": "one"}`},
		{"DeleteBranch", `{"engagement": "$E", "name": "one"}`},
		{"StreamReplicaLog", `{"engagement": "$E", "replica": "db"}`},
		{"RedactEvidence", `{"engagement": "$E", "containing": "eA==", "reason": "x"}`},
		{"PostMessage", `{"engagement": "$E", "topic": "notes", "text": "x"}`},
		{"ReadAttachment", `{"engagement": "$E", "message_id": 1, "name": "x"}`},
		{"RecordTrajectory", `{"engagement": "$E", "steps": [{"kind": "text"}]}`},
		{"RecordTrajectory", `{"engagement": "$OWN", "sandbox": "$SB", "steps": [{"kind": "text"}]}`},
		{"CreateToken", `{"role": "ROLE_AGENT", "engagement": "$E"}`},
		{"Pause Resume Kill", `{"target": {"engagement": "$E"}, "reason": "x"}`},
		{"Pause Resume Kill", `{"target": {"sandbox": "$SB"}, "reason": "x"}`},
		{"GetSandbox DeleteSandbox HibernateSandbox WakeSandbox", `{"id": "$SB"}`},
		{"RollBackSandbox", `{"id": "$SB", "snapshot": "$SNAP"}`},
		{"ForkSandbox", `{"sandbox": "$SB", "count": 1}`},
		{"ForkSandbox", `{"snapshot": "$SNAP", "count": 1}`},
		{"ForkSandbox", `{"snapshot": "private", "engagement": "$E", "count": 1}`},
		{"CreateSandbox", `{"engagement": "$OWN", "snapshot": "$SNAP"}`},
		{"CreateSnapshot", `{"sandbox": "$SB"}`},
		{"GetSnapshot DeleteSnapshot ExportSnapshot MakeSnapshotDurable", `{"id": "$SNAP"}`},
		{"Exec StartCommand", `{"sandbox": "$SB", "spec": {"argv": ["true"]}}`},
		{"GetCommand StreamCommand WriteStdin CancelCommand", `{"sandbox": "$SB", "id": "$CMD"}`},
		{"ListCommands", `{"sandbox": "$SB"}`},
		{"SignalCommand", `{"sandbox": "$SB", "id": "$CMD", "signal": 15}`},
		{"ResizeTerminal", `{"sandbox": "$SB", "id": "$CMD", "size": {"columns": 80, "rows": 24}}`},
		{"ExtendSandbox", `{"id": "$SB", "ttl": "60s"}`},
		{"ConnectPort", `{"header": {"sandbox": "$SB", "port": 80}}`},
		{"ReadFile ListFiles StatFile RemoveFile", `{"sandbox": "$SB", "path": "/etc/passwd"}`},
		{"MoveFile", `{"sandbox": "$SB", "path": "/etc/passwd", "destination": "/x"}`},
		{"WriteFile", `{"header": {"sandbox": "$SB", "path": "/x"}}`},
		{"GetHold ApproveHold DenyHold", `{"id": "$HOLD"}`},
		{"GetNetwork", `{"name": "$NETWORK"}`},
		{"GetProposal", `{"id": "$PROPOSAL"}`},
		{"ListProposals", `{}`},
		{"RevokeToken", `{"id": "$TOKEN"}`},
		{"DeleteSecret", `{"name": "$SECRET"}`},
		{"GetTemplate DeleteTemplate", `{"name": "$TEMPLATE"}`},
		{"CreateTemplate", `{"name": "copy", "from": "$TEMPLATE"}`},
		{"BuildTemplate", `{"header": {"name": "copy", "from": "$TEMPLATE"}}`},
		{"CreateSandbox", `{"engagement": "$OWN", "template": "$TEMPLATE"}`},
	} {
		for _, name := range strings.Fields(row[0]) {
			requests[name] = append(requests[name], row[1])
		}
	}
	return requests
}()

// firstReply makes any kind of call with a request in JSON.
func firstReply(t *testing.T, conn *grpc.ClientConn, method protoreflect.MethodDescriptor, request string) (string, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	req, reply := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	check(t, protojson.Unmarshal([]byte(request), req))
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()))
	check(t, err)
	_, _ = stream.SendMsg(req), stream.CloseSend()
	err = stream.RecvMsg(reply)
	return fmt.Sprint(reply), err
}

func TestWhatIsNotYoursLooksMissing(t *testing.T) {
	w := shared(t)
	app := w.site(t, nil)
	g := w.guestFrom(t, "scope: {include: [%s]}", app.name)
	_, command := g.try("echo private")
	s := g.standIn()
	s.begin("POST", app.url("/private"), "")
	foreign := map[string]string{
		"$E": g.GetEngagement(), "$SB": g.GetId(), "$CMD": command.GetId(), "$SNAP": g.snapshot("private").GetId(), "$HOLD": s.awaitHold().GetId(),
		"$TOKEN": strings.Split(w.token(t, "default", "auditor"), "_")[2], "$SECRET": w.newSecret(t, "").name,
		"$TEMPLATE": w.ok(t, "template", "create", uniqueName("private")),
	}
	strict, owner := w.newTenant(t, "--scope-approval")
	waiting, err := owner.CreateEngagement(t.Context(), "e.yaml", engagementFile("waiting", "1h", app.name))
	check(t, err)
	w.ok(t, "--tenant", strict, "network", "create", "private-range", "--range", "198.51.100.0/28")
	foreign["$PROPOSAL"], foreign["$NETWORK"] = waiting.GetApproval().GetProposal(), "private-range"
	tenant := w.ok(t, "tenant", "create", uniqueName("acme"))
	otherAdmin, own := w.as(t, w.token(t, tenant, "admin"), ""), w.engagement(t)
	agent := w.as(t, w.token(t, "default", "agent", "-e", own), "")
	_, err = otherAdmin.CreateEngagement(t.Context(), "e.yaml", engagementFile(own, "1h"))
	check(t, err)

	asReal, asMissing, back := []string{"$OWN", own}, []string{"$OWN", own}, []string{}
	for name, id := range foreign {
		missing := id[:len(id)-1] + "zz"
		asReal, asMissing, back = append(asReal, name, id), append(asMissing, name, missing), append(back, missing, id)
	}
	for _, method := range methods(t, w.Conn()) {
		roles := strings.Fields(publicRoles[method.Name()])
		if !slices.Contains(roles, "admin") {
			continue // No tenant's role may call it at all.
		}
		if len(namingRequests[string(method.Name())]) == 0 {
			t.Errorf("%s has no request here", method.Name())
		}
		for _, request := range namingRequests[string(method.Name())] {
			for role, who := range map[string]*world{"admin": otherAdmin, "agent": agent} {
				// An agent's own tenant shares its templates with it.
				if !slices.Contains(roles, role) || (who == agent && strings.Contains(string(method.Name())+strings.ToLower(request), "emplate")) {
					continue
				}
				reply, got := firstReply(t, who.Conn(), method, strings.NewReplacer(asReal...).Replace(request))
				_, missing := firstReply(t, who.Conn(), method, strings.NewReplacer(asMissing...).Replace(request))
				if want := strings.NewReplacer(back...).Replace(fmt.Sprint(missing)); request != "{}" && (status.Code(got) != codes.NotFound || got.Error() != want) {
					t.Errorf("%s %s by another's %s: %v; for what is missing, %s", method.Name(), request, role, got, want)
				}
				for _, id := range foreign {
					// Its own audit log has the names that it has tried.
					if strings.Contains(reply, strconv.Quote(id)) && !strings.HasSuffix(string(method.Name()), "Audit") {
						t.Errorf("%s shows %s to another's %s", method.Name(), id, role)
					}
				}
			}
		}
	}
	_, err = w.as(t, w.token(t, tenant, "admin"), "default").GetSandbox(t.Context(), g.GetId())
	wantCode(t, err, codes.NotFound, `no tenant "default"`)

	// Each can work in what is its own, even under a name that another tenant uses.
	equal(t, "the agent's command", agent.create(t, &firebreakv1.CreateSandboxRequest{Engagement: own}).sh("echo mine"), "mine")
	_, err = otherAdmin.CreateEngagement(t.Context(), "e.yaml", engagementFile(g.GetEngagement(), "1h"))
	check(t, err)
	equal(t, "events under the same name", len(guest{g.Sandbox, t, otherAdmin}.events()), 1)
	equal(t, "the platform's view of the tenant", strings.Count(w.ok(t, "--tenant", tenant, "engagement", "list", "--json"), "\n"), 1)
}
