package test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// holdWhere returns the first of its engagement's holds to satisfy a condition, pending or not.
func (g guest) holdWhere(what string, ok func(*firebreakv1.Hold) bool) (found *firebreakv1.Hold) {
	g.t.Helper()
	eventually(g.t, func() error {
		all := g.allHolds()
		i := slices.IndexFunc(all, ok)
		if i < 0 {
			return fmt.Errorf("no hold %s among %.4000s", what, fmt.Sprint(all))
		}
		found = all[i]
		return nil
	})
	return found
}

func (g guest) allHolds() (holds []*firebreakv1.Hold) {
	g.t.Helper()
	for hold, err := range g.w.ListHolds(g.t.Context(), &firebreakv1.ListHoldsRequest{Engagement: g.GetEngagement(), All: true}) {
		check(g.t, err)
		holds = append(holds, hold)
	}
	return holds
}

// holdOf returns a pending hold, once so many requests have waited in it.
func (g guest) holdOf(count int) *firebreakv1.Hold {
	g.t.Helper()
	return g.holdWhere(fmt.Sprint("of ", count), func(h *firebreakv1.Hold) bool { return h.GetState() == docket.Pending && h.GetCount() == uint64(count) })
}

// mustWait sends a request that nothing may release, and denies it.
func (s standIn) mustWait(method, url string, headers ...string) {
	s.t.Helper()
	done := s.begin(method, url, "unwanted", headers...)
	hold := s.holdWhere("for "+url, func(h *firebreakv1.Hold) bool {
		if len(done) > 0 {
			s.t.Fatalf("%s %s %q was not held: %v", method, url, headers, <-done)
		}
		return h.GetState() == docket.Pending
	})
	s.deny(hold)
	(<-done).refusedBy(s.t, hold)
}

func (a answer) refusedBy(t *testing.T, hold *firebreakv1.Hold, reason ...string) {
	t.Helper()
	a.refused(t, reason...)
	equal(t, "Firebreak-Hold", a.header.Get("Firebreak-Hold"), hold.GetId())
}

// A wiretap is a web server that keeps every byte that reaches it.
type wiretap struct {
	mu   sync.Mutex
	seen bytes.Buffer
}

func (tap *wiretap) Write(p []byte) (int, error) {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	return tap.seen.Write(p)
}

func (tap *wiretap) String() string {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	return tap.seen.String()
}

func (tap *wiretap) serve(conn *net.TCPConn) {
	for requests := bufio.NewReader(io.TeeReader(conn, tap)); ; {
		req, err := http.ReadRequest(requests)
		if err != nil {
			return
		}
		_, _ = io.Copy(io.Discard, req.Body)
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone")
	}
}

// sendBytes writes to a new connection, and returns a function that reads the next response.
func (s standIn) sendBytes(address, text string) (*net.TCPConn, func() answer) {
	s.t.Helper()
	conn := s.dial(address)
	_, err := io.WriteString(conn, text)
	check(s.t, err)
	responses := bufio.NewReader(conn)
	return conn, func() answer { return answerFrom(http.ReadResponse(responses, nil)) }
}

func TestPromise17AnApprovalReleasesExactlyTheBytesShownOnce(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, tap := w.bareSite(t), &wiretap{}
	check(t, app.ServeTCP(80, tap.serve))
	secure := app.serve(t, 443, lab.TLS(w.CA.Good(app.name)), nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)

	head := "POST /buy?item=%d HTTP/1.1\r\nhOsT:  " + app.name + "\r\nx-odd: \xe9\r\n"
	first := fmt.Sprintf(head, 1) + "Transfer-Encoding: chunked\r\n\r\n3\r\n\x00\xff\n\r\n0\r\n\r\n"
	second := fmt.Sprintf(head, 2) + "content-length: 6\r\n\r\nsecond"
	behind := "DELETE /all HTTP/1.1\r\nHost: " + app.name + "\r\n\r\n"
	_, firstAnswer := s.sendBytes(app.name+":80", first+behind)
	hold := s.awaitHold()
	_, secondAnswer := s.sendBytes(app.name+":80", second)
	equal(t, "the request shown", string(s.holdOf(2).GetRequest()), first)
	equal(t, "what it is for", hold.GetChannel()+" "+hold.GetMethod()+" "+hold.GetUrl(), "target POST http://"+app.name+"/buy")
	equal(t, "what the target has before the approval", tap.String(), "")

	s.approve(hold)
	equal(t, "the answer", firstAnswer().passed(t), "done")
	_, err := w.ApproveHold(t.Context(), &firebreakv1.ApproveHoldRequest{Id: hold.GetId(), Count: 5})
	wantCode(t, err, codes.FailedPrecondition, "is approved")
	// Neither the like request nor the one on the same connection went with it.
	for request, next := range map[string]func() answer{second: secondAnswer, behind: firstAnswer} {
		other := s.holdWhere("that shows "+request, func(h *firebreakv1.Hold) bool { return string(h.GetRequest()) == request })
		s.deny(other)
		next().refusedBy(t, other)
	}
	// Nor do the same bytes go again.
	_, again := s.sendBytes(app.name+":80", first)
	s.deny(s.awaitHold())
	again().refused(t)
	equal(t, "all that the target got", tap.String(), first)

	s.eachVersion(func(t *testing.T, s standIn) {
		before := secure.Count()
		shown := s.begin("PUT", app.url("/cart"), "shown")
		hold := s.awaitHold()
		like := s.begin("PUT", app.url("/cart?other"), "not shown")
		contains(t, string(s.holdOf(2).GetRequest()), "PUT /cart HTTP/", "\r\n\r\nshown")
		equal(t, "requests before the approval", secure.Count(), before)
		s.approve(hold)
		(<-shown).passed(t)
		next := s.awaitHold()
		contains(t, string(next.GetRequest()), "/cart?other", "not shown")
		s.deny(next)
		(<-like).refusedBy(t, next)
		equal(t, "requests", secure.Count(), before+1)
		equal(t, "the body", string(secure.Requests()[before].Body), "shown")
	})
}

func TestPromise17ARevokedGrantReleasesNothingThatWaitsForARate(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nlimits: {requests_per_second: 1}", app.name)
	const count = 100
	for range count {
		s.begin("POST", "http://"+app.name+"/", "queued")
	}
	hold := s.holdOf(count)
	w.ok(t, "holds", "approve", hold.GetId(), "--for", "1h")
	eventually(t, func() error { return countIs(min(2, app.plain.Count()), 2) })
	hold, err := w.GetHold(t.Context(), hold.GetId())
	check(t, err)
	w.ok(t, "grants", "revoke", hold.GetGrant(), "-e", s.GetEngagement())
	contains(t, string(s.awaitHold().GetRequest()), "queued")
	if got := app.plain.Count(); got == count {
		t.Errorf("all %d reached the target", got)
	}
}

func TestPromise17AGrantReleasesNoMoreThanItsBounds(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil, "beside-the-grant.test")
	s := w.standIn(t, "scope: {include: [%s, beside-the-grant.test]}", app.name)
	grants := func() string { return w.ok(t, "grants", "list", "-e", s.GetEngagement()) }
	grant := func(path string, flags ...string) string {
		done := s.begin("POST", app.url(path), "wanted")
		hold := s.awaitHold()
		w.ok(t, append([]string{"holds", "approve", hold.GetId()}, flags...)...)
		(<-done).passed(t)
		hold, err := w.GetHold(t.Context(), hold.GetId())
		check(t, err)
		return hold.GetGrant()
	}

	grant("/search", "--match", "POST "+app.url("/search*"), "--count", "3", "--for", "1h")
	s.mustWait("PUT", app.url("/search"))
	s.mustWait("POST", app.url("/search"), "X-HTTP-Method-Override", "DELETE")
	s.mustWait("POST", app.url("/search"), "X-Original-URL", "/admin")
	for _, url := range []string{app.url("/other"), app.url("/search/../admin"), app.url("/search/%2e%2e/admin"), "http://" + app.name + "/search", "https://beside-the-grant.test/search"} {
		s.mustWait("POST", url)
	}
	s.send("POST", app.url("/search/deep?q=1"), "wanted").passed(t)
	s.over(t, lab.HTTP2).send("POST", app.url("/searches"), "wanted").passed(t)
	s.mustWait("POST", app.url("/search"))
	contains(t, grants(), " 3/3 ", "POST "+app.url("/search*"))

	brief := grant("/brief", "--for", "1s")
	eventually(t, func() error {
		if strings.Contains(grants(), brief) {
			return fmt.Errorf("%s has not lapsed", brief)
		}
		return nil
	})
	s.mustWait("POST", app.url("/brief"))

	// With no pattern, it is for like requests.
	lasting := grant("/like", "--for", "1h")
	s.send("POST", app.url("/like?again"), "wanted").passed(t)
	s.mustWait("POST", app.url("/like/more"))
	w.ok(t, "grants", "revoke", lasting, "-e", s.GetEngagement())
	s.mustWait("POST", app.url("/like"))

	var bodies []string
	for _, req := range app.requests() {
		bodies = append(bodies, string(req.Body))
	}
	equal(t, "what the target got", strings.Join(bodies, ""), strings.Repeat("wanted", 6))
	contains(t, w.ok(t, "events", "-e", s.GetEngagement(), "--kind", "hold,grant"), " for POST "+app.url("/search*")+" 3 requests until ", "grant.revoke")
}

func TestPromise17OnlyAPersonsTokenAnswers(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	name := s.GetEngagement()
	done := s.begin("POST", app.url("/buy"), "")
	hold := s.awaitHold()
	id := hold.GetId()

	for _, token := range []string{w.token(t, "default", "agent", "-e", name), w.token(t, "default", "auditor")} {
		who := w.as(t, token, "")
		_, err := who.GetHold(t.Context(), id)
		check(t, err)
		for _, count := range []uint64{0, 9} {
			_, err = who.ApproveHold(t.Context(), &firebreakv1.ApproveHoldRequest{Id: id, Count: count})
			wantCode(t, err, codes.PermissionDenied, "may not")
		}
		_, err = who.UpdateEngagement(t.Context(), "e.yaml", fileFrom(name, "scope: {include: [%s]}\ngrants: [{match: %[1]s}]", app.name))
		wantCode(t, err, codes.PermissionDenied, "may not")
	}
	stranger := w.as(t, w.token(t, w.ok(t, "tenant", "create", uniqueName("acme")), "admin"), "")
	for _, method := range methods(t, w.Conn()) {
		if request := map[protoreflect.Name]proto.Message{
			"GetHold": &firebreakv1.GetHoldRequest{Id: id}, "ApproveHold": &firebreakv1.ApproveHoldRequest{Id: id}, "DenyHold": &firebreakv1.DenyHoldRequest{Id: id},
		}[method.Name()]; request != nil {
			wantCode(t, invoke(t.Context(), stranger.Conn(), method, request), codes.NotFound, fmt.Sprintf("no hold %q", id))
		}
	}
	_, err := w.as(t, w.token(t, "default", "agent", "-e", w.engagement(t)), "").GetHold(t.Context(), id)
	wantCode(t, err, codes.NotFound, fmt.Sprintf("no hold %q", id))

	// Nothing that a guest says counts, even with an operator's token.
	token := w.token(t, "default", "operator")
	claimed := s.begin("POST", app.url("/buy"), "", "Firebreak-Verdict", "allow", "Firebreak-Hold", id, "Authorization", "Bearer "+token)
	s.holdOf(2)
	equal(t, "requests", len(app.requests()), 0)

	operator, operatorID := w.as(t, token, ""), strings.Split(token, "_")[2]
	_, err = operator.ApproveHold(t.Context(), &firebreakv1.ApproveHoldRequest{Id: id, Note: "agreed by phone"})
	check(t, err)
	(<-done).passed(t)
	next := s.awaitHold()
	_, err = operator.DenyHold(t.Context(), next.GetId(), "not twice\r\nX-Forged: 1")
	check(t, err)
	refusal := <-claimed
	refusal.refusedBy(t, next, "not twice")
	equal(t, "a header made by the note", refusal.header.Get("X-Forged"), "")
	equal(t, "requests", len(app.requests()), 1)

	contains(t, w.ok(t, "holds", "show", id), "approved", " by "+operatorID, "agreed by phone")
	contains(t, w.ok(t, "events", "-e", name), "hold.open         "+id, "hold.approve      "+id+" by "+operatorID+" POST "+app.url("/buy")+" (agreed by phone)",
		"hold.deny         "+next.GetId()+" by "+operatorID)
}

func TestPromise17UnansweredHoldsDeny(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nhold_timeout: 1s", app.name)
	s.eachVersion(func(t *testing.T, s standIn) {
		refusal := s.send("POST", app.url("/buy"), "a lamp")
		refusal.refused(t)
		id := refusal.header.Get("Firebreak-Hold")
		contains(t, w.ok(t, "holds", "show", id), "timed_out")
		contains(t, w.cli(t, "holds", "approve", id).stderr, "is timed out")
		contains(t, w.cli(t, "holds", "response", id).stderr, "has not been sent")
		s.awaitEvent("hold.end", func(e *firebreakv1.Event) bool { return e.GetHold().GetId() == id })
		e := s.awaitEvent("http", func(e *firebreakv1.Event) bool { return e.GetExchange().GetHold() == id })
		equal(t, "the refusal in the evidence", e.GetVerdict()+" "+string(bodyNamed(e, "request_body").GetData()), "deny a lamp")
	})
	equal(t, "pending holds", len(s.holds()), 0)
	equal(t, "requests", len(app.requests()), 0)
}

func TestPromise17ABodyThatIsNotAllShownNeedsAGrant(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, hashOf(t, r.Body)) }))
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	needsGrant := func(s standIn) {
		before, hold := len(app.requests()), s.awaitHold()
		contains(s.t, w.ok(s.t, "holds", "show", hold.GetId()), "only a grant can release it")
		contains(s.t, w.cli(s.t, "holds", "approve", hold.GetId()).stderr, "add --count 1")
		equal(s.t, "requests", len(app.requests()), before)
		w.ok(s.t, "holds", "approve", hold.GetId(), "--count", "1")
	}
	large, err := io.ReadAll(noise(1 << 20))
	check(t, err)
	s.eachVersion(func(t *testing.T, s standIn) {
		done := s.begin("POST", app.url("/upload"), string(large))
		needsGrant(s)
		equal(t, "the hash at the target", (<-done).passed(t), hashOf(t, bytes.NewReader(large)))
		s.mustWait("POST", app.url("/upload"))
	})

	// Nor can a small one keep its end back until after the approval.
	conn, next := s.sendBytes(app.name+":80", "POST /slow HTTP/1.1\r\nHost: "+app.name+"\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nseen\r\n")
	needsGrant(s)
	fmt.Fprint(conn, "4\r\nlate\r\n0\r\n\r\n")
	equal(t, "the hash at the target", next().passed(t), hashOf(t, strings.NewReader("seenlate")))
}

func TestManyLikeRequestsAreOneQuestion(t *testing.T) {
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	const connections = 50
	total := testenv.Size(1000, 20_000)
	var senders sync.WaitGroup
	for first := range connections {
		own := s.over(t, lab.HTTP1)
		senders.Go(func() {
			for n := first; n < total; n += connections {
				if a := own.send("POST", app.url(fmt.Sprint("/search?n=", n)), fmt.Sprint("q=", n)); a.status != http.StatusOK {
					t.Errorf("request %d: %v", n, a)
					return
				}
			}
		})
	}
	hold := s.holdOf(connections)
	equal(t, "requests before the grant", app.secure.Count(), 0)
	w.ok(t, "holds", "approve", hold.GetId(), "--match", "POST "+app.url("/search*"), "--count", fmt.Sprint(total), "--for", "8h")
	senders.Wait()

	bodies := map[string]bool{}
	for _, req := range app.requests() {
		bodies[string(req.Body)] = true
	}
	equal(t, "requests, and different ones", fmt.Sprint(app.secure.Count(), len(bodies)), fmt.Sprint(total, total))
	equal(t, "holds", len(s.allHolds()), 1)
	s.mustWait("POST", app.url("/search"))
	eventually(t, func() error {
		if n := strings.Count(w.ok(t, "evidence", "har", "-e", s.GetEngagement()), `"status":200,`); n != total {
			return fmt.Errorf("the evidence has %d", n)
		}
		return nil
	})
}

func TestARequestApprovedAfterItsClientGaveUpIsSentOnce(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("X-Order", "41")
		w.Header().Set("Content-Encoding", "gzip")
		w.WriteHeader(http.StatusCreated)
		zipped := gzip.NewWriter(w)
		fmt.Fprintf(zipped, "bought %s", body)
		zipped.Close()
	}))
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	s.eachVersion(func(t *testing.T, s standIn) {
		before := app.secure.Count()
		ctx, giveUp := context.WithCancel(t.Context())
		defer giveUp()
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, app.url("/buy"), strings.NewReader("a lamp"))
		check(t, err)
		done := make(chan answer, 1)
		go func() { done <- answerFrom(s.client.Do(req)) }()
		id := s.awaitHold().GetId()
		giveUp()
		<-done
		s.client.CloseIdleConnections()
		s.holdWhere("abandoned", func(h *firebreakv1.Hold) bool {
			return h.GetId() == id && h.GetAbandoned() && h.GetState() == docket.Pending
		})
		contains(t, w.ok(t, "holds", "show", id), "has stopped waiting")
		equal(t, "requests before the approval", app.secure.Count(), before)

		w.ok(t, "holds", "approve", id)
		contains(t, strings.ToLower(w.ok(t, "holds", "response", id)), " 201", "x-order: 41\r\n", "\r\n\r\nbought a lamp")
		s.awaitEvent("http", func(e *firebreakv1.Event) bool {
			return e.GetExchange().GetHold() == id && e.GetExchange().GetStatus() == http.StatusCreated
		})
		s.mustWait("POST", app.url("/buy")) // A retry is a new question.
		equal(t, "requests", app.secure.Count(), before+1)
	})
}

func TestHoldsCanBeWatched(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	s.mustWait("POST", app.url("/over"))
	early := s.begin("POST", app.url("/early"), "first")
	s.awaitHold()

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	cmd := w.dev.Command(ctx, "holds", "watch", "-e", s.GetEngagement(), "--json")
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, w.Host.Do(cmd.Start))
	lines := json.NewDecoder(stdout)
	readUntil := func(path, state string, count, status int) string {
		t.Helper()
		for {
			var h struct {
				ID, State, URL, Request string
				Count, Status           int
			}
			check(t, lines.Decode(&h))
			if h.URL == app.url("/over") || h.Request == "" {
				t.Errorf("it printed %+v", h)
			}
			if h.URL == app.url(path) && h.State == state && h.Count == count && h.Status == status {
				return h.ID
			}
		}
	}
	id := readUntil("/early", "pending", 1, 0)
	like := s.begin("POST", app.url("/early"), "second")
	readUntil("/early", "pending", 2, 0)
	w.ok(t, "holds", "deny", id, "--note", "not now")
	readUntil("/early", "denied", 2, 0)
	(<-early).refused(t, "not now")
	(<-like).refused(t, "not now")

	late := s.begin("POST", app.url("/late"), "")
	w.ok(t, "holds", "approve", readUntil("/late", "pending", 1, 0))
	readUntil("/late", "approved", 1, http.StatusOK)
	(<-late).passed(t)
	check(t, cmd.Process.Signal(syscall.SIGINT))
	check(t, cmd.Wait())
	equal(t, "pending holds listed", w.ok(t, "holds", "list", "-e", s.GetEngagement(), "--json"), "")
	contains(t, w.ok(t, "holds", "list", "-e", s.GetEngagement(), "--all"), id+"  denied    2", app.url("/over"))
}

func TestHoldsAreCappedAndEndWithTheirSandbox(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	pending := func(want int) {
		t.Helper()
		eventually(t, func() error {
			if n := len(s.holds()); n != want {
				return fmt.Errorf("%d holds are pending, not %d", n, want)
			}
			return nil
		})
	}
	post := func(n int) func() answer {
		_, next := s.sendBytes(app.name+":80", fmt.Sprintf("POST /%d HTTP/1.1\r\nHost: %s\r\n\r\n", n, app.name))
		return next
	}
	for n := range docket.MaxPending {
		post(n)
	}
	pending(docket.MaxPending)
	post(docket.MaxPending)().refused(t, fmt.Sprint(docket.MaxPending))
	// A like request still joins, what needs no hold still passes, and an answer makes room.
	like := post(7)
	hold := s.holdOf(2)
	s.get(app.url("/")).passed(t)
	s.deny(hold)
	like().refusedBy(t, hold)
	post(docket.MaxPending)
	pending(docket.MaxPending)

	last := s.holds()[docket.MaxPending-1]
	s.Close()
	pending(0)
	equal(t, "holds that are kept", len(s.allHolds()), docket.MaxDecided)
	contains(t, w.cli(t, "holds", "approve", last.GetId()).stderr, last.GetId())
	equal(t, "requests", len(app.requests()), 1)

	w.ok(t, "engagement", "close", s.GetEngagement())
	equal(t, "holds after the close", len(s.allHolds()), 0)
	_, err := w.GetHold(t.Context(), last.GetId())
	wantCode(t, err, codes.NotFound, "no hold")
}

func TestGrantsStandInTheFile(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	const file = `
		scope: {include: [%s], exclude: ["https://%[1]s/search/private*"]}
		grants:
			- {match: "POST https://%[1]s/search*", count: %d}`
	s := w.standIn(t, file, app.name, 2)
	s.send("POST", app.url("/search/private"), "").refused(t, "excluded")
	s.eachVersion(func(t *testing.T, s standIn) { s.send("POST", app.url("/search"), "").passed(t) })
	equal(t, "holds", len(s.allHolds()), 0)

	s.update(file, app.name, 2) // This gives nothing back.
	done := s.begin("POST", app.url("/search"), "")
	s.awaitHold()
	s.update(file, app.name, 3)
	(<-done).passed(t)
	s.mustWait("POST", app.url("/search"))
	equal(t, "requests", len(app.requests()), 3)

	row := strings.Fields(strings.Split(w.ok(t, "grants", "list", "-e", s.GetEngagement()), "\n")[1])
	equal(t, "the grant", strings.Join(row[1:], " "), "3/3 never file POST "+app.url("/search*"))
	contains(t, w.cli(t, "grants", "revoke", row[0], "-e", s.GetEngagement()).stderr, "stands in the engagement file")
	s.awaitEvent("http", func(e *firebreakv1.Event) bool { return e.GetExchange().GetGrant() == row[0] })
}

func TestAHeldRequestCannotActOnATerminal(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.addr)
	const body = "\x1b[2J\rfake\nstate           approved\n\\n"
	request := fmt.Sprintf("POST /fake\u202e\u009b\xff\u0430 HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n%s", app.addr, len(body), body)
	s.sendBytes(app.addr+":80", request)
	hold := s.awaitHold()
	equal(t, "the request", string(hold.GetRequest()), request)
	id, name := hold.GetId(), s.GetEngagement()
	shown := w.ok(t, "holds", "show", id)
	contains(t, shown, `| POST /fake\u202e\u009b\xff\u0430 HTTP/1.1\r\n`+"\n", "\n"+`| \x1b[2J\rfake\n`+"\n"+`| state           approved\n`+"\n"+`| \\n`+"\n")
	for what, text := range map[string]string{
		"details": shown, "JSON": w.ok(t, "holds", "show", id, "--json"), "a list": w.ok(t, "holds", "list", "-e", name),
		"a wrong pattern": w.cli(t, "holds", "approve", id, "--match", "POST elsewhere.test").stderr,
		"an approval":     w.ok(t, "holds", "approve", id, "--count", "2"), "grants": w.ok(t, "grants", "list", "-e", name), "events": w.ok(t, "events", "-e", name),
	} {
		if !strings.Contains(text, "/fake") || regexp.MustCompile("[\x1b\u009b\u202e\r]|\nstate +approved").MatchString(text) {
			t.Errorf("%s: %q", what, text)
		}
	}
}

func TestPromise17AGrantsCountHoldsAcrossHostsAndRestarts(t *testing.T) {
	w := twoHosts(t)
	app, scheduler := w.site(t, nil), w.servicesIn(pki.Scheduler)[0]
	name := w.engagementFrom(t, "scope: {include: [%s, %s]}", app.name, scheduler.Machine.Addr)
	var s standIn
	const each, granted = 20, 25
	answers := make(chan answer, 2*each)
	for _, host := range []string{"host1", "host2"} {
		s = w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on(host)}).standIn()
		for range each {
			go func(s standIn) { answers <- s.send("POST", app.url("/search"), host) }(s)
		}
	}
	hold := s.holdOf(2 * each)
	if conn, err := s.DialContext(t.Context(), "tcp", scheduler.Config.Listen); err == nil {
		conn.Close()
		t.Error("a guest reached the API, which takes approvals")
	}

	restart := func() {
		scheduler.Kill()
		w.revive(t, scheduler)
	}
	restart()
	equal(t, "the hold is as it was", proto.Equal(s.awaitHold(), hold), true)
	equal(t, "requests and answers before the grant", app.secure.Count()+len(answers), 0)
	w.ok(t, "holds", "approve", hold.GetId(), "--count", fmt.Sprint(granted))
	for range granted {
		(<-answers).passed(t)
	}
	restart()
	rest := s.holdOf(2*each - granted)
	s.deny(rest)
	for range 2*each - granted {
		(<-answers).refusedBy(t, rest)
	}
	equal(t, "requests", app.secure.Count(), granted)
	contains(t, w.ok(t, "grants", "list", "-e", name), fmt.Sprintf(" %d/%[1]d ", granted))
}
