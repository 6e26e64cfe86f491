package test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/smtp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

const listenerURL = "http://" + guestnet.ListenerName

// callbackPair returns stand-ins for a sandbox and a replica of a new engagement.
func (w *world) callbackPair(t *testing.T, more string) (sandbox, replica standIn) {
	t.Helper()
	set := w.declareReplicas(t, "%s", oneReplica+"\n"+more)
	sandbox = set.sandbox().standIn()
	set.await()
	return sandbox, set.replica("web.replica.test").standIn()
}

// A minted and a caught are a name and a callback, as a sandbox is given them.
type minted struct {
	ID, Host   string
	PublicHost string `json:"public_host"`
	Port       int
}

func (m minted) leased() string { return fmt.Sprint(m.Host, ":", m.Port) }

type caught struct {
	ID                                                                   uint64
	Protocol, Name, Host, Source, Summary, Request, Response, Connection string
	Port                                                                 int
	Bytes                                                                []byte `json:"request_base64"`
	Size                                                                 int    `json:"request_size"`
}

type caughtPage struct {
	Callbacks       []caught
	Cursor, Refused uint64
	More            bool
}

func decoded[T any](t *testing.T, a answer, status int) (value T) {
	t.Helper()
	if a.err != nil || a.status != status {
		t.Fatalf("got %v; want the status %d", a, status)
	}
	check(t, json.Unmarshal([]byte(a.body), &value))
	return value
}

func (a answer) fails(t *testing.T, status int, text string) {
	t.Helper()
	if a.err != nil || a.status != status || !strings.Contains(a.body, text) {
		t.Errorf("got %v; want the status %d and %q", a, status, text)
	}
}

func (s standIn) mint(query, response string) minted {
	s.t.Helper()
	return decoded[minted](s.t, s.send("POST", listenerURL+"/names"+query, response), http.StatusCreated)
}

func (s standIn) poll(format string, args ...any) caughtPage {
	s.t.Helper()
	return decoded[caughtPage](s.t, s.get(listenerURL+"/callbacks?"+fmt.Sprintf(format, args...)), http.StatusOK)
}

// caught waits until a name has had n callbacks of a protocol, and returns them all.
func (s standIn) caught(name minted, protocol string, n int) (all []caught) {
	s.t.Helper()
	for cursor := uint64(0); len(all) < n; {
		page := s.poll("name=%s&after=%d&wait=%s", name.ID, cursor, patience/2)
		if cursor = page.Cursor; len(page.Callbacks) == 0 {
			s.t.Fatalf("got %d %s callbacks, and want %d: %+v", len(all), protocol, n, s.poll(""))
		}
		all = append(all, slices.DeleteFunc(page.Callbacks, func(c caught) bool { return c.Protocol != protocol })...)
	}
	return all
}

// converse sends all of a text, and returns all that comes back.
func converse(t *testing.T, conn net.Conn, text string) string {
	t.Helper()
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, _ = io.WriteString(conn, text) // A refusal may come first.
	reply, _ := io.ReadAll(conn)
	return string(reply)
}

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

func dig(t *testing.T, dial dialer, network, server, name string, kind uint16) *dns.Msg {
	t.Helper()
	conn, err := dial(t.Context(), network, server)
	check(t, err)
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(dns.Fqdn(name), kind).SetEdns0(1232, false), &dns.Conn{Conn: conn})
	check(t, err)
	return reply
}

// sendMail returns the first refusal.
func sendMail(conn net.Conn, to, text string) error {
	client, err := smtp.NewClient(conn, "listener")
	if err != nil {
		return err
	}
	defer client.Close()
	if err := client.Mail("shop@shop.test"); err != nil {
		return err
	}
	if err := client.Rcpt(to); err != nil {
		return err
	}
	data, err := client.Data()
	if err != nil {
		return err
	}
	_, _ = io.WriteString(data, text) // Close says so too.
	return data.Close()
}

func TestTheListenerRecordsWhatAReplicaSends(t *testing.T) {
	w := shared(t)
	sandbox, replica := w.callbackPair(t, "")
	step := func(name string, f func(t *testing.T, sandbox, replica standIn, name minted)) {
		t.Run(name, func(t *testing.T) {
			s := sandbox.over(t, lab.HTTP1)
			f(t, s, replica.over(t, lab.HTTP1), s.mint("", ""))
		})
	}
	step("HTTP byte for byte", func(t *testing.T, sandbox, replica standIn, name minted) {
		first := "POST /one HTTP/1.1\r\nhOsT: data." + name.Host + "\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
		second := "GET /two HTTP/1.1\r\nHost: " + name.Host + "\r\nConnection: close\r\n\r\n"
		backwards := []byte(name.ID)
		slices.Reverse(backwards)
		equal(t, "answers", strings.Count(converse(t, replica.dial(name.Host+":8081"), first+second), string(backwards)), 2)
		got := sandbox.caught(name, "http", 2)
		equal(t, "the first", fmt.Sprint(got[0].Request, got[0].Host, got[0].Port, got[0].Source), fmt.Sprint(first, "data."+name.Host, 8081, "web.replica.test"))
		equal(t, "the second", got[1].Request, second)
		e := sandbox.awaitEvent("callback", func(e *firebreakv1.Event) bool { return e.GetCallback().GetId() == got[1].ID })
		equal(t, "its evidence", e.GetReplica()+e.GetChannel()+string(e.GetBodies()[0].GetData()), "web.replica.testlistener"+second)
	})
	step("HTTPS", func(t *testing.T, sandbox, replica standIn, name minted) {
		for _, version := range httpVersions {
			equal(t, "the version", replica.over(t, version).send("PUT", "https://"+name.Host+"/x?y", "body").proto, string(version))
		}
		for _, c := range sandbox.caught(name, "https", 2) {
			contains(t, c.Request, "PUT /x?y", "\r\n\r\nbody")
		}
	})
	step("by address", func(t *testing.T, sandbox, replica standIn, name minted) {
		replica.get(fmt.Sprintf("http://%s/%s/x", guestnet.Listener, name.ID)).passed(t)
		equal(t, "the name in the path", sandbox.caught(name, "http", 1)[0].Name, name.ID)
		cursor := sandbox.poll("").Cursor
		replica.get(fmt.Sprintf("http://%s/nameless", guestnet.Listener)).passed(t)
		equal(t, "one with no name", sandbox.poll("after=%d", cursor).Callbacks[0].Summary, "GET /nameless")
	})
	step("DNS", func(t *testing.T, sandbox, replica standIn, name minted) {
		sandbox.send("PUT", listenerURL+"/names/"+name.ID+"/response", `{"txt": "proof"}`).passed(t)
		for _, network := range []string{"udp", "tcp"} {
			contains(t, dig(t, replica.DialContext, network, replica.Resolver.String(), "secret."+name.Host, dns.TypeTXT).String(), `"proof"`)
		}
		equal(t, "the host", sandbox.caught(name, "dns", 2)[1].Host, "secret."+name.Host)
	})
	step("SMTP", func(t *testing.T, sandbox, replica standIn, name minted) {
		check(t, sendMail(replica.dial(name.Host+":25"), "user@"+name.Host, "Subject: reset\r\n\r\n.token\r\n"))
		contains(t, sandbox.caught(name, "smtp", 1)[0].Request, "MAIL FROM:<shop@shop.test>", "Subject: reset", "token")
		contains(t, fmt.Sprint(sendMail(replica.dial(name.Host+":587"), "user@shop.test", "")), "550", "relays no mail")
		contains(t, sandbox.caught(name, "smtp", 2)[1].Summary, "unfinished")
	})
	step("raw TCP", func(t *testing.T, sandbox, replica standIn, name minted) {
		sandbox.send("PUT", listenerURL+"/names/"+name.Host+"/response", `{"body_base64": "AP8="}`).passed(t)
		equal(t, "the answer", converse(t, replica.dial(name.Host+":389"), "\x30\x0c\xff"), "\x00\xff")
		equal(t, "the bytes", string(sandbox.caught(name, "tcp", 1)[0].Bytes), "\x30\x0c\xff")
	})
	step("a long request", func(t *testing.T, sandbox, replica standIn, name minted) {
		replica.send("POST", "http://"+name.Host, strings.Repeat("x", 1<<20)).passed(t)
		if c := sandbox.caught(name, "http", 1)[0]; len(c.Request) != 64<<10 || c.Size <= 1<<20 {
			t.Errorf("it kept %d bytes of %d", len(c.Request), c.Size)
		}
	})
	step("responses", func(t *testing.T, sandbox, replica standIn, name minted) {
		url := listenerURL + "/names/" + name.ID + "/response"
		sandbox.send("PUT", url, `{"status": 418, "headers": ["X-Mine: a"], "body": "short and stout", "delay": "10ms"}`).passed(t)
		for body, want := range map[string]string{
			`{"status": 101}`: "from 200 to 599", `{"delay": "31s"}`: "from 0 to 30s", `{"headers": ["A: b\r\nC: d"]}`: "one line",
			`{"headers": ["content-length: 1"]}`: "the listener's to set", `{"headers": ["Firebreak-Verdict: deny"]}`: "the listener's to set",
			`{"body": "` + strings.Repeat("x", 64<<10+1) + `"}`: "64 KiB", `{"txt": "` + strings.Repeat("x", 256) + `"}`: "255 bytes",
			`{"headers": [` + strings.Repeat(`"A: b",`, 32) + `"A: b"]}`: "32 headers", `{"stauts": 200}`: "stauts", `{} {}`: "more after",
		} {
			sandbox.send("PUT", url, body).fails(t, http.StatusBadRequest, want)
		}
		for _, version := range httpVersions {
			a := replica.over(t, version).get("https://" + name.Host)
			a.fails(t, http.StatusTeapot, "short and stout")
			equal(t, "its header", a.header.Get("X-Mine"), "a")
		}
		e := sandbox.awaitEvent("callback.respond", func(e *firebreakv1.Event) bool { return e.GetCallback().GetName() == name.ID })
		equal(t, "its evidence", e.GetSandbox()+string(e.GetBodies()[1].GetData()), sandbox.GetId()+"short and stout")
		equal(t, "deleting", sandbox.send("DELETE", listenerURL+"/names/"+name.ID, "").status, http.StatusNoContent)
		replica.get("http://" + name.Host).passed(t)
		sandbox.get(listenerURL+"/callbacks?name="+name.ID).fails(t, http.StatusNotFound, "no callback name")
	})
	step("waiting and streaming", func(t *testing.T, sandbox, replica standIn, name minted) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		waiting := sandbox.begin("GET", listenerURL+"/callbacks?wait=80&name="+name.ID, "")
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, listenerURL+"/callbacks?follow=true&name="+name.ID, nil)
		stream, err := sandbox.client.Do(req)
		check(t, err)
		defer stream.Body.Close()
		lines := bufio.NewScanner(stream.Body)
		for _, path := range []string{"/a", "/b"} {
			replica.get(fmt.Sprintf("http://%s%s/%s", guestnet.Listener, path, name.ID)).passed(t)
			lines.Scan()
			contains(t, lines.Text(), "GET "+path)
		}
		contains(t, decoded[caughtPage](t, <-waiting, http.StatusOK).Callbacks[0].Summary, "GET /a")
		first := sandbox.poll("name=%s&limit=1", name.ID)
		rest := sandbox.poll("name=%s&after=%d", name.ID, first.Cursor)
		equal(t, "the pages", fmt.Sprint(len(first.Callbacks), first.More, len(rest.Callbacks), rest.More), "1 true 1 false")
		for c, err := range w.FollowCallbacks(ctx, &firebreakv1.StreamCallbacksRequest{Engagement: sandbox.GetEngagement(), Name: name.Host, AfterId: first.Cursor}) {
			if check(t, err); strings.HasPrefix(c.GetSummary(), "GET /c") {
				break
			}
			contains(t, c.GetSummary(), "GET /b")
			replica.get(fmt.Sprintf("http://%s/c/%s", guestnet.Listener, name.ID)).passed(t)
		}
		for query, want := range map[string]string{"after=99999": "past the", "wait=301": "5m", "limit=1001": "1000", "cursor=1": "no parameter", "after=-1": "after must"} {
			sandbox.get(listenerURL+"/callbacks?"+query).fails(t, http.StatusBadRequest, want)
		}
	})
	step("each side keeps to its own", func(t *testing.T, sandbox, replica standIn, name minted) {
		sandbox.get("http://"+name.Host+"/forged").fails(t, http.StatusNotFound, "not callbacks")
		equal(t, "callbacks that a sandbox made", len(sandbox.poll("name=%s", name.ID).Callbacks), 0)
		equal(t, "what a replica reads", replica.get(listenerURL+"/callbacks").passed(t), "<html><head></head><body></body></html>")
		sandbox.send("POST", listenerURL+"/names", "", "Origin", "https://shop.test").fails(t, http.StatusForbidden, "a web page")
	})
	step("the CLI", func(t *testing.T, sandbox, replica standIn, _ minted) {
		e := sandbox.GetEngagement()
		host := w.ok(t, "callbacks", "mint", "-e", e, "--status", "404", "-H", "X-A: b, c", "--body-file", writeFile(t, "body", "from a file"))
		replica.send("POST", "http://"+host+"/cli", "\x1b[2J").fails(t, http.StatusNotFound, "from a file")
		lines := strings.Split(w.ok(t, "callbacks", "list", "-e", e, host), "\n")
		contains(t, w.ok(t, "callbacks", "show", "-e", e, strings.Fields(lines[len(lines)-1])[0]), "web.replica.test in main to "+host+":80 POST /cli", `\x1b[2J`, "X-A: b, c")
		contains(t, w.ok(t, "callbacks", "names", "-e", e), host, sandbox.GetId())
		contains(t, w.ok(t, "events", "-e", e, "--kind", "callback"), "POST /cli", "callback.mint")
		contains(t, w.cli(t, "callbacks", "show", "-e", e, "99999").stderr, "no callback 99999")
	})
	step("another engagement", func(t *testing.T, sandbox, replica standIn, name minted) {
		replica.get("http://" + name.Host + "/private").passed(t)
		other, otherReplica := w.callbackPair(t, "")
		for _, other := range []standIn{other, w.namesakeOf(t, sandbox.GetEngagement())} {
			for _, a := range []answer{
				other.get(listenerURL + "/callbacks?name=" + name.ID), other.send("PUT", listenerURL+"/names/"+name.ID+"/response", "{}"),
				other.send("DELETE", listenerURL+"/names/"+name.ID, ""),
			} {
				a.fails(t, http.StatusNotFound, "no callback name")
			}
			equal(t, "what it reads", len(other.poll("").Callbacks), 0)
			other.get(listenerURL+"/callbacks?after=1").fails(t, http.StatusBadRequest, "past the")
			_, err := other.w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: other.GetEngagement(), Name: name.Host})
			wantCode(t, err, codes.NotFound, "no callback name")
			equal(t, "what its operator reads", len(other.w.callbacksOf(t, other.GetEngagement()).GetCallbacks()), 0)
		}
		equal(t, "the control", sandbox.caught(name, "http", 1)[0].Summary, "GET /private")

		// Its replica's callback to that name stays with it, and gets nothing of the name's.
		sandbox.send("PUT", listenerURL+"/names/"+name.ID+"/response", `{"status": 500}`).passed(t)
		before := sandbox.poll("name=%s", name.ID).Cursor
		otherReplica.get("http://" + name.Host).passed(t)
		equal(t, "the first's cursor", sandbox.poll("name=%s", name.ID).Cursor, before)
		for _, c := range other.poll("").Callbacks {
			equal(t, "the name", c.Name, "")
		}
		sessionsKeepApart(t, sandbox, sandbox.forkTo(nil, 1)[0].standIn(), replica, other)
	})
}

// readUntil returns what has come by the time that it ends in a text.
func readUntil(t *testing.T, conn net.Conn, end string) {
	t.Helper()
	var got []byte
	for piece := make([]byte, 1); !strings.HasSuffix(string(got), end); got = append(got, piece...) {
		if _, err := io.ReadFull(conn, piece); err != nil {
			t.Fatalf("got %q and then %v; want %q", got, err, end)
		}
	}
}

func utter(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	check(t, err)
}

// joined proves that two connections are joined.
func joined(t *testing.T, sandbox, target net.Conn) {
	t.Helper()
	utter(t, sandbox, "whoami\n")
	readUntil(t, target, "whoami\n")
	utter(t, target, "shop\n")
	readUntil(t, sandbox, "shop\n")
}

// hungUp wants each connection to end, with nothing more on it.
func hungUp(t *testing.T, conns ...net.Conn) {
	t.Helper()
	for _, conn := range conns {
		if n, err := conn.Read(make([]byte, 1)); n > 0 || err == nil || strings.Contains(err.Error(), "timeout") {
			t.Errorf("the connection goes on: %d bytes, %v", n, err)
		}
	}
}

func TestASandboxAttachesToALeasedPort(t *testing.T) {
	w := shared(t)
	sandbox, replica := w.callbackPair(t, "")
	name := sandbox.mint("?port=4444", "")
	for query, want := range map[string]string{"?port=443": "cannot be leased", "?for=1h": "needs a port", "?port=any&for=25h": "24h", "?port=x": "port must"} {
		sandbox.send("POST", listenerURL+"/names"+query, "").fails(t, http.StatusBadRequest, want)
	}
	sandbox.send("POST", listenerURL+"/names?port=4444", "").fails(t, http.StatusConflict, "leased already")
	contains(t, converse(t, sandbox.dial(name.Host+":4445"), ""), "not leased")

	// The target first. What it says meanwhile is kept for the sandbox.
	target := replica.dial(name.leased())
	utter(t, target, "\x00$ ")
	opened := sandbox.caught(name, "tcp", 1)[0]
	attached := sandbox.dial(name.leased())
	readUntil(t, attached, "\x00$ ")
	joined(t, attached, target)
	check(t, attached.CloseWrite())
	hungUp(t, target)
	utter(t, target, "bye\n")
	target.Close()
	readUntil(t, attached, "bye\n")
	closed := sandbox.caught(name, "tcp", 2)[1]
	equal(t, "the transcript", fmt.Sprint(closed.Summary, closed.Connection, closed.Request, closed.Response), fmt.Sprint("closed", opened.Connection, "\x00$ shop\nbye\n", "whoami\n"))
	said := map[string]string{}
	for _, e := range sandbox.events("callback.data") {
		said[e.GetSandbox()] += string(e.GetBodies()[0].GetData())
	}
	equal(t, "the evidence", said[replica.GetId()]+said[sandbox.GetId()], closed.Request+closed.Response)

	// With nobody attached, what it sent is kept.
	target = replica.dial(name.leased())
	utter(t, target, "alone\n")
	check(t, target.CloseWrite())
	equal(t, "what it sent", sandbox.caught(name, "tcp", 4)[3].Request, "alone\n")

	// Two sandboxes at one port are each given a target, and never each other.
	fork := sandbox.forkTo(nil, 1)[0].standIn()
	first, second := sandbox.dial(name.leased()), fork.dial(name.leased())
	utter(t, first, "from the first\n")
	utter(t, second, "from the second\n")
	var heard []string
	for range 2 {
		target = replica.dial(name.leased())
		line, err := bufio.NewReader(target).ReadString('\n')
		check(t, err)
		heard = append(heard, line)
		target.Close()
	}
	slices.Sort(heard)
	equal(t, "what the targets heard", strings.Join(heard, ""), "from the first\nfrom the second\n")
	hungUp(t, first, second)
	forks := fork.mint("?port=any", "")
	contains(t, converse(t, sandbox.dial(forks.leased()), ""), "leased to another sandbox")
	sandbox.send("PUT", listenerURL+"/names/"+forks.ID+"/response", "{}").fails(t, http.StatusForbidden, "only the sandbox that minted")
	if listed := sandbox.get(listenerURL + "/names").passed(t); strings.Contains(listed, forks.ID) || !strings.Contains(listed, name.ID) {
		t.Errorf("its names: %s", listed)
	}

	// The channel's mode is for each end. An approval opens one name and port.
	sandbox.update("%s", oneReplica+"\nchannels: {listener: {opaque: manual}}")
	name = sandbox.mint("?port=any", "")
	target = replica.dial(name.leased())
	sandbox.approve(sandbox.awaitHold())
	sandbox.caught(name, "tcp", 1)
	attached = sandbox.dial(fmt.Sprint(guestnet.ListenerName, ":", name.Port))
	hold := sandbox.awaitHold()
	equal(t, "the hold's sandbox", hold.GetSandbox(), sandbox.GetId())
	sandbox.approve(hold)
	joined(t, attached, target)
	sandbox.update("%s", oneReplica+"\nchannels: {listener: deny}")
	hungUp(t, attached, target)

	sandbox.update("%s", oneReplica+"\nchannels: {listener: manual}")
	called := replica.begin("GET", "http://"+name.Host+"/held", "")
	hold = sandbox.awaitHold()
	equal(t, "whether a callback is stored before its approval", strings.Contains(fmt.Sprint(w.callbacksOf(t, sandbox.GetEngagement())), "/held"), false)
	sandbox.approve(hold)
	(<-called).passed(t)

	sandbox.update("%s", oneReplica)
	name = sandbox.mint("?port=any", "")
	attached, target = sandbox.dial(name.leased()), replica.dial(name.leased())
	joined(t, attached, target)
	_, err := w.CloseEngagement(t.Context(), sandbox.GetEngagement())
	check(t, err)
	hungUp(t, attached, target)
}

func TestEachBranchHasItsOwnCallbacks(t *testing.T) {
	w := shared(t)
	sandbox, replica := w.callbackPair(t, "")
	name := sandbox.mint("?port=any", "")
	req := forkOf(sandbox.GetId(), 1)
	req.WithReplicas = true
	fork := w.fork(t, req)[0].standIn()
	copied := fork.replicas().replica("web.replica.test").standIn()
	replica.get("http://" + name.Host + "/main").passed(t)
	copied.get("http://" + name.Host + "/branch").passed(t)
	equal(t, "the parent's", fmt.Sprint(len(sandbox.caught(name, "http", 1)), sandbox.caught(name, "http", 1)[0].Summary), "1GET /main")
	equal(t, "the fork's", fmt.Sprint(len(fork.caught(name, "http", 1)), fork.caught(name, "http", 1)[0].Summary), "1GET /branch")
	contains(t, w.ok(t, "callbacks", "list", "-e", sandbox.GetEngagement()), "GET /main", "GET /branch")

	older := replica.dial(name.leased())
	sandbox.caught(name, "tcp", 1)
	joined(t, fork.dial(name.leased()), copied.dial(name.leased()))
	joined(t, sandbox.dial(name.leased()), older)
}
