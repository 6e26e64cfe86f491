package test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"
	_ "modernc.org/sqlite" // To look into the listener's file.

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const boardURL = "http://" + guestnet.BoardName

// A boardNote is a message as a sandbox sees it.
type boardNote struct {
	ID          uint64
	Topic, Text string
	Author      map[string]string
	Attachments []struct {
		Name, SHA256, Path string
		Size               int
	}
}

type notePage struct {
	Messages []boardNote
	Cursor   uint64
	More     bool
}

func (p notePage) String() string {
	var texts []string
	for _, m := range p.Messages {
		texts = append(texts, fmt.Sprint(m.ID, ":", m.Text))
	}
	return fmt.Sprint(texts, " ", p.Cursor, " ", p.More)
}

// fromBoard decodes an answer of the board's own.
func fromBoard[T any](t *testing.T, a answer, status int) (decoded T) {
	t.Helper()
	if a.err != nil || a.status != status || a.header.Get("Content-Type") != "application/json" {
		t.Fatalf("got %v; want %d from the board", a, status)
	}
	check(t, json.Unmarshal([]byte(a.body), &decoded))
	return decoded
}

func (a answer) boardError(t *testing.T, status int, about string) {
	t.Helper()
	contains(t, fromBoard[struct{ Error string }](t, a, status).Error, about)
}

func (s standIn) postNote(topic, text string, headers ...string) boardNote {
	s.t.Helper()
	return fromBoard[boardNote](s.t, s.send(http.MethodPost, boardURL+"/topics/"+topic, text, headers...), http.StatusCreated)
}

func (s standIn) notes(path string, headers ...string) notePage {
	s.t.Helper()
	return fromBoard[notePage](s.t, s.get(boardURL+path, headers...), http.StatusOK)
}

// postForm takes pairs of name and data. A name after "@" is a file's.
func (s standIn) postForm(topic string, pairs ...string) answer {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	for pair := range slices.Chunk(pairs, 2) {
		if name, isFile := strings.CutPrefix(pair[0], "@"); isFile {
			part, _ := form.CreateFormFile("file", name)
			_, _ = part.Write([]byte(pair[1]))
		} else {
			_ = form.WriteField(name, pair[1])
		}
	}
	form.Close()
	return s.send(http.MethodPost, boardURL+"/topics/"+topic, body.String(), "Content-Type", form.FormDataContentType())
}

func (w *world) postMessage(t *testing.T, engagement, topic, text string, attachments ...*firebreakv1.BoardAttachment) *firebreakv1.BoardMessage {
	t.Helper()
	m, err := w.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: engagement, Topic: topic, Text: text, Attachments: attachments})
	check(t, err)
	return m
}

func (w *world) boardTexts(t *testing.T, engagement string) (texts []string) {
	t.Helper()
	for m, err := range w.Messages(t.Context(), &firebreakv1.ReadMessagesRequest{Engagement: engagement}) {
		check(t, err)
		texts = append(texts, m.GetText())
	}
	return texts
}

func notText(size int64) string {
	data, _ := io.ReadAll(noise(size))
	return string(data)
}

func TestTheBoardByHTTP(t *testing.T) {
	w := shared(t)
	s := w.standIn(t, "scope: {}")
	contains(t, s.get(boardURL).passed(t), "POST /topics/TOPIC")
	equal(t, "an empty board", s.get(boardURL+"/messages").body, `{"cursor":0,"messages":[],"more":false}`+"\n")

	t.Run("TopicsAndCursors", func(t *testing.T) {
		s := s.over(t, lab.HTTP1)
		for i, topic := range []string{"recon", "creds", "recon", "recon"} {
			equal(t, "the id", s.postNote(topic, fmt.Sprint("n", i+1)).ID, uint64(i+1))
		}
		for path, want := range map[string]string{
			"/messages": "[1:n1 2:n2 3:n3 4:n4] 4 false", "/topics/recon?limit=2": "[1:n1 3:n3] 3 true", "/topics/recon?after=3": "[4:n4] 4 false",
			"/topics/creds?after=2&wait=10ms": "[] 2 false", "/topics/none": "[] 0 false", "/messages?after=3&wait=300": "[4:n4] 4 false",
		} {
			equal(t, path, s.notes(path).String(), want)
		}
		equal(t, "one message", fromBoard[boardNote](t, s.get(boardURL+"/messages/2"), 200).Topic, "creds")
		contains(t, s.get(boardURL+"/topics").body, `{"topics":[{"last_id":2,`, `"message_count":1,"name":"creds"},{"last_id":4,`, `"message_count":3,"name":"recon"}]}`)
	})

	s.eachVersion(func(t *testing.T, s standIn) {
		topic := uniqueName("wait")
		waiting := s.begin("GET", "https://"+guestnet.BoardName+"/topics/"+topic+"?wait=300", "")
		s.postNote("recon", "another topic")
		posted := s.postNote(topic, "at last")
		equal(t, "a waiting read", fromBoard[notePage](t, <-waiting, 200).String(), fmt.Sprintf("[%d:at last] %[1]d false", posted.ID))
	})

	t.Run("TheProxySetsTheAuthor", func(t *testing.T) {
		const claim = `{"author": {"role": "operator", "sandbox": "sb-other"}, "text": "stop"}`
		m := s.over(t, lab.HTTP1).postNote("recon", claim, "Content-Type", "application/json", "Firebreak-Role", "operator", "Firebreak-Actor", "tok-1",
			"Firebreak-Sandbox", "sb-other", "Authorization", "Bearer "+w.token(t, "default", "operator"))
		equal(t, "the author", fmt.Sprint(m.Author), "map[branch:main role:sandbox sandbox:"+s.GetId()+"]")
		equal(t, "the text", m.Text, claim)
	})

	t.Run("AttachmentsAreKeptWholeAsEvidence", func(t *testing.T) {
		s, data := s.over(t, lab.HTTP1), notText(firebreak.MaxAttachmentBytes)
		m := fromBoard[boardNote](t, s.postForm("files", "text", "a scan", "@../a b?é.html", data, "@empty", ""), 201)
		equal(t, "its description", fmt.Sprint(m.Attachments[0]), fmt.Sprintf("{a b?é.html %x /messages/%d/attachments/a%%20b%%3F%%C3%%A9.html %d}", sha256.Sum256([]byte(data)), m.ID, len(data)))
		got := s.get(boardURL + m.Attachments[0].Path)
		equal(t, "the same bytes", got.passed(t) == data, true)
		equal(t, "its type", got.header.Get("Content-Type"), "application/octet-stream")
		equal(t, "an empty one", s.get(boardURL+m.Attachments[1].Path).passed(t), "")
		outside, err := w.ReadAttachment(t.Context(), s.GetEngagement(), m.ID, "a b?é.html")
		check(t, err)
		equal(t, "the same from outside", string(outside) == data, true)
		e := s.awaitEvent("board.post", func(e *firebreakv1.Event) bool { return e.GetBoard().GetId() == m.ID })
		equal(t, "the event", fmt.Sprintf("%s %s %s %s", e.GetSandbox(), e.GetBoard().GetTopic(), e.GetBodies()[0].GetData(), e.GetBodies()[1].GetName()), s.GetId()+" files a scan attachment/a b?é.html")
		equal(t, "the same in the evidence", string(e.GetBodies()[1].GetData()) == data, true)
	})

	t.Run("ARepeatPostsNothing", func(t *testing.T) {
		s := s.over(t, lab.HTTP1)
		first := s.postNote("once", "a", "Idempotency-Key", "k")
		equal(t, "the repeat", s.postNote("once", "a", "Idempotency-Key", "k").ID, first.ID)
		s.send("POST", boardURL+"/topics/once", "b", "Idempotency-Key", "k").boardError(t, 409, "use a new id")
		other, err := w.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: s.GetEngagement(), Topic: "once", Text: "a", RequestId: "k"})
		check(t, err)
		equal(t, "another author's", other.GetId(), first.ID+1)
	})

	t.Run("MistakesPostNothing", func(t *testing.T) {
		s, before := s.over(t, lab.HTTP1), len(w.boardTexts(t, s.GetEngagement()))
		for path, about := range map[string]string{
			"/messages?after=-1": "whole number", "/messages?after=9999": "not from this board", "/messages?after=1&after=2": "given once", "/messages?limit=1001": "at most 1000",
			"/messages?wait=301": "0 to 300", "/messages?wait=soon": "such as 30", "/messages?cursor=1": "not after, limit or wait", "/topics/a%27%20OR%201=1": "lower-case",
		} {
			s.get(boardURL+path).boardError(t, 400, about)
		}
		for _, path := range []string{"/messages/0", "/messages/9999", "/messages/x", "/messages/1/attachments/..%2Fboard.db"} {
			s.get(boardURL+path).boardError(t, 404, "no ")
		}
		post := func(path, body string, headers ...string) answer {
			return s.send("POST", boardURL+path, body, headers...)
		}
		post("/topics/a", "").boardError(t, 400, "needs text")
		post("/topics/a", "\xff").boardError(t, 400, "UTF-8")
		post("/topics/"+strings.Repeat("a", 65), "x").boardError(t, 400, "1 to 64")
		post("/topics/a?author=operator", "x").boardError(t, 400, "no query")
		post("/topics/a", "x", "Content-Encoding", "gzip").boardError(t, 400, "Content-Encoding")
		post("/topics/a", "x", "Origin", "https://app.shop.test").boardError(t, 403, "web page")
		post("/topics/a", "--b\r\nContent-Disposition: form-data; name=text\r\n\r\ncut sh", "Content-Type", "multipart/form-data; boundary=b").boardError(t, 400, "cannot be read")
		post("/topics/a", strings.Repeat("x", 64<<10+1)).boardError(t, 413, "64 KiB")
		s.postForm("a", "text", "x", "author", "operator").boardError(t, 400, `"author"`)
		s.postForm("a", "@a", "1", "@a", "2").boardError(t, 400, "two attachments")
		s.postForm("a", "@a\u202eb", "1").boardError(t, 400, "control character")
		s.postForm("a", "@a", notText(firebreak.MaxAttachmentBytes), "@b", "1").boardError(t, 413, "2 MiB")
		s.postForm("a", slices.Repeat([]string{"@a", ""}, 17)...).boardError(t, 413, "16 attachments")
		s.send("DELETE", boardURL+"/messages/1", "").boardError(t, 404, "has no DELETE")
		equal(t, "messages", len(w.boardTexts(t, s.GetEngagement())), before)
	})

	t.Run("TheChannelsModeHolds", func(t *testing.T) {
		s := s.over(t, lab.HTTP1)
		s.update("channels: {board: {mutating: manual}}")
		waiting := s.begin("POST", boardURL+"/topics/held", "may I")
		hold := s.awaitHold()
		equal(t, "while it is held", hold.GetChannel()+" "+s.notes("/topics/held").String(), "board [] 0 false")
		s.approve(hold)
		equal(t, "once approved", fromBoard[boardNote](t, <-waiting, 201).Text, "may I")
		s.update("channels: {board: deny}")
		if a := s.over(t, lab.HTTP1).get("http://" + guestnet.Board.String() + "/messages"); a.status == http.StatusOK {
			t.Errorf("a denied board answered: %v", a)
		}
	})
}

func TestMessagesHaveOneOrderAndEachIsEvidence(t *testing.T) {
	w := shared(t)
	const posters, each = 8, 25
	g := guest{&firebreakv1.Sandbox{Engagement: w.engagement(t)}, t, w}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var posting sync.WaitGroup
	defer posting.Wait()
	for p := range posters {
		posting.Go(func() {
			for i := range each {
				// Long enough for pages to end by their size.
				text := fmt.Sprintf("%d %d %s", p, i, strings.Repeat("x", 8<<10))
				if _, err := w.PostMessage(ctx, &firebreakv1.PostMessageRequest{Engagement: g.GetEngagement(), Topic: fmt.Sprint("t", p%2), Text: text}); err != nil {
					t.Error(err)
				}
			}
		})
	}
	var followed []string
	var next [posters]int
	for m, err := range w.FollowMessages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: g.GetEngagement()}) {
		check(t, err)
		var p, i int
		_, err = fmt.Sscan(m.GetText(), &p, &i)
		check(t, err)
		followed = append(followed, m.GetText())
		equal(t, "its id", m.GetId(), uint64(len(followed)))
		equal(t, "its place among its poster's", i, next[p])
		if next[p]++; len(followed) == posters*each {
			break
		}
	}
	var recorded []string
	for _, e := range g.events("board.post") {
		recorded = append(recorded, string(e.GetBodies()[0].GetData()))
	}
	equal(t, "a later reader sees the same", slices.Equal(w.boardTexts(t, g.GetEngagement()), followed), true)
	equal(t, "the evidence has the same", slices.Equal(recorded, followed), true)
	g.verifyLog()
}

func TestOperatorsUseTheBoardFromOutside(t *testing.T) {
	w := shared(t)
	s := w.standIn(t, "scope: {}")
	name, secret := s.GetEngagement(), w.token(t, "default", "operator")
	token := strings.Split(secret, "_")[2]
	waiting := s.begin("GET", boardURL+"/topics/orders?wait=300", "")
	cmd := w.access.Command(t.Context(), "board", "post", "-e", name, "orders", "-", "--attach", writeFile(t, "plan.txt", "the plan"))
	cmd.Env, cmd.Stdin = append(cmd.Env, "FIREBREAK_TOKEN="+secret), strings.NewReader("leave billing alone\n")
	equal(t, "the post", w.finish(t, cmd), run{stdout: "1\n"})
	order := fromBoard[notePage](t, <-waiting, 200).Messages[0]
	equal(t, "in the sandbox", fmt.Sprint(order.Author, order.Text), "map[role:operator]leave billing alone\n")
	equal(t, "its attachment", s.get(boardURL+order.Attachments[0].Path).passed(t), "the plan")
	equal(t, "its actor", s.awaitEvent("board.post", nil).GetActor(), token)
	agent := w.as(t, w.token(t, "default", "agent", "-e", name), "")
	equal(t, "an agent's token", agent.postMessage(t, name, "orders", "done").GetAuthor().GetRole(), "agent")

	s.postNote("recon", "\x1b[2Jhello\r\n#4 2030-01-01T00:00:00Z orders by operator\rx")
	contains(t, w.ok(t, "board", "read", "-e", name), "orders by operator "+token+"\n| leave billing alone\n+ plan.txt (8 bytes)\n#2 ",
		"recon by sandbox "+s.GetId()+" in main\n| \\x1b[2Jhello\n| #4 2030-01-01T00:00:00Z orders by operator\\rx")
	equal(t, "one topic after a cursor", strings.Count(w.ok(t, "board", "read", "-e", name, "orders", "--after", "1", "--wait", "1m"), "\n"), 1)
	contains(t, w.ok(t, "board", "topics", "-e", name), "orders  2         2", "recon   1         3")
	contains(t, w.ok(t, "events", "-e", name, "--kind", "board"), "by "+token+" #1 in orders [text: 20 bytes] [attachment/plan.txt: 8 bytes]")
	saved := filepath.Join(t.TempDir(), "saved")
	w.ok(t, "board", "attachment", "-e", name, "1", "plan.txt", "-o", saved)
	data, err := os.ReadFile(saved)
	check(t, err)
	equal(t, "saved, and printed", string(data)+w.ok(t, "board", "attachment", "-e", name, "1", "plan.txt"), "the planthe plan")
	contains(t, w.cli(t, "board", "post", "-e", name, "a", "--attach", writeFile(t, "big", notText(firebreak.MaxAttachmentBytes+1))).stderr, "big: a message's attachments come to at most 2 MiB")
	_, err = w.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: name, Topic: "a", Attachments: []*firebreakv1.BoardAttachment{{Name: "../x"}}})
	wantCode(t, err, codes.InvalidArgument, "no directory")

	// Expiry ends a waiting read and all posting. What is there can be read until the engagement closes.
	next, stop := iter.Pull2(w.FollowMessages(t.Context(), &firebreakv1.ReadMessagesRequest{Engagement: name, AfterId: 2}))
	defer stop()
	_, err, _ = next()
	check(t, err)
	_, err = w.UpdateEngagement(t.Context(), "e.yaml", engagementFile(name, "1s"))
	check(t, err)
	_, err, _ = next()
	wantCode(t, err, codes.FailedPrecondition, "has expired")
	contains(t, w.cli(t, "board", "post", "-e", name, "orders", "late").stderr, "has expired")
	equal(t, "messages after expiry", len(w.boardTexts(t, name)), 3)
	s.Close()
	w.ok(t, "engagement", "close", name)
	contains(t, w.cli(t, "board", "read", "-e", name).stderr, "is closed")
	equal(t, "messages in the sealed log", len(s.events("board.post")), 3)
	db, err := sql.Open("sqlite", "file:"+w.config(t, "listener").Dir+"/board.db?mode=ro")
	check(t, err)
	defer db.Close()
	eventually(t, func() error {
		var boards int
		check(t, db.QueryRowContext(t.Context(), "SELECT count(*) FROM boards WHERE engagement = ?", name).Scan(&boards))
		return countIs(boards, 0)
	})
}

// namesakeOf stands in for a sandbox in another tenant's engagement of the same name.
func (w *world) namesakeOf(t *testing.T, name string) standIn {
	t.Helper()
	foreign := w.as(t, w.token(t, w.ok(t, "tenant", "create", uniqueName("acme")), "admin"), "")
	_, err := foreign.CreateEngagement(t.Context(), "e.yaml", engagementFile(name, "1h"))
	check(t, err)
	return foreign.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name}).standIn()
}

func TestNoEngagementReadsAnothersBoard(t *testing.T) {
	w := shared(t)
	owner, neighbour := w.standIn(t, "scope: {}"), w.standIn(t, "scope: {}")
	name := owner.GetEngagement()
	namesake := w.namesakeOf(t, name)

	owner.postNote("loot", "private 1")
	secret := fromBoard[boardNote](t, owner.postForm("loot", "text", "private 2", "@key", "private 3"), 201)
	equal(t, "the control", owner.get(boardURL+secret.Attachments[0].Path).passed(t), "private 3")
	for _, s := range []standIn{neighbour, namesake} {
		claims := []string{"Host", name + "." + guestnet.BoardName, "Firebreak-Tenant", "default", "Firebreak-Engagement", name}
		equal(t, "its topic", s.notes("/topics/loot", claims...).String(), "[] 0 false")
		equal(t, "its topics", s.get(boardURL+"/topics").body, `{"topics":[]}`+"\n")
		s.get(boardURL+"/messages?after=1").boardError(t, 400, "not from this board")
		s.get(boardURL+"/messages?engagement="+name).boardError(t, 400, "engagement")
		s.get(boardURL+"/messages/2").boardError(t, 404, "no message")
		// The same again, once the same ids are its own.
		s.postNote("loot", "a")
		s.postNote("loot", "b")
		equal(t, "after the same cursor", s.notes("/topics/loot?after=1").String(), "[2:b] 2 false")
		s.get(boardURL+secret.Attachments[0].Path).boardError(t, 404, "no attachment")
		_, err := s.w.ReadAttachment(t.Context(), s.GetEngagement(), secret.ID, "key")
		wantCode(t, err, codes.NotFound, "no attachment")
		equal(t, "from outside", fmt.Sprint(s.w.boardTexts(t, s.GetEngagement())), "[a b]")
	}
	_, err := w.as(t, w.token(t, "default", "agent", "-e", neighbour.GetEngagement()), "").Board.ReadMessages(t.Context(),
		&firebreakv1.ReadMessagesRequest{Engagement: name, AfterId: 1, Wait: durationpb.New(time.Second)})
	wantCode(t, err, codes.NotFound, "no engagement")
	equal(t, "the owner's", fmt.Sprint(w.boardTexts(t, name)), "[private 1 private 2]")
}

func TestAGuestReadsItsOwnScopeAndHoldsAndNothingElse(t *testing.T) {
	w := shared(t)
	app, secret := w.site(t, nil), w.newSecret(t, "")
	first := w.standIn(t, `
		authorized_by: private
		scope: {include: [%s], exclude: ["https://%[1]s/admin/*"]}
		channels: {model: {hosts: [private.test]}}
		credentials: [{name: private, host: %[1]s, as: bearer, secret: %s}]
		grants: [{match: "PUT https://%[1]s/private"}]`, app.name, secret.name)
	second := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: first.GetEngagement()}).standIn()
	shown := fromBoard[map[string]any](t, first.get(boardURL+"/scope"), 200)
	_, err := time.Parse(time.RFC3339, fmt.Sprint(shown["expire_time"]))
	check(t, err)
	delete(shown, "expire_time")
	equal(t, "its scope", fmt.Sprint(shown), fmt.Sprintf("map[branch:main engagement:%s exclude:[https://%s/admin/*] include:[%[2]s] replicas:[] sandbox:%s]", first.GetEngagement(), app.name, first.GetId()))

	holds := func(s standIn) (text string) {
		for _, h := range fromBoard[struct{ Holds []map[string]any }](t, s.get(boardURL+"/holds"), 200).Holds {
			delete(h, "create_time")
			delete(h, "expire_time")
			for _, key := range slices.Sorted(maps.Keys(h)) {
				text += fmt.Sprintf("%s=%v ", key, h[key])
			}
		}
		return text
	}
	waiting := first.begin("POST", app.url("/cart?private"), "private")
	hold := first.awaitHold()
	want := func(more string) string {
		return fmt.Sprintf("channel=target id=%s method=POST %s url=%s ", hold.GetId(), more, app.url("/cart"))
	}
	equal(t, "its hold", holds(first), want("shown=true state=pending"))
	equal(t, "another sandbox's view", holds(second), "")
	second.get(boardURL+"/holds/"+hold.GetId()).boardError(t, 404, "no hold")
	for _, method := range []string{"POST", "PUT", "DELETE"} {
		first.send(method, boardURL+"/holds/"+hold.GetId(), `{"state": "approved"}`).boardError(t, 404, "has no "+method)
	}
	for _, path := range []string{"/events", "/grants", "/engagements", "/secrets", "/sandboxes", "/debug/pprof/", "/holds/" + hold.GetId() + "/request"} {
		first.get(boardURL+path).boardError(t, 404, "has no GET")
	}

	// A like request waits in the same hold, which is then its sandbox's too.
	joined := second.begin("POST", app.url("/cart"), "")
	first.holdOf(2)
	equal(t, "a hold that it has joined", holds(second), want("shown=false state=pending"))
	w.ok(t, "holds", "deny", hold.GetId(), "--note", "no")
	(<-waiting).refused(t)
	(<-joined).refused(t)
	equal(t, "once denied", holds(first), want("note=no shown=true state=denied"))

	waiting = first.begin("POST", app.url("/pay"), "")
	hold = first.awaitHold()
	w.ok(t, "holds", "approve", hold.GetId(), "--note", "private")
	(<-waiting).passed(t)
	if a := first.get(boardURL + "/holds/" + hold.GetId()); !strings.Contains(a.body, `"state":"approved"`) || strings.Contains(a.body, "private") {
		t.Errorf("once approved: %v", a)
	}
}
