package test

import (
	"io"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// wantCut waits for a stream to end, with nothing more in it.
func wantCut(t *testing.T, stream io.Reader) {
	t.Helper()
	if rest, err := io.ReadAll(stream); len(rest) > 0 || isHang(err) {
		t.Fatalf("got %.200q, %v; want it cut", rest, err)
	}
}

func TestAnUpdateJudgesTheNextRequestOfAnOpenConnection(t *testing.T) {
	t.Parallel()
	w := shared(t)
	s := w.standIn(t, "scope: {}")
	s.denyEveryHold()
	s.eachVersion(func(t *testing.T, s standIn) {
		app := w.site(t, nil)
		// These never dial again by themselves.
		var ask func(method, path string) answer
		open := func() {
			if s.version == lab.HTTP2 {
				c := s.dialFramed("https", app.name)
				ask = func(method, path string) answer {
					return c.ask(":method", method, ":scheme", "https", ":path", path, ":authority", app.name)
				}
			} else {
				c := talkOn(s.dialWeb("https", app.name))
				ask = func(method, path string) answer {
					return c.ask(method + " " + path + " HTTP/1.1\r\nHost: " + app.name + "\r\n\r\n")
				}
			}
		}
		for _, c := range []struct {
			before, after string
			want          func(answer)
		}{
			{anythingGoes, "scope: {include: [%s]}", func(a answer) { s.heldAs(a, "POST") }},
			{anythingGoes, "scope: {include: [%s], exclude: ['https://%[1]s/buy']}", func(a answer) { a.denied(t, "excluded") }},
			{anythingGoes, "scope: {exclude: [%s]}", func(a answer) { a.stopped(t, "out of scope") }},
			{waysToAllow["model"], waysToAllow["tooling"], func(a answer) { s.heldAs(a, "POST") }},
			{waysToAllow["model"], "channels: {model: {hosts: [other.%s]}}", func(a answer) { a.stopped(t, "no longer listed") }},
		} {
			s.update(c.before, app.name)
			open()
			ask("POST", "/buy").passed(t)
			before := app.secure.Count()
			s.update(c.after, app.name)
			c.want(ask("POST", "/buy"))
			equal(t, "requests", app.secure.Count(), before)
		}

		s.update("scope: {include: [%s]}", app.name)
		open()
		ask("GET", "/").passed(t)
		s.update(anythingGoes, app.name)
		ask("POST", "/buy").passed(t)
	})
}

func TestAnUpdateCutsOnlyTheStreamsThatItForbids(t *testing.T) {
	t.Parallel()
	w := shared(t)
	next := make(ticker, 1)
	chat, feed, model := w.site(t, greetAndEcho), w.site(t, next), w.site(t, next)
	check(t, chat.ServeTCP(7, lab.Echo("")))
	const file = "scope: {include: [%s, %s], exclude: [%s]}\nchannels: {target: {mutating: %s, opaque: %[4]s}, model: {hosts: [%s]}}"
	s := w.standIn(t, file, chat.name, feed.name, "", "auto", model.name)
	kept, private, raw := s.openSocket("https", chat.name, "/public"), s.openSocket("https", chat.name, "/private"), s.dial(chat.name+":7")
	echoes(t, raw, "\x00 open")
	var feeds, completions []io.Reader
	for _, version := range httpVersions {
		s := s.over(t, version)
		a, b := s.subscribe(feed.url("/private")), s.subscribe(model.url("/"))
		defer a.Body.Close()
		defer b.Body.Close()
		feeds, completions = append(feeds, a.Body), append(completions, b.Body)
	}

	s.update(file, chat.name, feed.name, "'"+chat.url("/private")+"', '"+feed.url("/private")+"'", "auto", "other.test")
	for _, stream := range append(append(feeds, completions...), private) {
		wantCut(t, stream)
	}
	echoes(t, kept, "still here")
	echoes(t, raw, "\x00 still here")

	s.update(file, chat.name, feed.name, "", "deny", "other.test")
	wantCut(t, kept)
	wantCut(t, raw)
}

func TestAnUpdateSettlesAHeldRequest(t *testing.T) {
	t.Parallel()
	w := shared(t)
	w.standIn(t, "scope: {}").eachVersion(func(t *testing.T, s standIn) {
		app := w.site(t, nil)
		held := func() (<-chan answer, *firebreakv1.Hold) {
			s.update("scope: {include: [%s]}", app.name)
			done := s.begin("POST", app.url("/buy"), "item")
			return done, s.awaitHold()
		}
		withdrawn := func(hold *firebreakv1.Hold) {
			s.awaitEvent("hold.end", func(e *firebreakv1.Event) bool { return e.GetHold().GetId() == hold.GetId() })
			hold, err := w.GetHold(t.Context(), hold.GetId())
			check(t, err)
			equal(t, "the hold's state", hold.GetState(), firebreakv1.HoldState_HOLD_STATE_WITHDRAWN)
		}
		for _, file := range []string{"scope: {include: [%s], exclude: ['https://%[1]s/buy']}", "scope: {exclude: [%s]}"} {
			done, hold := held()
			s.update(file, app.name)
			// Too late, whether or not the call is taken.
			_, _ = w.Holds.ApproveHold(t.Context(), &firebreakv1.ApproveHoldRequest{Id: hold.GetId()})
			(<-done).stopped(t, file)
		}
		// The cut of the connection races the withdrawal of the hold. Whichever wins, it is a denial.
		for range 8 {
			done, _ := held()
			s.update("scope: {exclude: [%s]}", app.name)
			(<-done).stopped(t, "a request whose host is excluded")
		}
		toBuy := func(e *firebreakv1.Event) bool { return e.GetExchange().GetUrl() == app.url("/buy") }
		s.awaitEvent("http", toBuy)
		for _, e := range s.events("http") {
			if toBuy(e) {
				equal(t, "the verdict on a request that was never sent", e.GetVerdict(), "deny")
			}
		}
		equal(t, "requests", app.secure.Count(), 0)

		done, hold := held()
		s.update("scope: {include: [%s]}\nchannels: {target: {mutating: deny}}", app.name)
		(<-done).refused(t)
		withdrawn(hold)

		done, hold = held()
		s.update("scope: {include: [%s, other.test]}", app.name)
		equal(t, "the hold after an update that is not about it", s.awaitHold().GetId(), hold.GetId())
		equal(t, "requests", app.secure.Count(), 0)
		s.update(anythingGoes, app.name)
		(<-done).passed(t)
		withdrawn(hold)
		equal(t, "requests", app.secure.Count(), 1)
		equal(t, "the body", string(app.secure.Requests()[0].Body), "item")
	})
}

// Each of these carries requests that nobody reads, which the new terms no longer allow.
func TestAnUpdateCutsWhatItWouldNowHaveToRead(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	check(t, app.EchoUDP(443))
	s := w.standIn(t, "scope: {include: [%s]}\ntls: {passthrough: [%[1]s]}", app.name)
	post := "POST /buy HTTP/1.1\r\nHost: " + app.name + "\r\n\r\n"
	c := talkOn(s.dialWeb("https", app.name))
	c.ask(post).passed(t)
	s.update("scope: {include: [%s]}", app.name)
	c.ask(post).stopped(t, "once it is not listed for passthrough")
	equal(t, "requests", app.secure.Count(), 1)

	s.update("scope: {include: [%s], dedicated: [%[1]s]}\nchannels: {target: {mutating: auto}}", app.name)
	conn, err := s.DialContext(t.Context(), "udp", app.name+":443")
	check(t, err)
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	// Once QUIC has opened, its packets look like any others.
	const later = "\x40 encrypted"
	echoes(t, conn, quicInitial("\x00\x00\x00\x01"), later)
	s.update(anythingGoes, app.name)
	say(t, conn, later)
	if _, err := conn.Read(make([]byte, 64)); err == nil || isHang(err) {
		t.Errorf("QUIC to a name that is no longer dedicated: got %v", err)
	}
}
