package api

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// holdPoll is how often a watch looks, though no change was signalled.
const holdPoll = time.Second

// current brings a hold up to the present: a pause puts its expiry off, and one that is overdue shows as timed out
// even if its proxy has gone.
func current(halts *halt.View, h *firebreakv1.Hold) *firebreakv1.Hold {
	now := time.Now()
	if behind := now.Sub(halts.HoldClock(h, now)); behind > 0 && h.GetState() == docket.Pending {
		h.ExpireTime = timestamppb.New(h.GetExpireTime().AsTime().Add(behind))
	}
	if docket.Overdue(h, now) {
		h.State, h.DecideTime = docket.TimedOut, h.GetExpireTime()
	}
	return h
}

var origin = regexp.MustCompile(`^(\w+://)?[^/?]*`)

// withContent shows an agent no more of the target's own request than its origin: the rest can have the target's secrets.
func withContent(ctx context.Context, h *firebreakv1.Hold, content *meshv1.HoldContent) *firebreakv1.Hold {
	h = proto.CloneOf(h)
	if h.GetFromTarget() && isAgent(ctx) {
		h.Url = origin.FindString(h.GetUrl())
		return h
	}
	h.Request, h.Response = content.GetRequest(), content.GetResponse()
	return h
}

// holdContent returns the request and response of a hold that the caller may see. Any other looks missing.
func (s *Server) holdContent(ctx context.Context, id string) (*meshv1.HoldContent, error) {
	caller := auth.From(ctx)
	content, err := s.Store.HoldContents.Get(ctx, state.Key{caller.Tenant, id})
	if err == nil && !caller.Sees(content.GetEngagement()) {
		return nil, s.Store.Holds.NotFound(id)
	}
	return content, err
}

func (s *Server) GetHold(ctx context.Context, req *firebreakv1.GetHoldRequest) (*firebreakv1.GetHoldResponse, error) {
	content, err := s.holdContent(ctx, req.GetId())
	if err != nil {
		return nil, err
	}
	h, err := s.Store.Holds.Get(ctx, state.Key{auth.From(ctx).Tenant, content.GetEngagement(), req.GetId()})
	if err == nil && h.GetStatus() != 0 && len(content.GetResponse()) == 0 {
		content, err = s.holdContent(ctx, req.GetId()) // The response came between the two reads.
	}
	if err != nil {
		return nil, err
	}
	halts, err := s.Fleet.Halts.Confirmed(ctx)
	return &firebreakv1.GetHoldResponse{Hold: withContent(ctx, current(halts, h), content)}, err
}

// placeInList sorts holds from the oldest.
func placeInList(h *firebreakv1.Hold) string {
	return h.GetCreateTime().AsTime().Format("20060102150405.000000000") + h.GetId()
}

// holds returns an engagement's, without their content.
func (s *Server) holds(ctx context.Context, engagement string) ([]*firebreakv1.Hold, error) {
	halts, err := s.Fleet.Halts.Confirmed(ctx)
	if err != nil {
		return nil, err
	}
	all, err := s.Store.Holds.All(ctx, state.Key{auth.From(ctx).Tenant, engagement})
	for _, h := range all {
		current(halts, h)
	}
	slices.SortFunc(all, func(a, b *firebreakv1.Hold) int { return strings.Compare(placeInList(a), placeInList(b)) })
	return all, err
}

func (s *Server) ListHolds(ctx context.Context, req *firebreakv1.ListHoldsRequest) (*firebreakv1.ListHoldsResponse, error) {
	if _, err := s.engagement(ctx, req.GetEngagement()); err != nil {
		return nil, err
	}
	all, err := s.holds(ctx, req.GetEngagement())
	reply, size := &firebreakv1.ListHoldsResponse{}, 0
	for _, h := range all {
		if placeInList(h) <= req.GetPageToken() || (h.GetState() != docket.Pending && !req.GetAll()) {
			continue
		}
		if n := len(reply.GetHolds()); n == int(cmp.Or(req.GetPageSize(), defaultPageSize)) || size > pageBytes {
			reply.NextPageToken = placeInList(reply.GetHolds()[n-1])
			break
		}
		content, err := s.holdContent(ctx, h.GetId())
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		}
		h = withContent(ctx, h, content)
		reply.Holds, size = append(reply.Holds, h), size+proto.Size(h)
	}
	return reply, err
}

// sameHold leaves out the time at which they expire, which moves all through a pause.
func sameHold(a, b *firebreakv1.Hold) bool {
	a = proto.CloneOf(a)
	a.ExpireTime = b.GetExpireTime()
	return proto.Equal(a, b)
}

func (s *Server) WatchHolds(req *firebreakv1.WatchHoldsRequest, stream firebreakv1.HoldService_WatchHoldsServer) error {
	ctx := stream.Context()
	if _, err := s.engagement(ctx, req.GetEngagement()); err != nil {
		return err
	}
	changes := s.Store.Dockets.Changes(ctx, state.Key{auth.From(ctx).Tenant, req.GetEngagement()})
	var sent map[string]*firebreakv1.Hold
	for {
		all, err := s.holds(ctx, req.GetEngagement())
		if err != nil {
			return err
		}
		seen := map[string]*firebreakv1.Hold{}
		for _, h := range all {
			if seen[h.GetId()] = h; sameHold(h, sent[h.GetId()]) || (sent == nil && h.GetState() != docket.Pending) {
				continue
			}
			content, err := s.holdContent(ctx, h.GetId())
			if state.IgnoreNotFound(err) != nil {
				return err
			}
			if err := stream.Send(&firebreakv1.WatchHoldsResponse{Hold: withContent(ctx, h, content)}); err != nil {
				return err
			}
		}
		sent = seen
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changes:
		case <-time.After(holdPoll):
		}
	}
}

// answer ends a pending hold, once that is in the evidence. amend may add to the docket, and returns the event.
func (s *Server) answer(ctx context.Context, id, note string, outcome firebreakv1.HoldState,
	amend func(*docket.Docket, *firebreakv1.Hold, *meshv1.HoldContent) (*firebreakv1.Event, error),
) (h *firebreakv1.Hold, err error) {
	caller, began := auth.From(ctx), time.Now()
	content, err := s.holdContent(ctx, id)
	if err != nil {
		return nil, err
	}
	log, err := s.Spool.Hold(caller.Tenant, content.GetEngagement())
	if err != nil {
		return nil, err
	}
	defer log.Release()
	recorded := false
	err = s.Store.Transact(ctx, func(tx *state.Tx) error {
		d, err := docket.Read(s.Store, tx, state.Key{caller.Tenant, content.GetEngagement()})
		if err == nil {
			h, err = d.Hold(id)
		}
		if err != nil {
			return err
		}
		halts, err := s.Fleet.Halts.Confirmed(ctx)
		if err == nil && outcome == docket.Approved {
			err = halts.Refusal(halt.Of(h))
		}
		if err != nil {
			return err
		}
		if now := current(halts, h).GetState(); now != docket.Pending {
			word := strings.NewReplacer("hold_state_", "", "_", " ").Replace(strings.ToLower(now.String()))
			return status.Errorf(codes.FailedPrecondition, "the hold %q is %s, and no longer waits for an answer", id, word)
		}
		h.DecidedBy, h.Note = caller.Token.GetId(), note
		event, err := amend(d, h, content)
		if err == nil && !recorded {
			recorded, err = true, log.Commit(ctx, event)
		}
		d.End(h, outcome)
		d.Save()
		return err
	})
	if err != nil {
		if recorded {
			log.Append(&firebreakv1.Event{Kind: "hold.unchanged", Actor: caller.Token.GetId(), Reason: "the answer to " + id + " may not have taken effect: " + status.Convert(err).Message()})
		}
		return nil, err
	}
	docket.TraceAnswer(ctx, h, began)
	return withContent(ctx, h, content), nil
}

func (s *Server) DenyHold(ctx context.Context, req *firebreakv1.DenyHoldRequest) (*firebreakv1.DenyHoldResponse, error) {
	h, err := s.answer(ctx, req.GetId(), req.GetNote(), docket.Denied, func(_ *docket.Docket, h *firebreakv1.Hold, _ *meshv1.HoldContent) (*firebreakv1.Event, error) {
		return docket.Event("hold.deny", h), nil
	})
	return &firebreakv1.DenyHoldResponse{Hold: h}, err
}
