package api

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

func (s *Server) ApproveHold(ctx context.Context, req *firebreakv1.ApproveHoldRequest) (*firebreakv1.ApproveHoldResponse, error) {
	id := ids.New("grant")
	h, err := s.answer(ctx, req.GetId(), req.GetNote(), docket.Approved, func(d *docket.Docket, h *firebreakv1.Hold, content *meshv1.HoldContent) (*firebreakv1.Event, error) {
		// A stream that is not HTTP is asked about once for its endpoint.
		if req.GetMatch() == "" && req.GetCount() == 0 && req.GetDuration() == nil && h.GetMethod() != string(policy.DoubtOpaque) {
			if h.GetPartial() {
				return nil, status.Error(codes.FailedPrecondition, "the request goes on past what is shown, so it needs a grant; to release it alone, add --count 1")
			}
			return docket.Event("hold.approve", h), nil
		}
		g, err := grantFor(req, h, content.GetGroup())
		if err != nil {
			return nil, err
		}
		g.Id, h.Grant = id, id
		event := docket.Event("hold.approve", h)
		detail := event.GetHold()
		detail.Match, detail.Count, detail.ExpireTime = g.GetMatch(), g.GetCount(), g.GetExpireTime()
		return event, s.addGrant(ctx, d, h, g)
	})
	return &firebreakv1.ApproveHoldResponse{Hold: h}, err
}

func grantFor(req *firebreakv1.ApproveHoldRequest, h *firebreakv1.Hold, group string) (*firebreakv1.Grant, error) {
	g := &firebreakv1.Grant{Count: req.GetCount(), Hold: h.GetId(), GrantedBy: h.GetDecidedBy(), FromTarget: h.GetFromTarget()}
	if req.GetDuration() != nil {
		g.ExpireTime = timestamppb.New(time.Now().Add(req.GetDuration().AsDuration()))
	}
	if req.GetMatch() == "" {
		g.Match, g.Group = h.GetMethod()+" "+h.GetUrl(), group
		return g, nil
	}
	pattern, err := policy.ParsePattern(req.GetMatch())
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "match: %v", err)
	}
	if g.Match = pattern.String(); !pattern.Matches(subjectOf(h)) {
		return nil, status.Errorf(codes.InvalidArgument, "%q does not match the hold, which is for %s %s", g.GetMatch(), h.GetMethod(), h.GetUrl())
	}
	return g, nil
}

// subjectOf undoes Subject.URL.
func subjectOf(h *firebreakv1.Hold) policy.Subject {
	scheme, rest, isURL := strings.Cut(h.GetUrl(), "://")
	if !isURL {
		rest = scheme
	}
	s := policy.Subject{Method: h.GetMethod(), TLS: scheme == "https", Port: map[string]uint16{"http": 80, "https": 443}[scheme]}
	if i := strings.IndexByte(rest, '/'); i >= 0 {
		rest, s.Path = rest[:i], rest[i:]
	}
	host, port, _ := net.SplitHostPort(rest)
	number, _ := strconv.ParseUint(port, 10, 16)
	s.Host, s.Port = cmp.Or(host, strings.Trim(rest, "[]")), cmp.Or(uint16(number), s.Port)
	return s
}

// addGrant adds a grant to a docket. If that is full, it first drops those that have lapsed or are used up.
func (s *Server) addGrant(ctx context.Context, d *docket.Docket, h *firebreakv1.Hold, g *firebreakv1.Grant) error {
	if len(d.GetGrants()) >= docket.MaxGrants {
		ledger, err := s.Store.Ledgers.Get(ctx, state.Key{h.GetTenant(), h.GetEngagement()})
		if state.IgnoreNotFound(err) != nil {
			return err
		}
		d.Grants = slices.DeleteFunc(d.Grants, func(g *firebreakv1.Grant) bool { return docket.Lapsed(g, time.Now()) || docket.Left(g, ledger) == 0 })
	}
	if d.Grants = append(d.Grants, g); len(d.GetGrants()) > docket.MaxGrants {
		return status.Errorf(codes.ResourceExhausted, "the engagement has its limit of %d grants; revoke some", docket.MaxGrants)
	}
	return nil
}

func (s *Server) ListGrants(ctx context.Context, req *firebreakv1.ListGrantsRequest) (*firebreakv1.ListGrantsResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	key := state.Key{e.GetTenant(), e.GetName()}
	d, docketErr := s.Store.Dockets.Get(ctx, key)
	ledger, ledgerErr := s.Store.Ledgers.Get(ctx, key)
	grants := slices.DeleteFunc(slices.Concat(e.GetGrants(), d.GetGrants()), func(g *firebreakv1.Grant) bool { return docket.Lapsed(g, time.Now()) })
	for _, g := range grants {
		if g.GetCount() > 0 {
			g.Used = g.GetCount() - docket.Left(g, ledger)
		}
	}
	return &firebreakv1.ListGrantsResponse{Grants: grants}, cmp.Or(state.IgnoreNotFound(docketErr), state.IgnoreNotFound(ledgerErr))
}

func (s *Server) RevokeGrant(ctx context.Context, req *firebreakv1.RevokeGrantRequest) (*firebreakv1.RevokeGrantResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	}
	isIt := func(g *firebreakv1.Grant) bool { return g.GetId() == req.GetId() }
	if slices.ContainsFunc(e.GetGrants(), isIt) {
		return nil, status.Error(codes.FailedPrecondition, "that grant stands in the engagement file; remove it there, and run `firebreak engagement update`")
	}
	err = s.Store.Transact(ctx, func(tx *state.Tx) error {
		d, err := docket.Read(s.Store, tx, state.Key{e.GetTenant(), e.GetName()})
		if err == nil && !slices.ContainsFunc(d.GetGrants(), isIt) {
			err = status.Errorf(codes.NotFound, "no grant %q", req.GetId())
		}
		d.Grants = slices.DeleteFunc(d.Grants, isIt)
		d.Save()
		return err
	})
	if err != nil {
		return nil, err
	}
	event := &firebreakv1.Event{Kind: "grant.revoke", Actor: auth.From(ctx).Token.GetId(), Detail: &firebreakv1.Event_Hold{Hold: &firebreakv1.HoldDetail{Grant: req.GetId()}}}
	err = s.Fleet.Record(ctx, e.GetTenant(), e.GetName(), event)
	_ = s.flush(ctx, e.GetName()) // A proxy that missed this reads the grants again within a second.
	return &firebreakv1.RevokeGrantResponse{}, err
}
