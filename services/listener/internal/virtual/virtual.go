// Package virtual answers for virtual services, from the routes that the scheduler has sent. The proxy
// has judged and recorded each request before it comes here. A Service is safe for concurrent use.
package virtual

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sync/semaphore"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// A Service has the virtual services of all engagements.
type Service struct {
	meshv1.UnimplementedRoutesServiceServer

	db    *shelf.Shelf
	state *state.Store
	// room is maxKeptBytes, but in tests.
	room int64
}

// loaded is what an engagement has in memory, for one version of its record.
type loaded struct {
	mu     sync.Mutex
	record *firebreakv1.Engagement
	byName map[string]*firebreakv1.VirtualService
	tables map[string]*routes.Table // By digest.
}

// compared has an engagement's requests take turns to hold a body in memory, so many at a time.
type compared struct{ *semaphore.Weighted }

const maxCompared = 256

var errNotVirtual = errors.New("the engagement has no such virtual service")

// find returns a service's description and its routes.
func (s *Service) find(ctx context.Context, e *standing.Engagement, name string) (*firebreakv1.VirtualService, *routes.Table, error) {
	l := standing.Local(e, func() *loaded { return &loaded{tables: map[string]*routes.Table{}} })
	l.mu.Lock()
	defer l.mu.Unlock()
	if record := e.Record(); record != l.record {
		l.record, l.byName = record, map[string]*firebreakv1.VirtualService{}
		for _, spec := range record.GetServices() {
			if rule, err := scope.ParseInclude(spec.GetHost()); err == nil && spec.GetVirtual() != nil {
				l.byName[string(rule.Name())] = spec.GetVirtual()
			}
		}
		used := digestsOf(record)
		maps.DeleteFunc(l.tables, func(digest string, _ *routes.Table) bool { return !slices.Contains(used, digest) })
	}
	spec := l.byName[name]
	if spec == nil {
		return nil, nil, errNotVirtual
	}
	if l.tables[spec.GetSha256()] == nil {
		table, err := s.load(ctx, e.Key, spec.GetSha256())
		if err != nil {
			return nil, nil, err
		}
		l.tables[spec.GetSha256()] = table
	}
	return spec, l.tables[spec.GetSha256()], nil
}

func digestsOf(e *firebreakv1.Engagement) (digests []string) {
	for _, spec := range e.GetServices() {
		if spec.GetVirtual() != nil {
			digests = append(digests, spec.GetVirtual().GetSha256())
		}
	}
	return digests
}

// ServeHTTP answers a request that came through a tunnel. The tunnel names the service: the Host header does not.
func (s *Service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	who := caller.From(r.Context())
	refuse := func(code int, why string) {
		w.Header().Set(routes.UnmatchedHeader, "service")
		http.Error(w, why, code)
	}
	if !who.GetStaging() && who.GetFrom().GetReplica() == "" { // The proxy has refused it already.
		refuse(http.StatusForbidden, "virtual services are for the target")
		return
	}
	spec, table, err := s.find(r.Context(), who.Engagement, who.GetName())
	switch {
	case errors.Is(err, errNotVirtual):
		refuse(http.StatusBadGateway, err.Error())
		return
	case errors.Is(err, database.ErrUnavailable):
		refuse(http.StatusServiceUnavailable, "the listener cannot read this virtual service's routes for now; try again")
		return
	case err != nil:
		if !errors.Is(err, sql.ErrNoRows) && r.Context().Err() == nil {
			slog.Error("cannot load a virtual service", "tenant", who.Engagement.Tenant, "engagement", who.Engagement.Engagement, "error", err)
		}
		refuse(http.StatusServiceUnavailable, "the listener has lost this virtual service's routes; `firebreak engagement update` sends them again")
		return
	}
	var body []byte
	if spec.GetFormat() == routes.HAR && r.ContentLength != 0 {
		bodies := standing.Local(who.Engagement, func() *compared { return &compared{semaphore.NewWeighted(maxCompared)} })
		if err = bodies.Acquire(r.Context(), 1); err == nil {
			defer bodies.Release(1)
			body, err = io.ReadAll(io.LimitReader(r.Body, routes.ComparedBytes))
		}
	}
	if err == nil { // Many clients read no answer before they have sent it all.
		_, err = io.Copy(io.Discard, r.Body)
	}
	if err != nil {
		refuse(http.StatusBadRequest, fmt.Sprintf("the body cannot be read: %.200v", err))
		return
	}
	answer := table.Answer(r, body)
	w.Header()["Content-Type"] = nil // Or net/http would guess one.
	maps.Copy(w.Header(), answer.Header)
	if r.Method != http.MethodHead || len(answer.Body) > 0 {
		w.Header().Set("Content-Length", strconv.Itoa(len(answer.Body)))
	}
	w.WriteHeader(answer.Status)
	_, _ = w.Write(answer.Body)
}
