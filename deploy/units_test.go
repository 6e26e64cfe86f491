package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// setting returns the words that a role's unit and its drop-ins give a key.
func setting(t *testing.T, role, key string) (words []string) {
	files, _ := filepath.Glob("systemd/firebreak@" + role + ".service")
	if len(files) == 0 {
		files, _ = filepath.Glob("systemd/firebreak@" + role + ".service.d/*")
		files = append([]string{"systemd/firebreak@.service"}, files...)
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		check(t, err)
		for _, match := range regexp.MustCompile(`(?m)^`+key+`=\+?(.*)`).FindAllStringSubmatch(string(text), -1) {
			words = append(words, strings.Fields(strings.ReplaceAll(match[1], "%i", role))...)
		}
	}
	return words
}

// systemd cannot run here. setpriv stands in for it, and gives each service its unit's commands, user, umask and
// capabilities, but none of its filters or mounts. Only the long run has a nodeagent, which boots a guest.
func TestTheDocsStepsStartTheExamplesWithTheirUnitsRights(t *testing.T) {
	l, root := newLab(t), installtest.OfThisMachine(t)
	machine, err := l.AddNode("192.0.2.11", "192.0.2.21")
	check(t, err)
	root.Install(smallPackage(t, "1.0"))
	state := t.TempDir()
	check(t, os.Chmod(state, 0o755))
	mounts := installtest.Mounts{
		"/usr/bin/firebreak": testenv.Prefix().Program(), "/usr/share/firebreak/images": installtest.Checkout("share/firebreak/images"),
		"/var/lib/firebreak": state, "/etc/resolv.conf": write(t, t.TempDir()+"/resolv.conf", "nameserver "+lab.ResolverAddr+"\n"),
	}
	sh := func(script string) string {
		t.Helper()
		const client = `cd /root; export FIREBREAK_ADDR=192.0.2.11:7443 FIREBREAK_CA=secrets/ca.pem FIREBREAK_TOKEN=$(cat secrets/bootstrap.token 2>/dev/null)`
		output, err := machine.Output(root.Command(t.Context(), mounts, "bash", "-eo", "pipefail", "-c", client+"\n"+script))
		check(t, err)
		return strings.TrimSpace(string(output))
	}
	serve := func(role string) *process {
		sh(strings.Join(setting(t, role, "ExecStartPre"), " "))
		user := append(setting(t, role, "User"), "root")[0]
		argv := slices.Concat([]string{"sh", "-c", `umask $0; exec "$@"`}, setting(t, role, "UMask"),
			confined(user, setting(t, role, "CapabilityBoundingSet"), len(setting(t, role, "AmbientCapabilities")) > 0), setting(t, role, "ExecStart"))
		p := start(t, role, root.Command(t.Context(), mounts, argv...), machine.Do)
		p.says(t, "ready 192.0.2.")
		testenv.Eventually(t, func() error {
			return get(t, machine, "http://"+load(t, role, "examples/"+role+".yaml").Metrics.Listen+"/readyz")
		})
		return p
	}
	page, err := os.ReadFile("../docs/deploy.md")
	check(t, err)
	steps := regexp.MustCompile("(?s)```sh\n(cp /usr/share/firebreak/examples.*?)systemctl enable --now (.*?)\n```").FindAllStringSubmatch(string(page), -1)
	check(t, expect(len(steps) == 2, "the page has %d blocks of steps", len(steps)))

	sh(steps[0][1] + `sed -i '/bootstrap_token_file/a\  allow_emulation: true' /etc/firebreak/scheduler.yaml`)
	for _, role := range []string{"etcd", "monitor", "scheduler", "listener"} {
		contains(t, steps[0][2], role)
		serve(role)
	}
	sh(steps[1][1] + "sed -i 's/#driver: firecracker/driver: " + testenv.Driver() + "/' /etc/firebreak/nodeagent.yaml")
	proxy := testenv.ProcStatus(t, fmt.Sprint("/proc/", serve("proxy").cmd.Process.Pid))
	equal(t, "the proxy's capabilities", proxy["CapEff"], "0000000000002000")
	contains(t, sh("echo '"+engagement+"' >shop.yaml; firebreak engagement create -f shop.yaml; firebreak engagement list"), "shop")
	if !testenv.Long() {
		return
	}

	t.Cleanup(func() {
		for _, pid := range lab.VMMs(state) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	})
	nodeagent := serve("nodeagent")
	id := sh("firebreak sandbox create -e shop")
	sh("firebreak sandbox exec " + id + " -- sh -c 'echo in memory >/run/note'")
	nodeagent.stop(syscall.SIGTERM)
	serve("nodeagent")
	contains(t, sh("firebreak sandbox exec $(firebreak sandbox fork "+id+" -n 1) -- sh -c 'cat /run/note; curl -sS 198.51.100.2; ping -c1 -W30 198.51.100.2'"),
		"in memory", "Welcome to the shop", "1 received")
	sh("firebreak engagement close shop; firebreak selftest")
}
