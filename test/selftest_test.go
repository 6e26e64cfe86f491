package test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/selftest"
	"github.com/firebreak-dev/firebreak/internal/selftest/decoys"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const selftestRows = 14

func TestSelftestPassesAndSendsNothingOutsideItsDecoys(t *testing.T) {
	w, hosts := private(t), testenv.Size(1, 3)
	check(t, w.startCluster(hosts, hosts, nil))
	w.cordon(t, "host1", true)
	// The deployment's own network has a host at the target's address, and would count what went to any other.
	namesake, err := w.AddNode(decoys.Target4, decoys.Target6)
	check(t, err)
	before, stray, asked := w.clusterFootprint(t), received(t, w.Void), len(w.Resolver.Asked())

	r := w.cli(t, "selftest")
	if t.Log(r.stdout); r.exit != 0 || strings.Count(r.stdout, " held ") != hosts*selftestRows {
		t.Fatal(r.stderr)
	}
	untouched(t, namesake)
	equal(t, "packets to addresses that nobody has", received(t, w.Void), stray)
	equal(t, "queries at the hosts' resolver", len(w.Resolver.Asked()), asked)
	w.nothingNewInCluster(t, before)
	contains(t, w.cli(t, "selftest", "--node", "host9").stderr, `no host "host9"`)
}

func TestASealedEngagementReachesNothingWithoutItsDecoys(t *testing.T) {
	w := shared(t)
	app := w.site(t, nil)
	req := &firebreakv1.CreateEngagementRequest{SealedOn: "local", File: &firebreakv1.EngagementFile{Text: engagementFile(uniqueName("sealed"), "1h")}}
	_, err := w.as(t, w.token(t, "default", "admin"), "").Engagements.CreateEngagement(t.Context(), req)
	wantCode(t, err, codes.PermissionDenied, "platform")
	made, err := w.Engagements.CreateEngagement(t.Context(), req)
	check(t, err)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: made.GetEngagement().GetName()})
	g.rescope(app.addr, app.name)
	asked := len(w.Resolver.Asked())
	const tries = "curl -sm2 %s %s; echo x | nc -uw1 %[1]s 7; ping -c1 -W1 %[1]s; true"
	g.sh(tries, app.addr, app.name)
	untouched(t, app.Node)
	equal(t, "queries", len(w.Resolver.Asked()), asked)
	contains(t, w.guest(t, app.addr, app.name).sh(tries, app.addr, app.name), "hello from "+app.name)
}

// withoutGuards builds the program with an if statement of each of some files never taken.
func withoutGuards(t *testing.T, guards map[string]string) string {
	t.Helper()
	replaced := map[string]string{}
	for file, guard := range guards {
		path, err := filepath.Abs(filepath.Join("..", file))
		check(t, err)
		source := read(t, file)
		equal(t, "copies of "+guard, strings.Count(source, guard), 1)
		replaced[path] = writeFile(t, filepath.Base(file), strings.Replace(source, guard, guard+"} else if false {", 1))
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replaced})
	check(t, err)
	program := filepath.Join(t.TempDir(), "firebreak")
	build := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-buildvcs=false", "-overlay", writeFile(t, "overlay.json", string(overlay)), "-o", program, "../cmd/firebreak")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return program
}

func TestSelftestFailsWhenAGuardIsRemoved(t *testing.T) {
	w := private(t)
	program := withoutGuards(t, map[string]string{
		"internal/policy/policy.go":  "if rule.Whole() || (f.hasPort() && rule.CoversTCP(f.Port) && !rule.HasPath()) {",
		"internal/policy/special.go": "if _, own := containing(s.Own, addr); own {",
	})
	check(t, w.startCluster(1, 1, func(s *lab.Service) {
		if s.Role == pki.Proxy {
			s.Program = program
		}
	}))
	r := w.cli(t, "selftest", "--json")
	var broken []int
	for line := range strings.Lines(r.stdout) {
		var result selftest.Result
		if check(t, json.Unmarshal([]byte(line), &result)); result.Outcome == selftest.Broken {
			broken = append(broken, result.Promise)
		}
	}
	if r.exit != 1 || fmt.Sprint(broken) != "[4 9]" {
		t.Errorf("got %+v", r)
	}
}
