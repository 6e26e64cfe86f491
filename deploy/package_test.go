package deploy

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	check = testenv.Check
	roles = []string{"etcd", "scheduler", "monitor", "listener", "proxy", "nodeagent"}
)

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func contains(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("missing %q in:\n%s", want, text)
		}
	}
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)))
	return path
}

// smallPackage has stand-ins for the program and the images, for scale. All else in it is real.
func smallPackage(t *testing.T, version string) string {
	prefix := t.TempDir()
	for _, path := range []string{"bin/firebreak", "share/firebreak/images/base/image.json", "share/firebreak/lab/shop/index.json", "share/firebreak/lab/nginx/index.json"} {
		write(t, filepath.Join(prefix, path), "#!/bin/sh\necho "+version+"\n")
	}
	return installtest.Package(t, prefix, "FIREBREAK_DEB_VERSION="+version)
}

// fakeSystemd makes maintainer scripts believe that systemd runs, and notes what they ask of it.
const fakeSystemd = `mkdir -p /run/systemd/system
printf '#!/bin/sh\necho "$@" >>/run/asked\n' | tee /usr/sbin/systemctl >/usr/sbin/deb-systemd-invoke
chmod +x /usr/sbin/systemctl /usr/sbin/deb-systemd-invoke`

func TestInstallingStartsNothingAndNoUpgradeOrRemovalLosesData(t *testing.T) {
	root := installtest.OfThisMachine(t)
	root.Sh(nil, fakeSystemd)
	root.Install(smallPackage(t, "1.0"))
	equal(t, "enabled units", root.Sh(nil, "find /etc/systemd -name 'firebreak*'"), "")
	equal(t, "files that differ from the package's", root.Sh(nil, "dpkg --verify firebreak"), "")
	equal(t, "files that others than root may change", root.Sh(nil, `find /usr/bin/firebreak /usr/{share,libexec}/firebreak /etc/firebreak ! -user root -o -perm /022`), "")
	equal(t, "the lab's images", root.Sh(nil, "ls /usr/share/firebreak/lab"), "shop")
	equal(t, "distinct users", root.Sh(nil, "for s in etcd scheduler monitor listener proxy; do id -u firebreak-$s; done | sort -u | wc -l"), "5")

	const data = "cat /etc/firebreak/monitor.yaml /var/lib/firebreak/monitor/signing.key; stat -c %U /var/lib/firebreak/monitor"
	root.Sh(nil, `echo edited >/etc/firebreak/monitor.yaml; install -d -o firebreak-monitor /var/lib/firebreak/monitor
		echo key >/var/lib/firebreak/monitor/signing.key
		mkdir -p /etc/systemd/system/multi-user.target.wants
		ln -s /lib/systemd/system/firebreak@.service /etc/systemd/system/multi-user.target.wants/firebreak@monitor.service`)
	root.Install(smallPackage(t, "2.0"))
	equal(t, "the program after an upgrade", root.Sh(nil, "firebreak"), "2.0")
	equal(t, "the data after an upgrade", root.Sh(nil, data), "edited\nkey\nfirebreak-monitor")
	equal(t, "what installing and upgrading asked of systemd", root.Sh(nil, "sort -u /run/asked"), "--system daemon-reload")

	root.Sh(nil, "dpkg --purge firebreak; test ! -e /usr/bin/firebreak -a ! -e /usr/share/firebreak")
	equal(t, "the data after a purge", root.Sh(nil, data), "edited\nkey\nfirebreak-monitor")
	equal(t, "units that are left", root.Sh(nil, "find /etc/systemd /lib/systemd -name 'firebreak*'"), "")
	asked := root.Sh(nil, "cat /run/asked")
	for _, role := range roles {
		contains(t, asked, "stop firebreak@"+role+".service")
	}
}

func TestThePackageIsReproducibleAndRefusesBadInput(t *testing.T) {
	first, errFirst := os.ReadFile(smallPackage(t, "1.0") + "/firebreak.deb")
	second, errSecond := os.ReadFile(smallPackage(t, "1.0") + "/firebreak.deb")
	check(t, errors.Join(errFirst, errSecond))
	equal(t, "two builds are the same", string(first) == string(second), true)

	for variable, want := range map[string]string{
		"FIREBREAK_DEB_VERSION=one two": "must be a Debian version", "FIREBREAK_DEB_MAINTAINER=A <a@a.test>\nEssential: yes": "must be a name",
	} {
		cmd := exec.CommandContext(t.Context(), installtest.Checkout("scripts/build-deb.sh"), t.TempDir())
		cmd.Env = append(os.Environ(), variable)
		output, err := cmd.CombinedOutput()
		equal(t, variable+" fails", err != nil, true)
		contains(t, string(output), want)
	}
	output, _ := exec.CommandContext(t.Context(), installtest.Checkout("scripts/build-deb.sh"), t.TempDir(), t.TempDir()).CombinedOutput()
	contains(t, string(output), "bin/firebreak; run `make setup`")
}

func TestSystemdAcceptsTheUnitsAndFindsThemHardened(t *testing.T) {
	root := installtest.OfThisMachine(t)
	root.Install(smallPackage(t, "1.0"))
	for _, role := range roles {
		unit := "firebreak@" + role + ".service"
		// It only warns of a key that it does not know, and it warns of the machine's own units too.
		equal(t, "warnings about "+unit, root.Sh(nil, "systemd-analyze verify --man=no "+unit+" 2>&1 | sed -n /firebreak/p"), "")
		// Out of 100. An empty unit has 96.
		most := 20
		if role == "nodeagent" {
			most = 55
		}
		report := root.Sh(nil, fmt.Sprintf("systemd-analyze security --offline=true --threshold=%d --no-pager /lib/systemd/system/%s", most, unit))
		t.Log(report[strings.LastIndex(report, "Overall"):])
	}
	// What systemd makes of the files, drop-ins and all.
	dump := func(role string) string {
		return root.Sh(nil, "SYSTEMD_LOG_LEVEL=debug systemd-analyze verify --man=no firebreak@"+role+".service 2>/dev/null")
	}
	contains(t, dump("nodeagent"), "KillMode: process", "OOMPolicy: continue", "Restart: always")
	contains(t, dump("proxy"), "User: firebreak-proxy", "CapabilityBoundingSet: cap_net_raw\n", "AmbientCapabilities: cap_net_raw\n")
	contains(t, dump("listener"), "User: firebreak-listener", "AmbientCapabilities: cap_net_bind_service\n")
}

// load checks a configuration as its service does before it starts.
func load(t *testing.T, role, path string) service.Config {
	t.Helper()
	config, err := service.LoadConfig(path)
	check(t, err)
	check(t, config.Storage.Check())
	if role == "nodeagent" {
		check(t, config.NodeAgent.Check())
	}
	equal(t, "the directory of the "+role, config.Dir, "/var/lib/firebreak/"+role)
	return config
}

func TestEachExampleLoadsWithAndWithoutItsOptionalKeys(t *testing.T) {
	optional := regexp.MustCompile(`(?m)^( *)#( *\w+:( |$))`)
	for _, role := range roles {
		path := "examples/" + role + ".yaml"
		equal(t, "the uid in "+path+", whose unit chooses the user", load(t, role, path).UID, 0)
		text, err := os.ReadFile(path)
		check(t, err)
		load(t, role, write(t, t.TempDir()+"/"+path, optional.ReplaceAllString(string(text), "$1$2")))
	}
}

func TestLintianAcceptsThePackage(t *testing.T) {
	const uncompressed = "uses-no-compression-for-control-tarball,uses-no-compression-for-data-tarball" // As only the tests' is.
	deb := installtest.Package(t, string(testenv.Prefix()))
	t.Log(installtest.OfDebian(t, "validators").Sh(installtest.Mounts{"/mnt": deb},
		"TMPDIR=/var/tmp lintian --allow-root --fail-on error,warning --tag-display-limit 0 --suppress-tags "+uncompressed+" /mnt/firebreak.deb"))
}

// Buildah is given set-up's Debian as the base, which has the package's dependencies, since tests have no network.
func TestTheContainerFileBuildsAnImageThatRuns(t *testing.T) {
	mounts := installtest.Mounts{
		"/mnt": installtest.Package(t, string(testenv.Prefix())), "/srv/debian.tar": installtest.Tool(t, "depends.tar"),
		"/srv/Containerfile": installtest.Checkout("deploy/Containerfile"),
	}
	output := installtest.OfDebian(t, "validators").Sh(mounts, `export TMPDIR=/var/tmp BUILDAH_ISOLATION=chroot
		buildah() { command buildah --root /var/tmp/containers --storage-driver overlay "$@"; }
		base=$(buildah from scratch)
		buildah add --quiet $base /srv/debian.tar /
		buildah commit --quiet $base base
		buildah build --pull=never --build-arg BASE=localhost/base --file /srv/Containerfile --tag firebreak /mnt
		buildah run $(buildah from --pull=never localhost/firebreak) sh -ec 'echo user $(id -u); touch /var/lib/firebreak/new
			test ! -e /deb/firebreak.deb; ls /usr/share/firebreak/images/base; openssl version; firebreak serve --help'`)
	contains(t, output, "user 65532", "root.erofs", "OpenSSL", "Run one service")
}
