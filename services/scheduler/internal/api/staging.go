package api

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// keysForStaging returns none unless the request has the password of an open engagement's staging target.
func (s *Server) keysForStaging(ctx context.Context, req *meshv1.GetKeysRequest) (keys *meshv1.GetKeysResponse, err error) {
	if len(req.GetStagingPassword()) == 0 {
		return keys, nil
	}
	e, err := s.Store.Engagements.Get(ctx, state.Key{req.GetTenant(), req.GetEngagement()})
	secret := e.GetStaging().GetProxySecret()
	if secret == "" || engagement.Closed(e) {
		return nil, state.IgnoreNotFound(err)
	}
	if right, err := s.Fleet.Keys.SecretIs(ctx, state.Key{e.GetTenant(), secret}, req.GetStagingPassword()); !right {
		return nil, err
	}
	if keys, err = s.Fleet.Keys.Unseal(ctx, e); err == nil {
		keys.SignedIn = true
	}
	return keys, err
}

func (s *Server) noteMissingForwardProxy(ctx context.Context, e *firebreakv1.Engagement) {
	for entry, err := range s.Store.Proxies.List(ctx, nil, "") {
		if err != nil || entry.Record.GetForwards() {
			return
		}
	}
	e.Notices = append(e.Notices, "no host offers the forward proxy, so the staging target's egress is unmediated; set proxy.forward.listen")
}
