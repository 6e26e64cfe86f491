package test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// keptBytes is how much of a body the evidence has, as docs/evidence.md says.
const keptBytes = 64 << 10

func noiseText(t *testing.T, size int64) string {
	t.Helper()
	data, err := io.ReadAll(noise(size))
	check(t, err)
	return string(data)
}

func bodyNamed(e *firebreakv1.Event, name string) *firebreakv1.Body {
	for _, body := range e.GetBodies() {
		if body.GetName() == name {
			return body
		}
	}
	return nil
}

// hasWhole wants the start of some content in an event, with the size and hash of all of it.
func hasWhole(t *testing.T, e *firebreakv1.Event, name, whole string) {
	t.Helper()
	body := bodyNamed(e, name)
	equal(t, "the whole "+name, fmt.Sprint(body.GetSize(), " ", body.GetSha256()), fmt.Sprint(len(whole), " ", hashOf(t, strings.NewReader(whole))))
	equal(t, "whether the start of "+name+" is kept", string(body.GetData()) == whole[:min(len(whole), keptBytes)], true)
}

func (g guest) awaitExchange(url string) *firebreakv1.Event {
	g.t.Helper()
	return g.awaitEvent("http", func(e *firebreakv1.Event) bool { return e.GetKind() == "http" && e.GetExchange().GetUrl() == url })
}

func TestEachRequestAndResponseIsInTheEvidence(t *testing.T) {
	t.Parallel()
	w := shared(t)
	upload, download := noiseText(t, 200_000), "the download:"+noiseText(t, 300_000)
	arrived, proceed := make(chan struct{}), make(chan struct{})
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case arrived <- struct{}{}:
			<-proceed
		case <-t.Context().Done():
		}
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Trailer", "X-Sum")
		fmt.Fprint(w, download)
		w.Header().Set("X-Sum", "7")
	}))
	check(t, app.ServeTCP(7, lab.Echo("greeting\n")))
	s := w.standIn(t, "scope: {include: [%s]}\nchannels: {target: {mutating: auto}}", app.name)

	s.eachVersion(func(t *testing.T, s standIn) {
		url := app.url("/files?by=" + filepath.Base(t.Name()))
		done := s.begin("PUT", url, upload, "X-Note", "from the guest")
		select {
		case <-arrived:
		case a := <-done:
			t.Fatalf("it never arrived: %v", a)
		}
		begun := s.events("http.request")
		proceed <- struct{}{}
		a := <-done
		equal(t, "whether the download is whole", a.passed(t) == download, true)

		e := s.awaitExchange(url)
		x := e.GetExchange()
		if !slices.ContainsFunc(begun, func(e *firebreakv1.Event) bool { return e.GetExchange().GetId() == x.GetId() }) {
			t.Error("the target had the request before the log did")
		}
		equal(t, "the exchange", fmt.Sprintln(x.GetMethod(), x.GetVersion(), x.GetStatus(), x.GetMutating(), e.GetVerdict(), e.GetChannel(), e.GetDestination(), e.GetSandbox(), e.GetPolicyVersion(), e.GetWitness()),
			fmt.Sprintln("PUT", a.proto, 200, true, "allow", "target", app.addr+":443", s.GetId(), 1, firebreakv1.Witness_WITNESS_HOST))
		hasWhole(t, e, "request_body", upload)
		hasWhole(t, e, "response_body", download)
		for name, want := range map[string]string{"request_head": "x-note: from the guest\r\n", "response_head": " 200", "response_trailer": "x-sum: 7"} {
			contains(t, strings.ToLower(string(bodyNamed(e, name).GetData())), want)
		}
	})

	conn := s.dial(app.name + ":7")
	fmt.Fprint(conn, "\x00\x01raw")
	check(t, conn.CloseWrite())
	_, err := io.Copy(io.Discard, conn)
	check(t, err)
	stream := s.awaitEvent("stream", nil)
	hasWhole(t, stream, "sent", "\x00\x01raw")
	hasWhole(t, stream, "received", "greeting\n\x00\x01raw")

	contains(t, w.ok(t, "events", "-e", s.GetEngagement()), "http              allow target PUT "+app.url("/files?by=HTTP1.1")+" 200 in ",
		"[request_body: 200000 bytes] [response_body: 300013 bytes]", app.addr+":443 as "+app.name, "allow target opaque "+app.addr+":7", "[sent: 5 bytes] [received: 14 bytes]")
	blobs, _ := filepath.Glob(filepath.Join(w.config(t, "monitor").Dir, "blobs/default", s.GetEngagement(), "*"))
	equal(t, "whether the blob store has the response", slices.ContainsFunc(blobs, func(path string) bool {
		data, _ := os.ReadFile(path)
		return bytes.Contains(data, []byte(download[:keptBytes]))
	}), true)
	s.Close()
	s.verifyLog()
}

func TestExchangesAreExportedAsHAR(t *testing.T) {
	t.Parallel()
	w := shared(t)
	page, image := strings.Repeat("<p>é</p>", 50), noiseText(t, 100_000)
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path == "/image" {
			fmt.Fprint(w, image)
			return
		}
		w.Header().Set("Content-Encoding", "gzip")
		zipped := gzip.NewWriter(w)
		fmt.Fprint(zipped, page)
		zipped.Close()
	}))
	s := w.standIn(t, "scope: {include: [%s], exclude: [%q]}\nchannels: {target: {mutating: auto}}", app.name, app.url("/admin*"))
	s.send("POST", app.url("/page?q=a+b"), "user=alice", "Cookie", "session=1", "Accept-Encoding", "gzip").passed(t)
	s.awaitExchange(app.url("/page?q=a+b"))
	s.over(t, lab.HTTP2).get(app.url("/image")).passed(t)
	s.awaitExchange(app.url("/image"))
	s.get(app.url("/admin")).refused(t)
	s.awaitExchange(app.url("/admin"))

	path := filepath.Join(t.TempDir(), "shop.har")
	contains(t, w.ok(t, "evidence", "har", "-e", s.GetEngagement(), "-o", path, "--json"), `"requests":3,"gaps":0`)
	text, err := os.ReadFile(path)
	check(t, err)
	equal(t, "standard output", w.ok(t, "evidence", "har", "-e", s.GetEngagement())+"\n", string(text))
	type pairs []struct{ Name, Value string }
	var archive struct {
		Log struct {
			Entries [3]struct {
				Comment string
				Request struct {
					Method, URL, HTTPVersion string
					QueryString, Cookies     pairs
					PostData                 struct{ Text string }
				}
				Response struct {
					Status, BodySize int
					Content          struct {
						Text, Encoding, Comment string
						SHA256                  string `json:"_sha256"`
					}
				}
			}
		}
	}
	check(t, json.Unmarshal(text, &archive))
	form, binary, refused := archive.Log.Entries[0], archive.Log.Entries[1], archive.Log.Entries[2]
	equal(t, "the form", fmt.Sprint(form.Request), "{POST "+app.url("/page?q=a+b")+" HTTP/1.1 [{q a b}] [{session 1}] {user=alice}}")
	equal(t, "its page", fmt.Sprint(form.Response.Status, form.Response.Content.Text, form.Response.Content.Comment), "200"+page+"decoded from gzip")
	content := binary.Response.Content
	equal(t, "the image", fmt.Sprintln(binary.Request.HTTPVersion, binary.Response.BodySize, content.Encoding, content.SHA256, content.Comment),
		fmt.Sprintln("HTTP/2.0", len(image), "base64", hashOf(t, strings.NewReader(image)), "the evidence has the first 65536 of 100000 bytes"))
	equal(t, "whether its start is there", content.Text == base64.StdEncoding.EncodeToString([]byte(image[:keptBytes])), true)
	contains(t, refused.Comment, "Firebreak refused", "excluded")

	// An export that fails leaves the earlier one.
	contains(t, w.cli(t, "evidence", "pcap", "-e", s.GetEngagement(), "-o", path).stderr, "--capture")
	after, _ := os.ReadFile(path)
	files, _ := os.ReadDir(filepath.Dir(path))
	equal(t, "whether only that is there", bytes.Equal(after, text) && len(files) == 1, true)
}

func TestACaptureIsReadByTshark(t *testing.T) {
	t.Parallel()
	w := shared(t)
	if _, err := exec.LookPath("tshark"); err != nil {
		t.Skip("needs tshark; run `make test`")
	}
	download := noiseText(t, 600_000) // More than one event holds.
	app, decoy := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, download) })), w.bareSite(t)
	name := w.engagement(t, app.name)
	launch := func(args ...string) guest {
		sandbox, err := w.GetSandbox(t.Context(), w.ok(t, append([]string{"sandbox"}, args...)...))
		check(t, err)
		return w.own(t, sandbox)
	}
	parent := launch("create", "-e", name, "--capture")
	plain, child := launch("fork", parent.GetId()), launch("fork", parent.GetId(), "--capture")
	contains(t, w.ok(t, "sandbox", "show", child.GetId()), "capture         on")
	plain.try("nc -z %s 81", decoy.addr)
	for path, g := range map[string]guest{"parent": parent, "child": child} {
		// Loading the CAs takes an emulated guest many seconds.
		g.try("curl --http1.1 -kso /dev/null https://%s/%s; nc -z %s 81", app.name, path, decoy.addr)
		check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	}

	path := filepath.Join(t.TempDir(), "shop.pcapng")
	tshark := func(filter string, fields ...string) string {
		output, err := exec.CommandContext(t.Context(), "tshark", append([]string{"-nr", path, "-Y", filter, "-Tfields", "-Eseparator=/s"}, fields...)...).Output()
		check(t, err)
		return strings.Join(slices.Compact(slices.Sorted(strings.Lines(string(output)))), "")
	}
	w.ok(t, "evidence", "pcap", "-e", name, "-o", path)
	want := []string{parent.GetId() + " /parent\n", child.GetId() + " /child\n"}
	slices.Sort(want)
	equal(t, "the requests", tshark("http.request", "-eframe.interface_name", "-ehttp.request.uri"), strings.Join(want, ""))
	equal(t, "whether a fork inherited the capture", strings.Contains(tshark("frame", "-eframe.interface_name"), plain.GetId()), false)

	w.ok(t, "evidence", "pcap", "-e", name, "--sandbox", child.GetId(), "-o", path)
	saved := t.TempDir()
	seen := tshark("dns.a || tcp.dstport == 81 || _ws.malformed", "-eframe.interface_name", "-eip.dst", "-edns.a", "-e_ws.malformed")
	contains(t, seen, " "+app.addr+" \n", child.GetId()+" "+decoy.addr+"  \n")
	equal(t, "whether it has another's packets, or broken ones", strings.Contains(seen, parent.GetId()) || strings.Contains(seen, "alformed"), false)
	// No packet or key is missing, or tshark could not put the download together.
	check(t, exec.CommandContext(t.Context(), "tshark", "-nqr", path, "--export-objects", "http,"+saved).Run())
	data, err := os.ReadFile(filepath.Join(saved, "child"))
	check(t, err)
	equal(t, "whether the download is whole", string(data) == download, true)
	contains(t, w.ok(t, "events", "-e", name, "--kind", "capture"), "capture           [packets: ")
}
