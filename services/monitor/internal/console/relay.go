package console

import (
	"context"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// callTimeout leaves a halt the time for its forensic snapshots.
const callTimeout = 5 * time.Minute

type call struct {
	method         string
	request, reply proto.Message
	// outlasts is set for a call that must finish even if its page is closed.
	outlasts bool
}

func read(method string, request, reply proto.Message) call {
	return call{method, request, reply, false}
}
func act(method string, request, reply proto.Message) call { return call{method, request, reply, true} }

// calls are all that a session can do, whatever else its token could: none makes a token, reads a
// guest's files or changes a scope.
var calls = map[string]call{
	"GetConsoleUser":    read(firebreakv1.ConsoleService_GetConsoleUser_FullMethodName, &firebreakv1.GetConsoleUserRequest{}, &firebreakv1.GetConsoleUserResponse{}),
	"ListTenants":       read(firebreakv1.TenantService_ListTenants_FullMethodName, &firebreakv1.ListTenantsRequest{}, &firebreakv1.ListTenantsResponse{}),
	"ListEngagements":   read(firebreakv1.EngagementService_ListEngagements_FullMethodName, &firebreakv1.ListEngagementsRequest{}, &firebreakv1.ListEngagementsResponse{}),
	"GetEngagement":     read(firebreakv1.EngagementService_GetEngagement_FullMethodName, &firebreakv1.GetEngagementRequest{}, &firebreakv1.GetEngagementResponse{}),
	"ListSandboxes":     read(firebreakv1.SandboxService_ListSandboxes_FullMethodName, &firebreakv1.ListSandboxesRequest{}, &firebreakv1.ListSandboxesResponse{}),
	"ListBranches":      read(firebreakv1.ReplicaService_ListBranches_FullMethodName, &firebreakv1.ListBranchesRequest{}, &firebreakv1.ListBranchesResponse{}),
	"ListReplicas":      read(firebreakv1.ReplicaService_ListReplicas_FullMethodName, &firebreakv1.ListReplicasRequest{}, &firebreakv1.ListReplicasResponse{}),
	"QueryEvents":       read(firebreakv1.EventService_QueryEvents_FullMethodName, &firebreakv1.QueryEventsRequest{}, &firebreakv1.QueryEventsResponse{}),
	"ListDestinations":  read(firebreakv1.EventService_ListDestinations_FullMethodName, &firebreakv1.ListDestinationsRequest{}, &firebreakv1.ListDestinationsResponse{}),
	"ListHolds":         read(firebreakv1.HoldService_ListHolds_FullMethodName, &firebreakv1.ListHoldsRequest{}, &firebreakv1.ListHoldsResponse{}),
	"GetHold":           read(firebreakv1.HoldService_GetHold_FullMethodName, &firebreakv1.GetHoldRequest{}, &firebreakv1.GetHoldResponse{}),
	"ListGrants":        read(firebreakv1.HoldService_ListGrants_FullMethodName, &firebreakv1.ListGrantsRequest{}, &firebreakv1.ListGrantsResponse{}),
	"ListHalts":         read(firebreakv1.HaltService_ListHalts_FullMethodName, &firebreakv1.ListHaltsRequest{}, &firebreakv1.ListHaltsResponse{}),
	"ListTopics":        read(firebreakv1.BoardService_ListTopics_FullMethodName, &firebreakv1.ListTopicsRequest{}, &firebreakv1.ListTopicsResponse{}),
	"ReadMessages":      read(firebreakv1.BoardService_ReadMessages_FullMethodName, &firebreakv1.ReadMessagesRequest{}, &firebreakv1.ReadMessagesResponse{}),
	"ListCallbackNames": read(firebreakv1.CallbackService_ListCallbackNames_FullMethodName, &firebreakv1.ListCallbackNamesRequest{}, &firebreakv1.ListCallbackNamesResponse{}),
	"ApproveHold":       act(firebreakv1.HoldService_ApproveHold_FullMethodName, &firebreakv1.ApproveHoldRequest{}, &firebreakv1.ApproveHoldResponse{}),
	"DenyHold":          act(firebreakv1.HoldService_DenyHold_FullMethodName, &firebreakv1.DenyHoldRequest{}, &firebreakv1.DenyHoldResponse{}),
	"RevokeGrant":       act(firebreakv1.HoldService_RevokeGrant_FullMethodName, &firebreakv1.RevokeGrantRequest{}, &firebreakv1.RevokeGrantResponse{}),
	"Pause":             act(firebreakv1.HaltService_Pause_FullMethodName, &firebreakv1.PauseRequest{}, &firebreakv1.PauseResponse{}),
	"Resume":            act(firebreakv1.HaltService_Resume_FullMethodName, &firebreakv1.ResumeRequest{}, &firebreakv1.ResumeResponse{}),
	"Kill":              act(firebreakv1.HaltService_Kill_FullMethodName, &firebreakv1.KillRequest{}, &firebreakv1.KillResponse{}),
	"PostMessage":       act(firebreakv1.BoardService_PostMessage_FullMethodName, &firebreakv1.PostMessageRequest{}, &firebreakv1.PostMessageResponse{}),
}

func (c *console) relay(_ http.ResponseWriter, r *http.Request, body []byte) ([]byte, error) {
	secret := c.secretOf(r)
	t, ok := c.find(r.Context(), c.sessions, secret, false)
	if !ok {
		return nil, errSignedOut
	}
	call, ok := calls[r.PathValue("call")]
	if !ok {
		return nil, status.Errorf(codes.NotFound, "the console does not relay %.64q", r.PathValue("call"))
	}
	request, reply := proto.Clone(call.request), proto.Clone(call.reply)
	if err := protojson.Unmarshal(body, request); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "%.300s", err.Error())
	}
	ctx := r.Context()
	if call.outlasts {
		ctx = context.WithoutCancel(ctx)
	}
	if err := c.invoke(ctx, t, r.Header.Get(rpc.TenantHeader), call, request, reply); err != nil {
		if status.Code(err) == codes.Unauthenticated {
			c.endSession(ctx, secret)
		}
		return nil, err
	}
	lighten(reply)
	return protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(reply)
}

func (c *console) invoke(ctx context.Context, t token.Token, tenant string, call call, request, reply proto.Message) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	ctx = metadata.NewOutgoingContext(ctx, metadata.Pairs("authorization", "Bearer "+t.Reveal(), rpc.TenantHeader, tenant))
	return c.schedulers.invoke(ctx, call, request, reply)
}

// lighten takes the bulk out of the lists that every open page polls. To show one item whole, a page asks for it by itself.
func lighten(reply proto.Message) {
	switch list := reply.(type) {
	case *firebreakv1.ListHoldsResponse:
		for _, h := range list.GetHolds() {
			h.Request, h.Response = nil, nil
		}
	case *firebreakv1.ListEngagementsResponse:
		for i, e := range list.GetEngagements() {
			list.Engagements[i] = &firebreakv1.Engagement{
				Name: e.GetName(), Tenant: e.GetTenant(), State: e.GetState(), AuthorizedBy: e.GetAuthorizedBy(), Environment: e.GetEnvironment(),
				PolicyVersion: e.GetPolicyVersion(), CreateTime: e.GetCreateTime(), ExpireTime: e.GetExpireTime(), Halt: e.GetHalt(),
			}
		}
	}
}
