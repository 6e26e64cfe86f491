package virtual

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// The proxy would pass on neither of these.
func TestOnlyTheTargetIsServedAndOnlyWhatIsDeclared(t *testing.T) {
	for replica, want := range map[string]int{"": http.StatusForbidden, "web": http.StatusBadGateway} {
		header := &meshv1.TunnelHeader{From: &meshv1.Attachment{Sandbox: "sb-1", Replica: replica}, Name: "pay.test"}
		ctx, w := caller.With(t.Context(), caller.Caller{TunnelHeader: header, Engagement: &standing.Engagement{}}), httptest.NewRecorder()
		if New(t.TempDir(), nil).ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)); w.Code != want {
			t.Errorf("from %q: got %d, want %d", replica, w.Code, want)
		}
	}
}

func TestRoutesMustBeSoundAndWithinTheEngagementsQuota(t *testing.T) {
	s := New(t.TempDir(), nil)
	list, err := routes.NewWriter().List()
	testenv.Check(t, err)
	put := func(engagement string, data []byte, want codes.Code) {
		t.Helper()
		if _, err := s.PutRoutes(t.Context(), &meshv1.PutRoutesRequest{Tenant: "a", Engagement: engagement, Routes: data}); status.Code(err) != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	put("e", []byte("not routes"), codes.InvalidArgument)
	put("e", list.Data, codes.OK)
	testenv.Check(t, os.Rename(filepath.Join(s.dir, "a.e", routes.Digest(list.Data)), filepath.Join(s.dir, "a.e", "earlier")))
	testenv.Check(t, os.Truncate(filepath.Join(s.dir, "a.e", "earlier"), maxKeptBytes))
	put("e", list.Data, codes.ResourceExhausted)
	put("other", list.Data, codes.OK)
}
