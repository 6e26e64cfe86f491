package api

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// routesTimeout is for all of an engagement's new routes.
const routesTimeout = time.Minute

// sendRoutes gives the listener what an engagement's virtual services answer, before any version names it.
func (s *Server) sendRoutes(ctx context.Context, key state.Key, reading *engagement.Reading) error {
	if len(reading.Routes) == 0 {
		return nil
	}
	stored, err := s.Store.Engagements.Get(ctx, key)
	if state.IgnoreNotFound(err) != nil {
		return err
	}
	put := func(ctx context.Context, data []byte) error {
		_, err := meshv1.NewRoutesServiceClient(s.Fleet.Listener).PutRoutes(ctx, &meshv1.PutRoutesRequest{Tenant: key[0], Engagement: key[1], Routes: data})
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, routesTimeout)
	defer cancel()
	var known [][]byte
	for digest, data := range reading.Routes {
		if slices.ContainsFunc(stored.GetServices(), func(spec *firebreakv1.ServiceSpec) bool { return spec.GetVirtual().GetSha256() == digest }) {
			known = append(known, data)
		} else if err := put(ctx, data); err != nil {
			return status.Errorf(status.Code(err), "the listener did not take the virtual services: %s", status.Convert(err).Message())
		}
	}
	// These mend a listener that has lost them. Narrowing a scope must work while it is down.
	ctx, cancel = context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	for _, data := range known {
		_ = put(ctx, data)
	}
	return nil
}
