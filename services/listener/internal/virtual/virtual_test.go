package virtual

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// The proxy would pass on neither of these.
func TestOnlyTheTargetIsServedAndOnlyWhatIsDeclared(t *testing.T) {
	for replica, want := range map[string]int{"": http.StatusForbidden, "web": http.StatusBadGateway} {
		header := &meshv1.TunnelHeader{From: &meshv1.Attachment{Sandbox: "sb-1", Replica: replica}, Name: "pay.test"}
		ctx, w := caller.With(t.Context(), caller.Caller{TunnelHeader: header, Engagement: &standing.Engagement{}}), httptest.NewRecorder()
		if new(Service).ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)); w.Code != want {
			t.Errorf("from %q: got %d, want %d", replica, w.Code, want)
		}
	}
}

func listOf(t *testing.T, status string) []byte {
	w := routes.NewWriter()
	testenv.Check(t, w.Add(routes.Route{Path: "/", Status: status}))
	list, err := w.List()
	testenv.Check(t, err)
	return list.Data
}

func TestRoutesOnEachDatabase(t *testing.T) {
	etcd := statetest.Store(t)
	first, second, third := listOf(t, "201"), listOf(t, "202"), listOf(t, "203")
	key := standing.Key{Tenant: "a", Engagement: "e"}
	record := &firebreakv1.Engagement{Services: []*firebreakv1.ServiceSpec{{Virtual: &firebreakv1.VirtualService{Sha256: routes.Digest(first)}}}}
	testenv.Check(t, etcd.Engagements.Put(t.Context(), state.Key{"a", "e"}, record))

	storetest.EachDatabase(t, func(t *testing.T, newPlace func(testing.TB) database.Place) {
		// The first is where earlier versions kept it.
		place, ctx := newPlace(t), t.Context()
		dir := filepath.Join(place.Dir, "routes", "a.e")
		testenv.Check(t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, routes.Digest(first)), first, 0o600)))
		s, err := Open(ctx, place, etcd)
		testenv.Check(t, err)
		defer s.Close()
		if _, err := os.Stat(filepath.Dir(dir)); err == nil {
			t.Error("the files are still there")
		}
		put := func(engagement string, data []byte, want codes.Code) {
			t.Helper()
			if _, err := s.PutRoutes(ctx, &meshv1.PutRoutesRequest{Tenant: "a", Engagement: engagement, Routes: data}); status.Code(err) != want {
				t.Errorf("got %v, want %s", err, want)
			}
		}
		has := func(want string) {
			t.Helper()
			got := ""
			for i, data := range [][]byte{first, second, third} {
				if _, err := s.load(ctx, key, routes.Digest(data)); err == nil {
					got += fmt.Sprint(i + 1)
				}
			}
			if got != want {
				t.Errorf("it has %q, want %q", got, want)
			}
		}
		s.room = int64(len(first) + len(second))
		put("e", []byte("not routes"), codes.InvalidArgument)
		put("e", second, codes.OK)
		put("e", second, codes.OK)
		put("e", third, codes.ResourceExhausted)
		put("other", third, codes.OK)
		testenv.Check(t, s.Sweep(ctx))
		has("12")

		// Once their time is up, only what the engagement names is kept.
		testenv.Check(t, errors.Join(s.exec(ctx, "UPDATE routes SET kept_until = 0"), s.Sweep(ctx)))
		has("1")
		if kept, err := s.Kept(ctx); err != nil || len(kept) != 1 {
			t.Errorf("it keeps %v, %v", kept, err)
		}
		testenv.Check(t, s.exec(ctx, "UPDATE routes SET data = ?", second))
		has("")
		put("e", first, codes.OK)
		has("1")
	})
}
