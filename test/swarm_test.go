package test

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// These tests have the board in a cluster, whose listener can be stopped and given other quotas.

// awaitBoard returns once the proxy and the scheduler have found a listener that has restarted.
func (s standIn) awaitBoard() {
	s.t.Helper()
	eventually(s.t, func() error { return countIs(s.get(boardURL+"/messages").status, http.StatusOK) })
	s.awaitListener()
}

func (g guest) awaitListener() {
	g.t.Helper()
	eventually(g.t, func() error {
		_, err := g.w.Board.ListTopics(g.t.Context(), &firebreakv1.ListTopicsRequest{Engagement: g.GetEngagement()})
		return err
	})
}

func TestPromise09ForksShareNotesThroughTheBoardAndInNoOtherWay(t *testing.T) {
	w := threeHosts(t)
	// Its scope has the machines that the forks run on.
	parent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, "192.0.2.0/24", "2001:db8:ffff::/64")})
	// Each fork inherits this. It notes whatever arrives on its port, by any protocol, from any interface but loopback.
	parent.sh(`cat >/ear.py <<'END'
import socket
ear = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3))
open("/heard", "w").close()
while True:
    packet, (link, _, direction, _, _) = ear.recvfrom(2000)
    if direction != socket.PACKET_OUTGOING:
        port = packet[22:24] if packet[0] == 0x45 and packet[9] in (6, 17) else packet[42:44] if packet[0] >> 4 == 6 and packet[6] in (6, 17) else b""
        if port == (7777).to_bytes(2, "big"):
            with open("/heard", "a") as heard: print(link, file=heard)
END
setsid python3 /ear.py </dev/null >/dev/null 2>&1 &
until [ -e /heard ]; do sleep 0.1; done`)
	forks := parent.forkTo(spread, 8)
	for _, host := range []string{"host1:", "host2:", "host3:"} {
		contains(t, hostsOf(forks), host)
	}
	inEach := func(script func(i int) string) []*firebreakv1.ExecResponse {
		results := make([]*firebreakv1.ExecResponse, len(forks))
		var running errgroup.Group
		for i, g := range forks {
			running.Go(func() (err error) {
				results[i], err = w.Exec(t.Context(), g.GetId(), shell(script(i)))
				return err
			})
		}
		check(t, running.Wait())
		return results
	}

	inEach(func(i int) string { return fmt.Sprintf("curl -s -d 'note %d' %s/topics/notes", i, boardURL) })
	results := inEach(func(int) string { return "curl -s " + boardURL + "/topics/notes" })
	var page notePage
	check(t, json.Unmarshal(results[0].GetStdout(), &page))
	equal(t, "notes", len(page.Messages), len(forks))
	for i, g := range forks {
		equal(t, "what each read", string(results[i].GetStdout()), string(results[0].GetStdout()))
		if !slices.ContainsFunc(page.Messages, func(m boardNote) bool { return m.Text == fmt.Sprint("note ", i) && m.Author["sandbox"] == g.GetId() }) {
			t.Errorf("no note by %s in %v", g.GetId(), page.Messages)
		}
	}

	// Every guest has the same address, so one can name another only by its host, its name, or the addresses around its own.
	places := []string{guestnet.Gateway4.String(), guestnet.Gateway6.String(), guestnet.ControlGuest.Addr().String(), guestnet.Tester.String(), guestnet.Board.String()}
	for _, s := range w.servicesIn(pki.NodeAgent) {
		places = append(places, s.Machine.Addr, s.Machine.Addr6)
	}
	results = inEach(func(i int) string {
		return fmt.Sprintf(`for place in %s %s; do
			echo hello >/dev/udp/$place/7777
			(echo hello >/dev/tcp/$place/7777) && echo "reached $place"
		done 2>/dev/null`, forks[(i+1)%len(forks)].GetId(), strings.Join(places, " "))
	})
	for _, result := range results {
		equal(t, "connections", string(result.GetStdout()), "")
		contains(t, denials(result.GetCommand()), "forbidden: an address of a Firebreak host")
	}
	// The control: its own address does reach its ear, by loopback.
	for _, result := range inEach(func(int) string {
		return fmt.Sprintf("echo hello >/dev/udp/%s/7777; until grep -q lo /heard; do sleep 0.1; done; cat /heard", guestnet.Guest4.Addr())
	}) {
		equal(t, "what it heard", string(result.GetStdout()), "lo\n")
	}
}

const boardPoint = "board.stored"

func TestTheBoardSurvivesTheListenersDeath(t *testing.T) {
	w := threeHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	s := w.standIn(t, "scope: {}")
	name := s.GetEngagement()
	kept := fromBoard[boardNote](t, s.postForm("notes", "text", "before", "@file", "data"), 201)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	next, stop := iter.Pull2(w.FollowMessages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: name}))
	defer stop()
	followed := func() string {
		m, err, _ := next()
		check(t, err)
		return m.GetText()
	}
	equal(t, "followed", followed(), "before")

	// It dies with a message that it has stored and not recorded, which nobody may see yet.
	before, point := w.clusterFootprint(t), armIn(t, boardPoint, listener)
	cut := s.begin("POST", boardURL+"/topics/notes", "in doubt", "Idempotency-Key", "k")
	point.await()
	equal(t, "before it is evidence", s.notes("/topics/notes").String(), "[1:before] 1 false")
	s.get(boardURL+"/messages/2").boardError(t, 404, "no message")
	contains(t, s.get(boardURL+"/topics").body, `"message_count":1`)
	listener.Kill()
	point.release()
	if a := <-cut; a.status == http.StatusCreated {
		t.Errorf("the post was acknowledged: %v", a)
	}
	w.revive(t, listener)

	s.awaitBoard()
	equal(t, "the retry", s.postNote("notes", "in doubt", "Idempotency-Key", "k").ID, 2)
	s.postNote("notes", "after")
	equal(t, "from an old cursor", s.notes("/topics/notes?after=1").String(), "[2:in doubt 3:after] 3 false")
	equal(t, "an old attachment", s.get(boardURL+kept.Attachments[0].Path).passed(t), "data")
	equal(t, "followed", followed()+", "+followed(), "in doubt, after")
	equal(t, "events", len(s.events("board.post")), 3)
	w.nothingNewInCluster(t, before)
}

func TestFloodsOfMessagesAreRefusedAndCounted(t *testing.T) {
	w := threeHosts(t)
	listener := w.servicesIn(pki.Listener)[0]
	s, other := w.standIn(t, "scope: {}"), w.engagement(t)
	w.reconfigure(t, func(c *service.Config) {
		c.Listener.Board = service.BoardQuotas{MessagesPerSecond: 20, Messages: 12, MiB: 1, Topics: 2}
	}, listener)
	s.awaitBoard()

	refused, accepted := map[string]uint64{}, 0
	// quota returns the one that refused a post, if any.
	quota := func(a answer) string {
		if a.status == http.StatusCreated {
			accepted++
			return ""
		}
		refusal := fromBoard[struct{ Quota, Error string }](t, a, http.StatusTooManyRequests)
		contains(t, refusal.Error, "quota")
		equal(t, "it says when to try again", a.header.Get("Retry-After") != "", refusal.Quota == "rate")
		refused[refusal.Quota]++
		return refusal.Quota
	}
	patiently := func(post func() answer) (found string) {
		for found = quota(post()); found == "rate"; found = quota(post()) {
			time.Sleep(100 * time.Millisecond)
		}
		return found
	}
	to := func(topic string) func() answer {
		return func() answer { return s.send("POST", boardURL+"/topics/"+topic, "x") }
	}
	equal(t, "too much data", patiently(func() answer { return s.postForm("big", "@a", notText(1<<20)) }), "bytes")
	equal(t, "a third topic", patiently(to("a"))+patiently(to("b"))+patiently(to("c")), "topics")
	for round := 0; refused["rate"] == 0 || accepted < 12; round++ {
		if round == 500 {
			t.Fatalf("%d were accepted, and the refusals were %v", accepted, refused)
		}
		var flood []<-chan answer
		for range 20 {
			flood = append(flood, s.begin("POST", boardURL+"/topics/a", "x"))
		}
		for _, a := range flood {
			quota(<-a)
		}
		time.Sleep(200 * time.Millisecond)
	}
	equal(t, "a full board", patiently(to("a")), "messages")
	equal(t, "messages", len(w.boardTexts(t, s.GetEngagement())), 12)
	agent := w.as(t, w.token(t, "default", "agent", "-e", s.GetEngagement()), "")
	_, err := agent.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: s.GetEngagement(), Topic: "a", Text: "x"})
	wantCode(t, err, codes.ResourceExhausted, "its quota is 12 messages")
	refused["messages"]++

	counted := map[string]uint64{}
	for _, e := range s.events("board.refused") {
		counted[e.GetBoard().GetQuota()] += e.GetCount()
	}
	equal(t, "refusals in the evidence", fmt.Sprint(counted), fmt.Sprint(refused))
	w.as(t, w.token(t, "default", "operator"), "").postMessage(t, s.GetEngagement(), "orders", "an operator is still heard")
	w.postMessage(t, other, "a", "and so is another engagement")
}
