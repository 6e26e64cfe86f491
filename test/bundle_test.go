package test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// redactionPoints are the named points of a redaction, at which its monitor is killed.
var redactionPoints = []string{"redaction.recorded", "redaction.marked"}

// A desk is where a client checks a bundle, with no Firebreak to ask.
type desk struct {
	t                *testing.T
	w                *world
	dir, bundle, key string
}

func (w *world) export(t *testing.T, engagement string) desk {
	t.Helper()
	d := desk{t: t, w: w, dir: t.TempDir(), key: writeFile(t, "key", w.ok(t, "evidence", "key")+"\n")}
	d.bundle = filepath.Join(d.dir, "shop.bundle")
	contains(t, w.ok(t, "evidence", "export", "-e", engagement, "-o", d.bundle), "wrote "+d.bundle)
	return d
}

func (d desk) cli(args ...string) run {
	d.t.Helper()
	cmd := exec.CommandContext(d.t.Context(), testenv.Prefix().Program(), append([]string{"evidence"}, args...)...)
	cmd.Env = []string{"HOME=" + d.dir}
	return d.w.finish(d.t, cmd)
}

// script runs the checker that the docs give.
func (d desk) script(bundle, key string) run {
	d.t.Helper()
	text := regexp.MustCompile("(?s)```python\n(.*?)```").FindStringSubmatch(read(d.t, "docs/bundle.md"))[1]
	return d.w.finish(d.t, exec.CommandContext(d.t.Context(), "python3", "-c", text, bundle, key))
}

// findings are what `evidence report --json` says.
type findings struct {
	Verdict         string
	Sealed          bool
	InScope         int `json:"in_scope"`
	Approved        int
	OtherChannel    int `json:"other_channel"`
	ApprovedOutside int `json:"approved_out_of_scope"`
	Unchecked       int
	NotAllowed      int `json:"not_allowed"`
	Denied          int
}

func (d desk) report() (f findings, page string) {
	d.t.Helper()
	r := d.cli("report", d.bundle, "--key", d.key, "--json")
	if r.exit != 0 || r.stderr != "" {
		d.t.Fatalf("%+v", r)
	}
	text, err := os.ReadFile(filepath.Join(d.dir, "shop.html"))
	check(d.t, errors.Join(err, json.Unmarshal([]byte(r.stdout), &f)))
	return f, string(text)
}

// fileWith returns a file under a directory that has some text, or "".
func fileWith(t *testing.T, dir, text string) (found string) {
	t.Helper()
	check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(text)) {
				found = path
			}
		}
		if errors.Is(err, fs.ErrNotExist) && path != dir {
			return nil
		}
		return err
	}))
	return found
}

func TestAClientChecksAnEngagementOffline(t *testing.T) {
	t.Parallel()
	w := shared(t)
	const hostile, private = "<script>alert(1)</script>\x1b[2J\u202e", "card 4000-0012-3456"
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path == "/customers" {
			fmt.Fprint(w, private)
		}
	}))
	mirror, elsewhere := w.site(t, nil), w.site(t, nil)
	check(t, app.ServeTCP(7, lab.Echo("")))
	file := fmt.Sprintf(`
		scope: {include: [%s], exclude: ["%s/admin/*", "%[2]s/markup/*"]}
		channels: {tooling: {hosts: [%[3]s]}, internet: {mode: manual}}
		grants: [{match: "POST %[2]s/search*", count: 5}]`, app.name, app.url(""), mirror.name)
	s := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagementFrom(t, "%s", file), Capture: true, Ttl: durationpb.New(patience * 10)}).standIn()
	name := s.GetEngagement()

	s.eachVersion(func(t *testing.T, s standIn) {
		s.get(app.url("/customers")).passed(t)
		s.send("POST", app.url("/search?q=1"), "a=b", "Content-Type", "application/x-www-form-urlencoded").passed(t)
		s.get(app.url("/admin/users")).refused(t, "excluded")
	})
	s.get(mirror.url("/tool.deb")).passed(t)
	for _, held := range [][2]string{{"POST", app.url("/login")}, {"GET", elsewhere.url("/manual")}} {
		done := s.begin(held[0], held[1], "")
		s.approve(s.awaitHold())
		(<-done).passed(t)
	}
	done := s.begin("DELETE", app.url("/all"), "")
	w.ok(t, "holds", "deny", s.awaitHold().GetId(), "--note", hostile)
	(<-done).refused(t, "a person denied it")
	s.update("%s\n\t\thold_timeout: 1m", file)
	// The report quotes one request for each reason, so this one has an exclusion to itself.
	s.run(`printf '\0raw' | timeout 60 nc -N %s 7; printf 'GET /markup/<img/src=x>\xc2\x9b HTTP/1.1\r\nHost: %[1]s\r\nConnection: close\r\n\r\n' | timeout 60 openssl s_client -quiet -connect %[1]s:443 2>&1 | grep 403`, app.name)
	s.Close()

	open := w.export(t, name)
	contains(t, open.cli("verify", open.bundle, "--key", open.key).stdout, "not sealed")
	w.ok(t, "engagement", "close", name)
	d := w.export(t, name)
	before, page := d.report()

	t.Run("EveryFlowNamesAVersionThatIsInTheLog", func(t *testing.T) {
		adopted, named := map[uint32]bool{}, map[uint32]bool{}
		for _, e := range s.events() {
			if e.GetKind() == "policy" {
				adopted[e.GetPolicyVersion()] = strings.Contains(string(e.GetBodies()[0].GetData()), app.name)
			} else if e.GetFlow() != nil || e.GetExchange() != nil || e.GetDns() != nil {
				if named[e.GetPolicyVersion()] = true; !adopted[e.GetPolicyVersion()] || e.GetVerdict() == "" || e.GetDestination() == "" {
					t.Errorf("incomplete, or before its version: %v", e)
				}
			}
			equal(t, "whether "+e.GetKind()+" has a witness", e.GetWitness() != firebreakv1.Witness_WITNESS_UNSPECIFIED, true)
		}
		equal(t, "whether both versions judged", named[1] && named[2], true)
	})

	t.Run("TheReport", func(t *testing.T) {
		want := findings{Verdict: "authorised", Sealed: true, InScope: before.InScope, Approved: 3, OtherChannel: 1, ApprovedOutside: 1, Denied: before.Denied}
		if before != want || before.InScope < 6 || before.Denied < 4 {
			t.Errorf("got %+v, in\n%s", before, page)
		}
		contains(t, page, app.addr, mirror.name, elsewhere.name, "excluded by", "is unmediated", "version 2", `&lt;script&gt;alert(1)&lt;/script&gt;\x1b[2J\u202e`, `&lt;img/src=x&gt;\u009b`)
		shown := d.cli("show", d.bundle, "--key", d.key).stdout
		equal(t, "what is shown of it", strings.TrimSpace(shown), w.ok(t, "events", "-e", name))
		for _, text := range []string{page, shown, d.cli("show", d.bundle, "--json").stdout} {
			equal(t, "where a terminal would act", strings.IndexFunc(text, func(c rune) bool { return c != '\n' && plain.Unsafe(c) }), -1)
		}
		equal(t, "whether markup is left", strings.Contains(page, "<script") || strings.Contains(page, "<img"), false)
		contains(t, d.cli("report", d.bundle, "-o", d.bundle).stderr, "would replace the bundle")
	})

	t.Run("Redaction", func(t *testing.T) {
		monitor := filepath.Join(w.dir, "data", string(pki.Monitor))
		checkpoint := func() string {
			reply, err := w.Evidence.GetCheckpoint(t.Context(), &firebreakv1.GetCheckpointRequest{Engagement: name})
			check(t, err)
			return reply.GetCheckpoint()
		}
		sealed, redact := checkpoint(), []string{"evidence", "redact", "-e", name, "--reason", hostile}
		contains(t, w.cli(t, append(redact, "1")...).stderr, "proof of scope")
		contains(t, w.cli(t, append(redact, "--containing", "", "1-9")...).stderr, "say which bodies")
		dry := w.cli(t, append(redact, "--containing", private, "--dry-run")...)
		contains(t, dry.stdout+dry.stderr, "would remove ", "other records of the same traffic") // Its packets.
		contains(t, fileWith(t, monitor, private), "blobs")
		contains(t, w.ok(t, append(redact, "--containing", private)...), strings.Replace(strings.TrimSpace(dry.stdout), "would remove", "removed", 1))
		equal(t, "the file that has it", fileWith(t, monitor, private), "")

		contains(t, w.ok(t, "events", "-e", name), "[response_body: 19 bytes, removed]")
		contains(t, w.ok(t, "events", "-e", name, "--late"), " bodies of events", plain.Line(hostile))
		har := w.cli(t, "evidence", "har", "-e", name)
		contains(t, har.stdout+har.stderr, `"_removed":true`, "2 events has been redacted")
		contains(t, w.cli(t, "evidence", "pcap", "-e", name, "-o", d.dir+"/pcap").stderr, "been redacted")

		// With every body gone that can go, the proof is what it was.
		w.ok(t, append(redact, fmt.Sprint("1-", len(s.events())))...)
		equal(t, "the checkpoint", checkpoint(), sealed)
		d = w.export(t, name)
		after, page := d.report()
		equal(t, "the findings", after, before)
		contains(t, page, "each under a signed redaction")
		contains(t, d.cli("verify", d.bundle, "--key", d.key).stdout, "verified", "; sealed; 2 late events", "removed under signed redactions")
		contains(t, d.script(d.bundle, d.key).stdout, "good: ")
	})

	t.Run("WhatIsChangedFails", func(t *testing.T) {
		d := open
		text, err := os.ReadFile(d.bundle)
		check(t, err)
		contains(t, d.script(d.bundle, d.key).stdout, "good: ")
		contains(t, d.cli("verify", d.bundle).stderr, "warning: with no --key")
		id := s.awaitExchange(app.url("/customers")).GetId()
		lines := strings.SplitAfter(string(text), "\n")
		at := slices.IndexFunc(lines, func(line string) bool { return strings.HasPrefix(line, fmt.Sprintf("event %d ", id)) })
		for _, body := range []string{"body AAAA\n", "removed\n"} {
			forged := writeFile(t, "forged", strings.Join(slices.Concat(lines[:at+1], []string{body}, lines[at+2:]), ""))
			for _, r := range []run{d.cli("verify", forged, "--key", d.key), d.cli("report", forged, "--key", d.key), d.script(forged, d.key)} {
				if r.exit != 1 || !regexp.MustCompile(fmt.Sprintf(`(bad record is|bad:) event %d\b`, id)).MatchString(r.stderr) {
					t.Errorf("with %q: %+v", body, r)
				}
			}
			left, _ := os.ReadDir(filepath.Dir(forged))
			equal(t, "files beside it", len(left), 1)
		}
		other := writeFile(t, "other", "PeterNeumann+c74f20a3+ARpc2QcUPDhMQegwxbzhKqiBfsVkmqq/LDE4izWy10TW")
		for key, want := range map[string]string{other: "not signed by the key", "": "no such file", d.bundle: "does not hold a public key"} {
			r := d.cli("verify", d.bundle, "--key", key)
			equal(t, "the status", r.exit, 1)
			contains(t, r.stderr, want)
		}
		contains(t, d.script(d.bundle, other).stderr, "bad: signature")
	})
}

func TestBodiesExpireAfterTheLogIsSealed(t *testing.T) {
	t.Parallel()
	w := shared(t)
	name, monitor := w.engagementFrom(t, "keep_bodies: 3s"), filepath.Join(w.dir, "data", string(pki.Monitor))
	kept, text := w.engagement(t), uniqueName("a note that expires")
	for _, engagement := range []string{kept, name} {
		w.ok(t, "board", "post", "-e", engagement, "notes", text)
	}
	w.ok(t, "engagement", "close", name)
	eventually(t, func() error {
		if events := w.ok(t, "events", "-e", name); !strings.Contains(events, "removed]") || fileWith(t, filepath.Join(monitor, "blobs", "default", name), text) != "" {
			return errors.New(events)
		}
		return nil
	})
	contains(t, w.ok(t, "events", "-e", kept, "--json"), text)
	_, page := w.export(t, name).report()
	contains(t, page, "keep_bodies is 3s")
	contains(t, w.cli(t, "engagement", "create", "-f", writeFile(t, "e.yaml", fileFrom("x", "keep_bodies: 0s"))).stderr, "e.yaml:4: keep_bodies")
}

// While the monitor is dead, an approval has only its scheduler's spool. That scheduler is then killed too, so
// the approval reaches the log after the request that it released.
func TestPromise20ARedactionAndAnApprovalOutliveACrash(t *testing.T) {
	w := twoHosts(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	monitor, schedulers := w.servicesIn(pki.Monitor)[0], w.servicesIn(pki.Scheduler)
	points := redactionPoints[:testenv.Size(1, len(redactionPoints))]
	for _, point := range points {
		secret := uniqueName("a private header")
		s.get(app.url("/"+point), "X-Private", secret).passed(t)
		s.awaitExchange(app.url("/" + point))
		done := s.begin("POST", app.url("/held"), "")
		hold := s.awaitHold()

		reached := armIn(t, point, monitor)
		go w.RedactEvidence(t.Context(), &firebreakv1.RedactEvidenceRequest{Engagement: s.GetEngagement(), Containing: []byte(secret), Reason: point}) //nolint:errcheck // Its monitor is killed.
		reached.await()
		monitor.Kill()
		reached.release()
		contains(t, fileWith(t, monitor.Config.Dir, secret), "blobs")
		failed := w.cli(t, "evidence", "export", "-e", s.GetEngagement(), "-o", filepath.Join(s.Dir, "partial"))
		left, _ := filepath.Glob(filepath.Join(s.Dir, "*[fp][ia]r*"))
		equal(t, "an export with no monitor", fmt.Sprint(failed.exit, left), "1 []")

		s.approve(hold)
		(<-done).passed(t)
		for _, scheduler := range schedulers {
			scheduler.Kill()
		}
		func() {
			defer w.revive(t, schedulers...)
			check(t, monitor.Start(t.Context()))
			eventually(t, func() error {
				if path := fileWith(t, monitor.Config.Dir, secret); path != "" || fileWith(t, monitor.Config.Dir, "POST /held") == "" {
					return fmt.Errorf("the secret is in %q, or the request has not come", path)
				}
				return nil
			})
		}()
		s.awaitEvent("hold.approve", func(e *firebreakv1.Event) bool { return e.GetHold().GetId() == hold.GetId() })
	}
	found, _ := w.export(t, s.GetEngagement()).report()
	equal(t, "what was approved, not allowed and unchecked", fmt.Sprint(found.Approved, found.NotAllowed, found.Unchecked), fmt.Sprint(len(points), 0, 0))
	equal(t, "redactions", len(s.events("redaction")), len(points))
	s.get(app.url("/after")).passed(t)
}
