package test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func TestFilesAreListedDescribedMovedAndRemoved(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	g.sh(`mkdir -p /w/dir/deep /kept; cd /w; printf hello >file; chmod 4750 file; chown 12:34 dir; touch -d @1700000000 file /kept/x; ln -s file link; ln -s /kept dir/out
		mkfifo pipe; touch "$(printf 'x\033[2J\377')"; mkdir /many; cd /many; seq -w 2500 | xargs touch`)
	at := func(path string) string { return g.GetId() + ":" + path }

	listing := strings.Join(strings.Fields(w.ok(t, "sandbox", "ls", at("/w"))), " ")
	contains(t, listing, "directory 0755 12:34", "file 4750 0:0 5 2023-11-14T22:13:20Z file symlink", "link -> file other", `x\x1b[2J\xff`)
	contains(t, w.ok(t, "sandbox", "ls", at("/w"), "--json"), `{"id":"dir","name":"dir","type":"directory"`, `"name_base64"`)
	n := 0
	for entry, err := range w.ListFiles(t.Context(), g.path("/many")) {
		n++
		check(t, err)
		equal(t, "an entry", string(entry.GetName()), fmt.Sprintf("%04d", n))
	}
	equal(t, "entries", n, 2500)
	contains(t, w.ok(t, "sandbox", "stat", at("/w/link"), "--json"), `"type":"symlink"`, `"target":"file"`)
	contains(t, w.ok(t, "sandbox", "stat", "-L", at("/w/link"), "--json"), `"type":"file"`, `"size":5`)

	nobody := firebreak.Path{Sandbox: g.GetId(), Path: "/w/file", User: "nobody"}
	wantCode(t, w.RemoveFile(t.Context(), nobody), codes.PermissionDenied, "/w/file")
	wantCode(t, w.MoveFile(t.Context(), nobody, "/tmp/mine"), codes.PermissionDenied, "/w/file")
	for path, want := range map[string]string{"/none": "no such file", "/w/file": "not a directory", "/w/pipe": "not a directory"} {
		contains(t, w.cli(t, "sandbox", "ls", at(path)).stderr, want)
	}
	contains(t, w.cli(t, "sandbox", "ls", at("/root"), "--user", "nobody").stderr, "permission denied")
	_, err := w.Files.ListFiles(t.Context(), &firebreakv1.ListFilesRequest{Sandbox: g.GetId(), Path: "/w", PageToken: "?"})
	wantCode(t, err, codes.InvalidArgument, "page token")

	w.ok(t, "sandbox", "mv", at("/w/file"), at("/new/place/moved"))
	wantCode(t, w.MoveFile(t.Context(), g.path("/w/file"), "/other/x"), codes.NotFound, "/w/file")
	wantCode(t, w.MoveFile(t.Context(), g.path("/kept/x"), "/run/x"), codes.FailedPrecondition, "run mv instead")
	contains(t, w.cli(t, "sandbox", "rm", at("/w/dir")).stderr, "not empty")
	contains(t, w.cli(t, "sandbox", "rm", "-r", at("/w/..")).stderr, "root cannot be removed")
	equal(t, "removing no path", w.cli(t, "sandbox", "rm", "-r", at("")).exit, 1)
	w.ok(t, "sandbox", "rm", "-r", at("/w/dir"), at("/w/link"))
	contains(t, w.cli(t, "sandbox", "rm", "-r", at("/w/dir")).stderr, "no such file")
	w.ok(t, "sandbox", "rm", "-rf", at("/w/dir"))
	equal(t, "what is left", g.sh("cat /new/place/moved; ls /kept; ls /w | wc -l; test -e /other || echo none"), "hellox\n2\nnone")
	contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "file.move.start   /w/file to /new/place/moved", "file.remove.start /w/dir", "permission denied")

	w.pause(t, g.engagementTarget())
	_, err = w.StatFile(t.Context(), g.path("/w"), false)
	for _, err := range []error{err, w.RemoveAll(t.Context(), g.path("/w")), w.MoveFile(t.Context(), g.path("/w"), "/x")} {
		wantCode(t, err, codes.FailedPrecondition, "paused")
	}
}
