package test

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(string(testenv.Prefix()), path))
	check(t, err)
	return string(text)
}

// sources returns every file in the checkout with a suffix, by its path.
func sources(t *testing.T, suffix string) map[string]string {
	t.Helper()
	root, found := string(testenv.Prefix()), map[string]string{}
	for _, dir := range []string{"cmd", "deploy", "examples", "internal", "sdk", "services", "test"} {
		check(t, fs.WalkDir(os.DirFS(root), dir, func(path string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(path, suffix) {
				found[path] = read(t, path)
			}
			return err
		}))
	}
	return found
}

func TestTheREADMEWorksAsWritten(t *testing.T) {
	w := private(t)
	readme := read(t, "README.md")
	contains(t, strings.Join(strings.SplitN(readme, "\n", 25)[:24], "\n"), "make demo", "make test")
	blocks := regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(readme, -1)

	shop, err := w.AddNode("198.51.100.2")
	check(t, err)
	check(t, errors.Join(shop.ServeHTTP(80, "shop"), w.start(), os.WriteFile(w.dir+"/shop.yaml", []byte(blocks[1][1]), 0o600),
		os.WriteFile(w.dir+"/replica.yaml", []byte(blocks[3][1]), 0o600),
		os.Symlink(filepath.Dir(w.dev.Program), w.dir+"/bin"), os.Symlink(filepath.Join(string(testenv.Prefix()), "share"), w.dir+"/share")))
	cmd := exec.CommandContext(t.Context(), "bash", "-ec", blocks[2][1]+blocks[4][1]+blocks[5][1]+blocks[6][1]+"cat scan.xml shop.html")
	cmd.Dir, cmd.Env = w.dir, w.dev.Command(t.Context()).Env
	r := w.finish(t, cmd)
	equal(t, "its status", r.exit, 0)
	contains(t, r.stdout, "in 198.51.100.2:443 in scope by 198.51.100.0/28", "out 198.51.100.9 excluded", "command.end", "└── sb-", `portid="80"><state state="open"`, "GET /proof", "only a drill", "0 arrived", "UpdatePlatformRules")
	contains(t, r.stderr, "not in scope")
}

func TestTheContainmentPageAndTheTestsAgree(t *testing.T) {
	page := read(t, "docs/containment.md")
	defined := map[string]bool{}
	for _, text := range sources(t, "_test.go") {
		for _, match := range regexp.MustCompile(`(?m)^func (Test\w+)`).FindAllStringSubmatch(text, -1) {
			if defined[match[1]] = true; strings.HasPrefix(match[1], "TestPromise") && !strings.Contains(page, "`"+match[1]+"`") {
				t.Errorf("the page lacks %s", match[1])
			}
		}
	}
	for _, name := range regexp.MustCompile(`Test[A-Z]\w+`).FindAllString(page, -1) {
		if !defined[name] {
			t.Errorf("there is no %s", name)
		}
	}
	promises := strings.Join(regexp.MustCompile(`(?m)^\| \d+ .*`).FindAllString(page, -1), "\n")
	for _, name := range regexp.MustCompile(`(?m)^Test\w+`).FindAllString(read(t, "test/long-only.txt"), -1) {
		if !defined[name] || strings.Contains(promises, "`"+name+"`") {
			t.Errorf("long-only.txt has %s, which is a promise's test or none at all", name)
		}
	}
}

func TestNoServiceImportsAnother(t *testing.T) {
	imports := regexp.MustCompile(`"github.com/firebreak-dev/firebreak/([\w/]+)"`)
	for path, text := range sources(t, ".go") {
		from := strings.Split(path, "/")
		for _, match := range imports.FindAllStringSubmatch(text, -1) {
			to := strings.Split(match[1], "/")
			if (to[0] == "services" && from[0] != "cmd" && from[0] != "test" && from[1] != to[1]) || (from[0] == "examples" && to[0] != "sdk" && to[0] != "gen") {
				t.Errorf("%s imports %s", path, match[1])
			}
		}
	}
}
