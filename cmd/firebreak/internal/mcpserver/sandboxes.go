package mcpserver

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (s *Server) addSandboxTools() {
	add(s, "create_sandbox", adds, "Start a disposable Linux VM, and return it once it can run commands. The template base is Debian with nmap, ffuf, "+
		"sqlmap, curl, dig, nc, git and Python. It is destroyed with its files when its time is up, unless you call extend_sandbox.", s.createSandbox)
	add(s, "list_sandboxes", reads, "List the engagement's sandboxes, those of other agents too, with the state and expiry of each.", s.listSandboxes)
	add(s, "extend_sandbox", adds, "Give a sandbox at least ttl_seconds from now. This never shortens its life.", s.extendSandbox)
	add(s, "fork_sandbox", adds, "Make running copies of a sandbox, with its files, memory and processes, to try several things from one state. "+
		"Open connections are not copied. The original goes on. If only some copies fail, the rest are returned beside the failures.", s.forkSandbox)
	add(s, "delete_sandbox", destroys, "Destroy a sandbox with its files and its commands' output. Its snapshots and forks stay.", s.deleteSandbox)
}

// labelKey is the one key of a sandbox's metadata that the tools use.
const labelKey = "label"

type sandboxInput struct {
	Sandbox string `json:"sandbox" jsonschema:"The sandbox's id, from create_sandbox, fork_sandbox or list_sandboxes."`
}

type lifeInput struct {
	TTLSeconds uint32 `json:"ttl_seconds,omitempty" min:"1" max:"2592000" jsonschema:"How long it lives; 15 minutes by default."`
	Label      string `json:"label,omitempty" jsonschema:"A few words by which to know it in list_sandboxes."`
}

func (in lifeInput) metadata() map[string]string {
	if in.Label == "" {
		return nil
	}
	return map[string]string{labelKey: in.Label}
}

// seconds leaves 0 unset, for the API's default.
func seconds(n uint32) *durationpb.Duration {
	if n == 0 {
		return nil
	}
	return durationpb.New(time.Duration(n) * time.Second)
}

type sandbox struct {
	ID         string `json:"id"`
	State      string `json:"state"`
	Reason     string `json:"reason,omitempty"`
	Label      string `json:"label,omitempty"`
	Template   string `json:"template"`
	Branch     string `json:"branch" jsonschema:"Whose copy of the target's replicas it sees."`
	Parent     string `json:"parent,omitempty"`
	ExpireTime string `json:"expire_time,omitempty"`
}

func sandboxOf(b *firebreakv1.Sandbox) sandbox {
	return sandbox{
		ID: b.GetId(), State: word(b.GetState()), Reason: line(b.GetStateReason()), Label: line(b.GetMetadata()[labelKey]),
		Template: b.GetTemplate(), Branch: b.GetBranch(), Parent: b.GetParent(), ExpireTime: when(b.GetExpireTime()),
	}
}

type createInput struct {
	Template string `json:"template,omitempty" jsonschema:"One of those that get_scope lists; base by default."`
	Snapshot string `json:"snapshot,omitempty" jsonschema:"Instead of a template, the id or name of a snapshot to continue from."`
	Identity string `json:"identity,omitempty" jsonschema:"The identity whose credentials it may use, if get_scope lists any."`
	lifeInput
}

func (s *Server) createSandbox(ctx context.Context, in createInput) (sandbox, error) {
	b, err := s.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{
		Engagement: s.engagement, Template: in.Template, Snapshot: in.Snapshot, Identity: in.Identity, Ttl: seconds(in.TTLSeconds), Metadata: in.metadata(),
	})
	return sandboxOf(b), err
}

type sandboxes struct {
	Sandboxes     []sandbox `json:"sandboxes"`
	Failures      []string  `json:"failures,omitempty"`
	NextPageToken string    `json:"next_page_token,omitempty"`
}

func (s *Server) listSandboxes(ctx context.Context, in pageInput) (sandboxes, error) {
	reply, err := s.client.Sandboxes.ListSandboxes(ctx, &firebreakv1.ListSandboxesRequest{Engagement: s.engagement, PageSize: listSize, PageToken: in.PageToken})
	return sandboxes{Sandboxes: each(reply.GetSandboxes(), sandboxOf), NextPageToken: reply.GetNextPageToken()}, err
}

type extendInput struct {
	sandboxInput
	TTLSeconds uint32 `json:"ttl_seconds" min:"1" max:"2592000" jsonschema:"How long it must live, from now."`
}

func (s *Server) extendSandbox(ctx context.Context, in extendInput) (sandbox, error) {
	b, err := s.client.ExtendSandbox(ctx, in.Sandbox, seconds(in.TTLSeconds).AsDuration())
	return sandboxOf(b), err
}

type forkInput struct {
	sandboxInput
	Count        uint32 `json:"count,omitempty" min:"1" max:"64" default:"1" jsonschema:"How many copies."`
	WithReplicas bool   `json:"with_replicas,omitempty" jsonschema:"Give each its own copy of the target's replicas too, so that what one does to them affects no other."`
	KeepIdentity bool   `json:"keep_identity,omitempty" jsonschema:"Let them use the credentials of the original's identity."`
	lifeInput
}

func (s *Server) forkSandbox(ctx context.Context, in forkInput) (out sandboxes, _ error) {
	var first error
	for child, err := range s.client.Fork(ctx, &firebreakv1.ForkSandboxRequest{
		Source: &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: in.Sandbox}, Count: in.Count,
		WithReplicas: in.WithReplicas, KeepIdentity: in.KeepIdentity, Ttl: seconds(in.TTLSeconds), Metadata: in.metadata(),
	}) {
		if err == nil {
			out.Sandboxes = append(out.Sandboxes, sandboxOf(child))
		} else {
			first, out.Failures = cmp.Or(first, err), append(out.Failures, line(explain(err).Error()))
		}
	}
	if len(out.Sandboxes) == 0 {
		return out, first
	}
	return out, nil
}

func (s *Server) deleteSandbox(ctx context.Context, in sandboxInput) (done, error) {
	return done{true}, s.client.DeleteSandbox(ctx, in.Sandbox)
}
