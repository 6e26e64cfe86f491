package test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The root has a minimal Debian and the package's dependencies. It has neither the checkout nor Go.
func TestTheInstalledPackageRunsTheDemo(t *testing.T) {
	checkout, root := string(testenv.Prefix()), installtest.OfDebian(t, "depends")
	root.Install(installtest.Package(t, checkout))
	story := root.Sh(nil, "test ! -e '"+checkout+"/go.mod'; firebreak demo --keep /root/kept --driver "+testenv.Driver()+
		"; firebreak evidence verify /root/kept/shop-q1.bundle --key /root/kept/shop-q1.key")
	contains(t, story, "received 0 packets", "GET /proof", "The demo passed")
}

// It builds the last commit. Tests have no network, so the clone is given what set-up would download: Go, its
// modules, the linter, Firecracker, and the image's kernel and root. It builds the programs and the rest of the image.
func TestABuildFromAGitURLRunsTheDemo(t *testing.T) {
	checkout, root := string(testenv.Prefix()), installtest.OfThisMachine(t)
	output, err := exec.CommandContext(t.Context(), "go", "env", "GOROOT", "GOMODCACHE", "GOCACHE").Output()
	check(t, err)
	goEnv := strings.Split(string(output), "\n")
	root.Sh(installtest.Mounts{checkout: checkout}, `checkout='`+checkout+`'
		git config --system --add safe.directory '*'
		git clone --quiet "file://$checkout" /var/tmp/clone
		cd "$checkout"
		for cached in build/{image,stamps,venv} share/firebreak/images/base/{vmlinux,root.erofs} libexec; do
			if [ -e $cached ]; then cp -a --parents $cached /var/tmp/clone; fi
		done`)
	// An empty directory takes the checkout's place. What Go adds to its cache stays in the throwaway root.
	story := root.Sh(installtest.Mounts{checkout: t.TempDir(), "/var/tmp/clone/build/go": goEnv[0], "/var/tmp/modules": goEnv[1]},
		"cd /var/tmp/clone; GOMODCACHE=/var/tmp/modules GOCACHE='"+goEnv[2]+"' GOPROXY=off make demo; ls build/demo; git status --short")
	contains(t, story, "Packing the guest agent", "The demo passed")
	equal(t, "set-up left the clone as it was", strings.HasSuffix(story, "shop-q1.key"), true)
}
