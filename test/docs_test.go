package test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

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

var (
	fencedBlock = regexp.MustCompile("(?s)```(\\w*)\n(.*?)```")
	yamlName    = regexp.MustCompile("`([\\w-]+\\.yaml)`")
	// The tests' own set-up has done what these do.
	doneBySetUp = regexp.MustCompile(`(?m)^(make |bin/firebreak dev$).*$`)
)

// typedScript is what a reader of a page types. Each block of YAML goes into the file that the text has named last.
func typedScript(t *testing.T, page string) string {
	t.Helper()
	var text strings.Builder
	for _, at := range fencedBlock.FindAllStringSubmatchIndex(page, -1) {
		switch language, block := page[at[2]:at[3]], page[at[4]:at[5]]; language {
		case "sh":
			text.WriteString(doneBySetUp.ReplaceAllString(block, ""))
		case "yaml":
			names := yamlName.FindAllStringSubmatch(page[:at[0]], -1)
			fmt.Fprintf(&text, "cat >%s <<'END'\n%sEND\n", names[len(names)-1][1], block)
		default:
			t.Errorf("nothing runs this block of %q:\n%s", language, block)
		}
	}
	return text.String()
}

// So does the getting-started page.
func TestTheREADMEWorksAsWritten(t *testing.T) {
	w := private(t)
	readme, tutorial := read(t, "README.md"), read(t, "docs/getting-started.md")
	contains(t, strings.Join(strings.SplitN(readme, "\n", 25)[:24], "\n"), "make demo", "make test")
	// A command that the text only names must be in a block too. The world starts dev.
	for _, match := range regexp.MustCompile("`(?:bin/)?(firebreak [^`]+)`").FindAllStringSubmatch(fencedBlock.ReplaceAllString(readme+tutorial, ""), -1) {
		if !strings.Contains(typedScript(t, readme+tutorial)+"firebreak dev", match[1]) {
			t.Errorf("nothing runs %q", match[1])
		}
	}
	shop, err := w.AddNode("198.51.100.2")
	check(t, err)
	check(t, errors.Join(shop.ServeHTTP(80, "the lab's shop"), w.start()))
	follow := func(t *testing.T, page, last string) run {
		dir := t.TempDir()
		check(t, errors.Join(os.Symlink(filepath.Dir(w.dev.Program), dir+"/bin"), os.Symlink(filepath.Join(string(testenv.Prefix()), "share"), dir+"/share")))
		cmd := exec.CommandContext(t.Context(), "bash", "-eo", "pipefail", "-c", typedScript(t, page)+last)
		cmd.Dir, cmd.Env = dir, w.dev.Command(t.Context()).Env
		cmd.WaitDelay = time.Second // A failure may leave a watch behind.
		r := w.finish(t, cmd)
		if r.exit != 0 {
			t.Fatalf("%+v", r)
		}
		return r
	}
	t.Run("GettingStarted", func(t *testing.T) {
		r := follow(t, tutorial, "cat scan.xml; test -s practice.html")
		contains(t, r.stdout, "in 198.51.100.2:443", "out 198.51.100.9 excluded", `portid="8080"><state state="open"`, "the first item",
			"POST", "Noted.", "found /backup", "verified practice.bundle", "sealed")
		contains(t, r.stderr, "this run is the engagement practice-", "198.51.100.9:8080", "not in scope")
	})
	t.Run("README", func(t *testing.T) {
		r := follow(t, readme, "cat scan.xml shop.html")
		contains(t, r.stdout, "in 198.51.100.2:443 in scope by 198.51.100.0/28", "out 198.51.100.9 excluded", "the lab's shop", "command.end", "└── sb-",
			`portid="80"><state state="open"`, "GET /proof", "only a drill", "0 arrived", "UpdatePlatformRules")
		contains(t, r.stderr, "not in scope")
	})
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
