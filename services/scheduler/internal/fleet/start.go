package fleet

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

var errEnded = status.Error(codes.Aborted, "the sandbox ended while it was starting")

// settle has a sandbox's host start the VM that it is waiting for, if any, and returns the sandbox.
// If the VM does not start, that is undone. check, if set, may refuse the start before it is tried.
// After an error that is in doubt, the VM may yet start.
func (f *Fleet) settle(ctx context.Context, key state.Key, check func(*meshv1.Start) error) (*firebreakv1.Sandbox, error) {
	ctx, done := f.work(ctx, key[1])
	defer done()
	var s *firebreakv1.Sandbox
	var claim *meshv1.Claim
	var reply *meshv1.CreateVMResponse
	err := persist(ctx, func() (err error) {
		if s, claim, err = f.pending(ctx, key); err != nil || claim == nil {
			return err
		}
		if check != nil {
			if refused := check(claim.GetStart()); refused != nil {
				return rpc.Final(ctx, refused)
			}
		}
		reply, err = f.createVM(ctx, s, claim)
		return err
	})
	switch {
	case claim == nil:
	case err == nil:
		fault.Point("launch.started")
		s, err = f.started(ctx, claim, reply)
	case ctx.Err() != nil:
		return nil, errStopping
	default:
		var undone bool
		cause := err
		if s, undone, err = f.undoStart(ctx, claim, cause); undone {
			return nil, rpc.Final(ctx, cause)
		}
	}
	switch now := s.GetState(); {
	case state.IsNotFound(err), err == nil && (now == deleting || now == failed || now == lost):
		return nil, errEnded
	case err != nil:
		return nil, err
	}
	return s, nil
}

// pending returns a sandbox, and the claim that it is waiting on or nil.
func (f *Fleet) pending(ctx context.Context, key state.Key) (*firebreakv1.Sandbox, *meshv1.Claim, error) {
	for {
		s, err := f.Store.Sandboxes.Get(ctx, key)
		if err != nil || (s.GetState() != creating && s.GetState() != restoring) {
			return s, nil, err
		}
		if first, _ := f.Store.Claims.Recall(ctx, append(claimsOf(s), s.GetId())); first.GetStart() != nil { // A first VM has its sandbox's id.
			return s, first, nil
		}
		claims, err := f.Store.Claims.All(ctx, claimsOf(s))
		if err != nil {
			return nil, nil, err
		}
		if i := slices.IndexFunc(claims, func(c *meshv1.Claim) bool { return c.GetStart() != nil }); i >= 0 {
			return s, claims[i], nil
		}
		// Another scheduler finished between the two reads, unless the record is from before claims.
		if again, err := f.Store.Sandboxes.Get(ctx, key); err == nil && len(claims) == 0 && s.GetState() == creating && proto.Equal(again, s) {
			return nil, nil, cmp.Or(f.Remove(ctx, s, "it did not start"), errEnded)
		}
	}
}

func (f *Fleet) createVM(ctx context.Context, s *firebreakv1.Sandbox, claim *meshv1.Claim) (*meshv1.CreateVMResponse, error) {
	e, err := f.Store.Engagements.Recall(ctx, state.Key{s.GetTenant(), s.GetEngagement()})
	if err != nil {
		return nil, err
	}
	ca, err := f.Keys.Authority(ctx, state.Key{s.GetTenant(), s.GetEngagement()})
	if err != nil {
		return nil, err
	}
	req := &meshv1.CreateVMRequest{
		Sandbox: s, Claim: claim, EngagementExpireTime: e.GetExpireTime(), Authority: ca.GetCertificate(),
		Credentials: engagement.CredentialsFor(e, false), ReplicaCredentials: engagement.CredentialsFor(e, true),
	}
	if s.GetReplica() != "" {
		req.Replica, err = f.planReplica(ctx, e, s)
	} else if s.GetBranch() != MainBranch && s.GetState() == creating {
		err = f.awaitBirth(ctx, branchOf(s))
	}
	if err != nil {
		return nil, err
	}
	if id := claim.GetStart().GetSnapshot(); id != "" {
		if req.Source, err = f.source(ctx, state.Key{s.GetTenant(), id}); err != nil {
			return nil, err
		}
	}
	return call(ctx, f, claim.GetNode(), req, meshv1.NodeServiceClient.CreateVM)
}

// stillPending reads a claim's sandbox, and reports whether the claim is still waiting for its VM.
func (f *Fleet) stillPending(tx *state.Tx, claim *meshv1.Claim) (*firebreakv1.Sandbox, bool, error) {
	s, err := f.Store.Sandboxes.Read(tx, state.Key{claim.GetTenant(), claim.GetSandbox()})
	if err != nil {
		return nil, false, err
	}
	stored, err := f.Store.Claims.Read(tx, state.ClaimKey(claim))
	return s, stored.GetStart() != nil && s.GetState() != deleting, state.IgnoreNotFound(err)
}

// started records that a claim has its VM.
func (f *Fleet) started(ctx context.Context, claim *meshv1.Claim, reply *meshv1.CreateVMResponse) (s *firebreakv1.Sandbox, err error) {
	start := claim.GetStart()
	var spent *meshv1.SnapshotRecord
	var replaced string
	err = f.transact(ctx, func(tx *state.Tx) (err error) {
		spent, replaced = nil, "" // Nothing may be destroyed on the word of a try that did not commit.
		var pending bool
		if s, pending, err = f.stillPending(tx, claim); !pending {
			return err
		}
		if start.GetSnapshot() != "" {
			key := state.Key{s.GetTenant(), start.GetSnapshot()}
			from, err := f.Store.Snapshots.Read(tx, key)
			if state.IgnoreNotFound(err) != nil {
				return err
			}
			if about := from.GetSnapshot(); about != nil {
				isNew := !slices.Contains(about.GetNodes(), claim.GetNode())
				if isNew {
					about.Nodes = append(about.Nodes, claim.GetNode())
				}
				if about.GetId() == s.GetHibernation() {
					spent = from
					f.Store.Snapshots.Erase(tx, key)
				} else if isNew {
					f.Store.Snapshots.Write(tx, key, from)
				}
			}
		}
		s.State, s.StateReason, s.Hibernation, s.Vm, s.ExpireTime = running, "", "", claim.GetVm(), reply.GetExpireTime()
		f.Store.Sandboxes.Write(tx, keyOf(s), s)
		settled := proto.CloneOf(claim)
		settled.Start = nil
		f.Store.Claims.Write(tx, state.ClaimKey(claim), settled)
		if replaced = start.GetReplaces(); replaced != "" {
			f.Store.Claims.Erase(tx, append(claimsOf(s), replaced))
		}
		if s.GetReplica() != "" && start.GetPreviousNode() != "" {
			return f.followMove(tx, s)
		}
		return nil
	})
	if err == nil {
		f.retire(ctx, claim.GetNode(), claim.GetSandbox(), replaced)
		f.dropCopies(ctx, spent)
	}
	return s, err
}

// retire only hastens what the host does by itself once a VM's claim has gone. vm may be "".
func (f *Fleet) retire(ctx context.Context, node, sandbox, vm string) {
	if vm != "" {
		ctx, cancel := context.WithTimeout(ctx, removeTimeout)
		defer cancel()
		_, _ = call(ctx, f, node, &meshv1.DeleteVMsRequest{Sandbox: sandbox, Vm: vm}, meshv1.NodeServiceClient.DeleteVMs)
	}
}

// undoStart removes a new sandbox, and puts any other back as it was. It reports false if another
// scheduler has meanwhile seen the VM start.
func (f *Fleet) undoStart(ctx context.Context, claim *meshv1.Claim, cause error) (s *firebreakv1.Sandbox, undone bool, err error) {
	start := claim.GetStart()
	err = persist(ctx, func() error {
		f.placing.Lock() // The children of one request all change its record.
		defer f.placing.Unlock()
		return f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
			var pending bool
			if s, pending, err = f.stillPending(tx, claim); !pending {
				_, absent := f.Store.Claims.Read(tx, state.ClaimKey(claim))
				undone = s.GetState() == deleting || state.IsNotFound(absent)
				return state.IgnoreNotFound(err)
			}
			undone = true
			if start.GetPreviousState() == firebreakv1.SandboxState_SANDBOX_STATE_UNSPECIFIED {
				s.State, s.StateReason = deleting, "it did not start: "+status.Convert(cause).Message()
			} else {
				s.State, s.Node = start.GetPreviousState(), start.GetPreviousNode()
				f.Store.Claims.Erase(tx, state.ClaimKey(claim))
			}
			f.Store.Sandboxes.Write(tx, keyOf(s), s)
			if s.GetReplica() != "" && s.GetState() == deleting {
				return f.noteFailedStart(tx, s, status.Convert(cause).Message())
			}
			return f.unmake(tx, start.GetRequest(), s.GetId())
		})
	})
	if err != nil {
		return nil, false, err
	}
	if s.GetState() == deleting {
		_ = f.Remove(ctx, s, s.GetStateReason()) // If this fails too, the reconciler finishes it.
	}
	return s, undone, nil
}
