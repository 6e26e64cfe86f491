package test

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// traces returns what a value would leave: itself, in hexadecimal, and in base64 at each alignment.
func traces(value string) []string {
	found := []string{value, fmt.Sprintf("%x", value)}
	for shift := range 3 {
		found = append(found, base64.StdEncoding.EncodeToString([]byte(value[shift:][:21])))
	}
	return found
}

// searchFiles returns a file below root for each text that one holds.
func searchFiles(t *testing.T, root string, texts []string) map[string]string {
	t.Helper()
	const overlap = 256
	found, buffer := map[string]string{}, make([]byte, 1<<20+overlap)
	check(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		var file *os.File
		if err == nil && entry.Type().IsRegular() {
			file, err = os.Open(path)
		}
		if file == nil {
			if errors.Is(err, fs.ErrNotExist) && path != root { // Services are at work there.
				return nil
			}
			return err
		}
		defer file.Close()
		for at := int64(0); ; at += int64(len(buffer) - overlap) {
			if at, err = file.Seek(at, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
				return nil
			}
			n, err := file.ReadAt(buffer, at)
			if err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			for _, text := range texts {
				if bytes.Contains(buffer[:n], []byte(text)) {
					found[text] = path
				}
			}
		}
	}))
	return found
}

// onlyControlsAreIn searches each root, and wants its control there and nothing that is forbidden.
func onlyControlsAreIn(t *testing.T, controls map[string]string, forbidden []string) {
	t.Helper()
	for root, control := range controls {
		if err := findControl(t, root, control, forbidden); err != nil {
			t.Error(err)
		}
	}
}

// findControl returns an error if the control is missing, which can be tried again. A secret fails the test at any try.
func findControl(t *testing.T, root, control string, forbidden []string) (err error) {
	t.Helper()
	found := searchFiles(t, root, append(forbidden, control))
	if found[control] == "" {
		err = fmt.Errorf("the search did not find the control, %s, in %s", control, root)
	}
	if delete(found, control); len(found) > 0 {
		t.Errorf("secrets are in %v", found)
	}
	return err
}

func TestPromise11NoSecretIsInAGuestOrInAnyStore(t *testing.T) {
	t.Parallel()
	w := shared(t)
	key, password, issuer := w.newSecret(t, ""), w.newSecret(t, ""), &tokenIssuer{secret: w.newSecret(t, ""), life: 3600}
	badge := w.clientCertificate(t, uniqueName("pem"), "alice")
	login := w.site(t, issuer)
	app := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("X-Echo", r.Header.Get("X-Key"))
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(out, "you sent %s %v %s\n", r.URL, r.Header, body)
	}))
	name := w.engagementFrom(t, `
		scope: {include: [%s, %s]}
		credentials:
			- {name: key, host: %[1]s, secret: %[3]s, header: X-Key, query: key}
			- {name: plain, host: "http://%[1]s", secret: %[3]s, header: X-Key, always: true}
			- {name: basic, host: %[1]s, secret: %[4]s, as: basic, username: alice}
			- {name: password, host: %[1]s, secret: %[4]s, form: password}
			- {name: token, host: %[1]s, secret: %[5]s, header: X-Token, always: true, oauth: {token_url: "%[6]s", client_id: scanner}}
			- {name: badge, host: %[1]s, secret: %[7]s, as: certificate}`, app.name, login.name, key, password, issuer.secret, login.url("/token"), badge)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Capture: true, Ttl: durationpb.New(time.Hour)})
	placeholder := g.placeholders()["KEY"]

	// It keeps all that it sees, on its disk and in its memory.
	const fetch = `curl -isS %s -H "X-Key: $FIREBREAK_CREDENTIAL_KEY" -u "alice:$FIREBREAK_CREDENTIAL_BASIC" "%s?key=$FIREBREAK_CREDENTIAL_KEY" | tee -a /root/seen /dev/shm/seen`
	for _, version := range []string{"--http1.1", "--http2"} {
		contains(t, g.sh(fetch, version, app.url("/")), "you sent", blanked(key.value))
		done := make(chan error, 1)
		go func() {
			_, err := w.Exec(t.Context(), g.GetId(), shell(fmt.Sprintf(fetch, version+` -d "password=$FIREBREAK_CREDENTIAL_PASSWORD"`, app.url("/login"))))
			done <- err
		}()
		hold := g.awaitHold()
		g.approve(hold)
		check(t, <-done)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		hold, err := w.AwaitResponse(ctx, hold.GetId())
		cancel()
		check(t, err)
		contains(t, string(hold.GetRequest()), placeholder)
		contains(t, string(hold.GetResponse()), "password="+blanked(password.value))
		r := lastRequest(t, app.secure)
		contains(t, fmt.Sprint(r.URI, r.Header, string(r.Body)), "key="+key.value, "password="+password.value, issuer.issued()[0])
	}
	contains(t, g.sh("{ curl -isS -H X-Key:$FIREBREAK_CREDENTIAL_PLAIN http://%s/$FIREBREAK_CREDENTIAL_KEY; env; } | tee -a /root/seen /dev/shm/seen; sync", app.name), "X-Key:["+blanked(key.value))
	snapshot := g.snapshot("")

	// An agent that has learnt a secret elsewhere does not get it into a hold or the evidence either.
	s := g.standIn()
	s.eachVersion(func(t *testing.T, s standIn) {
		s.get(app.url("/"+key.value+"?a="+key.value), "X-Learnt", key.value).passed(t)
		done := s.begin(http.MethodPost, app.url("/"+key.value), key.value, "X-Learnt", key.value)
		s.deny(s.awaitHold())
		(<-done).refused(t)
	})

	exports := t.TempDir()
	for file, args := range map[string][]string{"events": {"events", "--json"}, "har": {"evidence", "har"}, "pcap": {"evidence", "pcap", "-o", "-"}} {
		check(t, os.WriteFile(filepath.Join(exports, file), []byte(w.ok(t, append(args, "-e", name)...)), 0o600))
	}
	var forbidden []string
	_, privateKey, _ := strings.Cut(badge.value, "PRIVATE KEY-----\n")
	for _, value := range []string{key.value, password.value, issuer.secret.value, issuer.issued()[0], strings.Split(privateKey, "\n")[1]} {
		forbidden = append(forbidden, traces(value)...)
	}
	data := func(path ...string) string { return filepath.Join(append([]string{w.dev.DataDir}, path...)...) }
	onlyControlsAreIn(t, map[string]string{
		// A snapshot has all of the guest's memory.
		w.snapshotFile(snapshot.GetId(), "memory"): placeholder, w.snapshotFile(snapshot.GetId(), "disk.ext4"): placeholder,
		data("nodeagent", "vms", g.GetVm()): placeholder, data("etcd"): placeholder,
		data("proxy"): "CERTIFICATE", data("monitor"): placeholder, data("scheduler"): "CERTIFICATE",
		exports + "/events": placeholder, exports + "/har": placeholder, exports + "/pcap": placeholder, w.dev.LogFile: "INFO",
	}, forbidden)
	// An idle spool is wiped, so its control must be fresh.
	for _, spools := range []string{data("proxy", "spool"), data("nodeagent", "spool")} {
		eventually(t, func() error {
			g.sh(fetch+"; cat /root/seen", "--http1.1", app.url("/"))
			return findControl(t, spools, placeholder, forbidden)
		})
	}
}
