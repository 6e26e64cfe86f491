package board

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// These are for what the proxy would not pass on, and for scale. The engagement has no record and no log.

func open(t *testing.T, place database.Place) *Service {
	t.Helper()
	s, err := Open(t.Context(), place, nil, nil, service.BoardQuotas{MessagesPerSecond: 8, Messages: 1000, MiB: 100, Topics: 10})
	testenv.Check(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func sandbox(id string) *firebreakv1.BoardAuthor {
	return &firebreakv1.BoardAuthor{Role: roleSandbox, Sandbox: id}
}

func ask(ctx context.Context, s *Service, e *standing.Engagement, header *meshv1.TunnelHeader, method, path string, body io.Reader) string {
	w := httptest.NewRecorder()
	s.Handler().ServeHTTP(w, httptest.NewRequestWithContext(caller.With(ctx, caller.Caller{TunnelHeader: header, Engagement: e}), method, path, body))
	return fmt.Sprint(w.Code, " ", w.Body)
}

var fromSandbox = &meshv1.TunnelHeader{From: &meshv1.Attachment{Sandbox: "sb-1"}}

func starts(t *testing.T, got, want string) {
	t.Helper()
	if !strings.HasPrefix(got, want) {
		t.Errorf("got %.200s; want %s", got, want)
	}
}

func TestOnlySandboxesAreServed(t *testing.T) {
	s, e := open(t, storetest.SQLite(t)), &standing.Engagement{}
	starts(t, ask(t.Context(), s, e, fromSandbox, http.MethodGet, "/messages", nil), "200")
	for _, header := range []*meshv1.TunnelHeader{
		{From: &meshv1.Attachment{Sandbox: "sb-1", Replica: "web"}}, {From: &meshv1.Attachment{Sandbox: "sb-1", Build: true}}, {From: fromSandbox.GetFrom(), Staging: true},
	} {
		starts(t, ask(t.Context(), s, e, header, http.MethodGet, "/messages", nil), "403")
	}
}

func TestSlowSandboxesHoldBoundedMemory(t *testing.T) {
	s, e := open(t, storetest.SQLite(t)), &standing.Engagement{}
	var slow sync.WaitGroup
	defer slow.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	const uploads = maxInFlight / maxFormBytes
	for range uploads {
		body, sender := io.Pipe()
		defer sender.CloseWithError(io.ErrUnexpectedEOF)
		slow.Go(func() { ask(ctx, s, e, fromSandbox, http.MethodPost, "/topics/a", body) })
		_, err := sender.Write([]byte("x"))
		testenv.Check(t, err)
	}
	starts(t, ask(ctx, s, e, fromSandbox, http.MethodPost, "/topics/a", io.MultiReader()), `429 {"error":"the board has its quota of 64 MiB`)
	starts(t, ask(ctx, s, e, fromSandbox, http.MethodGet, "/messages", nil), "200")

	for range maxRequests - uploads {
		slow.Go(func() { ask(ctx, s, e, fromSandbox, http.MethodGet, "/messages?wait=300", nil) })
	}
	testenv.Eventually(t, func() error {
		if n := s.boardOf(e).requests.Load(); n != maxRequests {
			return fmt.Errorf("%d are under way", n)
		}
		return nil
	})
	starts(t, ask(ctx, s, e, fromSandbox, http.MethodGet, "/messages", nil), `429 {"error":"the board has its quota of 1024 requests`)
	starts(t, ask(ctx, s, &standing.Engagement{}, fromSandbox, http.MethodGet, "/messages", nil), "200")
}

func TestOneAuthorGetsAQuarterOfTheRate(t *testing.T) {
	p, now := newPace(8), time.Now()
	flood := func(author *firebreakv1.BoardAuthor) (admitted int) {
		for range 100 {
			if p.admit(author, now) == nil {
				admitted++
			}
		}
		return admitted
	}
	agent, operator := &firebreakv1.BoardAuthor{Role: roleAgent, Token: "tok-1"}, &firebreakv1.BoardAuthor{Role: "operator", Token: "tok-2"}
	starts(t, fmt.Sprint(flood(sandbox("a")), flood(sandbox("b")), flood(sandbox("c")), flood(sandbox("d")), flood(sandbox("e")), flood(agent), flood(operator)), "2 2 2 2 0 0 2")
	now = now.Add(2 * time.Second)
	starts(t, fmt.Sprint(flood(sandbox("e")), len(p.authors)), "2 1")
}

func TestForgettingABoardLeavesTheOthers(t *testing.T) {
	storetest.EachDatabase(t, func(t *testing.T, place func(testing.TB) database.Place) { forgetsOne(t, open(t, place(t))) })
}

func forgetsOne(t *testing.T, s *Service) {
	s.quotas.MessagesPerSecond = 1000
	keys := []standing.Key{{Tenant: "a", Engagement: "e"}, {Tenant: "b", Engagement: "e"}}
	rows := func() (counts string) {
		for _, table := range []string{"boards", "topics", "messages", "attachments"} {
			var n int
			testenv.Check(t, s.db.Reader.QueryRowContext(t.Context(), "SELECT count(*) FROM "+table).Scan(&n))
			counts += fmt.Sprint(n, " ")
		}
		return counts
	}
	d := draft{author: sandbox("a"), topic: "t"}
	for i := range maxAttachments {
		d.attachments = append(d.attachments, &firebreakv1.BoardAttachment{Name: fmt.Sprint(i)})
	}
	for _, key := range keys {
		for range 5 {
			_, err := s.add(t.Context(), key, d, s.quotas)
			testenv.Check(t, err)
		}
	}
	testenv.Check(t, s.Forget(t.Context(), keys[0]))
	kept, err := s.Kept(t.Context())
	starts(t, fmt.Sprint(rows(), kept, err), "1 1 5 80 [{b e}] <nil>")
}

func TestABoardInTheFirstFormatOpens(t *testing.T) {
	place := storetest.SQLite(t)
	db, err := database.Open(t.Context(), filepath.Join(place.Dir, "board.db"), schema+"INSERT INTO boards VALUES (1, 'a', 'e', 6, 0, 0, 6);")
	testenv.Check(t, err)
	testenv.Check(t, db.Close())
	s := open(t, place)
	m, err := s.add(t.Context(), standing.Key{Tenant: "a", Engagement: "e"}, draft{author: sandbox("a"), topic: "t"}, s.quotas)
	starts(t, fmt.Sprint(m.GetId(), err), "7 <nil>")
}

func TestQuestionsAboutHoldsGetFreshAnswersAtABoundedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var view holdsView
		began, reads := time.Now(), 0
		for range 20 {
			holds, err := view.get(t.Context(), func() ([]*firebreakv1.Hold, error) {
				reads++
				return make([]*firebreakv1.Hold, reads), nil
			})
			if err != nil || len(holds) != reads {
				t.Fatal(holds, err)
			}
		}
		starts(t, fmt.Sprint(reads, " in ", time.Since(began)), "20 in 1.9s")
	})
}
