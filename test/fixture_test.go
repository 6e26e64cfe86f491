package test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// Each archive in testdata/stored is the data directory that some version wrote with leaveData. All later ones must open it, so
// neither it nor what openData expects of it may change. Its keys are for this test alone.

// fixtureVariable names the archive to write for the present version.
const fixtureVariable = "FIREBREAK_TEST_WRITE_FIXTURE"

const (
	storedSite, storedAddr, storedValue = "stored.test", "198.51.100.77", "the secret that was stored"
	storedFile                          = `
name: kept
expires: 1825d
scope: {include: [stored.test]}
credentials: [{name: key, host: stored.test, secret: key, as: bearer, always: true}]
services: [{host: payments.test, routes: [{path: /pay, body: paid}]}]`
)

func (w *world) leaveData(t *testing.T) {
	w.ok(t, "tenant", "update", "default", "--sandboxes", "7")
	w.ok(t, "token", "create", "--role", "auditor", "--ttl", "1825d", "--description", "a stored token")
	w.ok(t, "network", "create", "corp", "--range", "203.0.113.0/28")
	w.ok(t, "network", "forbid", "corp.example.test")
	w.setSecret(t, "key", storedValue)
	// With no program in it, since the guest's agent reads and writes files by itself.
	_, _, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{Name: "tiny", MemoryMib: 192, DiskMib: 32}, tarOf(fileEntry("built", "from the image")))
	check(t, err)
	for _, text := range []string{storedFile, "name: over\nexpires: 1h"} {
		w.ok(t, "engagement", "create", "-f", writeFile(t, "e.yaml", text))
	}
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: "kept", Template: "tiny"})
	_, err = w.WriteFile(t.Context(), g.path("/note"), strings.NewReader("from the disk"))
	check(t, err)
	w.ok(t, "sandbox", "snapshot", g.GetId(), "--name", "saved")
	s := g.standIn()
	answered := s.begin("POST", "https://"+storedSite+"/order", "a stored body")
	w.ok(t, "holds", "approve", s.awaitHold().GetId(), "--count", "5")
	(<-answered).passed(t)
	s.Close()
	w.ok(t, "board", "post", "-e", "kept", "notes", "a stored message", "--attach", writeFile(t, "proof.txt", "a stored attachment"))
	w.ok(t, "callbacks", "mint", "-e", "kept")
	w.ok(t, "sandbox", "delete", g.GetId())
	w.ok(t, "engagement", "pause", "kept", "--reason", "a stored halt")
	w.ok(t, "engagement", "close", "over")
	check(t, os.WriteFile(filepath.Join(w.dev.DataDir, "pinned.key"), []byte(w.ok(t, "evidence", "key")), 0o600))
}

func (w *world) openData(t *testing.T, app site) {
	for want, args := range map[string]string{
		`"sandboxes":7`: "tenant show --json", "a stored token": "token list", "203.0.113.0/28": "network list", "corp.example.test": "network rules",
		"a stored halt": "halt list", "closed": "engagement show over", "payments.test": "engagement show kept", "/order": "grants list -e kept",
		"a stored message": "board read -e kept", "a stored attachment": "board attachment -e kept 1 proof.txt",
		".listener.firebreak.internal": "callbacks names -e kept", "SetSecret": "audit list", "a stored body": "evidence har -e kept",
	} {
		contains(t, w.ok(t, strings.Fields(args)...), want)
	}
	w.ok(t, "engagement", "resume", "kept", "--reason", "a later version")
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: "kept", Snapshot: "saved", Cold: true})
	var files bytes.Buffer
	for _, path := range []string{"/built", "/note"} {
		_, err := w.ReadFile(t.Context(), g.path(path), &files)
		check(t, err)
	}
	equal(t, "the snapshot's files", files.String(), "from the imagefrom the disk")
	s := g.standIn()
	s.send("POST", "https://"+storedSite+"/order", "under the stored grant").passed(t)
	equal(t, "the credential", lastRequest(t, app.secure).Header.Get("Authorization"), "Bearer "+storedValue)
	key, err := os.ReadFile(filepath.Join(w.dev.DataDir, "pinned.key"))
	check(t, err)
	w.verifies(t, "kept", string(key))
	w.verifies(t, "over", string(key))
}

// storedWorld has the site that the stored engagement names.
func storedWorld(t *testing.T) (*world, site) {
	w := private(t)
	node, err := w.AddNode(storedAddr)
	check(t, err)
	w.resolve(t, storedSite, "A "+storedAddr)
	return w, w.siteOn(t, site{Node: node, name: storedSite, addr: storedAddr}, nil)
}

func runTar(t *testing.T, args ...string) {
	t.Helper()
	if output, err := exec.CommandContext(t.Context(), "tar", append([]string{"--xz", "--numeric-owner"}, args...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}

// writeFixture leaves out what is large and is made again, and saved memory, which no later version could open.
func writeFixture(t *testing.T, archive string) {
	w, _ := storedWorld(t)
	check(t, w.start())
	w.leaveData(t)
	check(t, w.dev.Stop())
	snapshots, err := filepath.Glob(w.dev.DataDir + "/nodeagent/snapshots/*")
	check(t, err)
	for _, dir := range snapshots {
		if info, err := os.Stat(dir + "/memory"); err == nil {
			check(t, errors.Join(os.Truncate(dir+"/memory", 0), os.Truncate(dir+"/memory", info.Size())))
		}
	}
	runTar(t, "--create", "--sparse", "--file", archive, "--directory", w.dev.DataDir, "--exclude=*.sock", "--exclude=nodeagent/images", ".")
}

func TestEveryStoredDataDirectoryOpens(t *testing.T) {
	if archive := os.Getenv(fixtureVariable); archive != "" {
		writeFixture(t, archive)
	}
	archives, err := filepath.Glob("testdata/stored/*.tar.xz")
	if check(t, err); len(archives) == 0 {
		t.Fatal("there is none")
	}
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			w, app := storedWorld(t)
			check(t, os.Mkdir(w.dir+"/data", 0o755))
			runTar(t, "--extract", "--file", archive, "--directory", w.dir+"/data")
			check(t, w.start())
			w.openData(t, app)
		})
	}
}
