package contexts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func two(current string) func() (*File, error) {
	return func() (*File, error) {
		return &File{version, current, map[string]Context{"a": {"a:1", "token-a", "ca-a", "tenant-a"}, "b": {Address: "b:1", Token: "token-b"}}}, nil
	}
}

func TestFlagsWinOverVariablesAndThoseOverTheCurrentContext(t *testing.T) {
	type s = Settings
	for want, given := range map[string][2]s{
		"{a {a:1 token-a ca-a tenant-a} false}": {},
		"{b {b:1 token-b  } false}":             {{}, {Context: "b"}},
		"{b {b:1 token-b  flag} false}":         {{Context: "b", Tenant: "flag"}, {Tenant: "env"}},
		"{b {b:1 token-b  } true}":              {{Context: "b"}, {Address: "c:1", Token: "token-c", CA: "ca-c", Tenant: "env"}},
		"{a {a:1 token-a ca-a tenant-a} true}":  {{Context: "a"}, {Context: "b", Token: "other"}},
		"{a {a:1 token-a mine env} false}":      {{}, {CA: "mine", Tenant: "env"}},
		"{a {a:1 mine ca-a tenant-a} false}":    {{}, {Context: "a", Token: "mine"}},
		"{a {a:1 token-a ca-a own} false}":      {{}, {Address: "a:1", Tenant: "own"}},
		"{ {c:1 token-c  } false}":              {{}, {Address: "c:1", Token: "token-c"}},
		"{ {   } false}":                        {{}, {DataDir: "d"}},
		"{ { mine  } false}":                    {{DataDir: "d"}, {Token: "mine"}},
		"{ {   } true}":                         {{DataDir: "d"}, {Context: "b", Token: "other"}},
		"{ {   flag} false}":                    {{Context: Dev, Tenant: "flag"}, {}},
		"set FIREBREAK_TOKEN too":               {{}, {Address: "c:1"}},
		"not be for the context a":              {{}, {Token: "whose"}},
		"not be for the context b":              {{Context: "b"}, {Token: "whose"}},
		`no context "c"`:                        {{Context: "c"}, {}},
		"give one of them":                      {{Context: "a", DataDir: "d"}, {}},
	} {
		choice, err := Choose(given[0], given[1], two("a"))
		if got := fmt.Sprint(choice, err); !strings.Contains(got, want) {
			t.Errorf("%+v: got %s, want %s", given, got, want)
		}
	}
}

func TestNoSettingsSendATokenToAnotherCluster(t *testing.T) {
	names, picks := []string{"", Dev, "a", "b"}, 0
	pick := func(from ...string) string {
		defer func() { picks /= len(from) }()
		return from[picks%len(from)]
	}
	for n := range 3 * 4 * 2 * 4 * 2 * 4 * 2 {
		picks = n
		current := pick(names[1:]...)
		flags := Settings{Context: pick(names...), DataDir: pick("", "d")}
		env := Settings{Context: pick(names...), DataDir: pick("", "d"), Address: pick("", "a:1", "b:1", "c:1"), Token: pick("", "variable")}
		choice, err := Choose(flags, env, two(current))
		if err != nil {
			continue
		}
		own := choice.Address == strings.TrimPrefix(choice.Token, "token-")+":1"
		if choice.Token == "variable" {
			own = choice.Address == env.Address || (env.Address == "" && choice.Address == env.Context+":1")
			own = own && (choice.Address != "" || env.Context == "" || env.Context == Dev)
		}
		if choice.Token != "" && !own {
			t.Errorf("with %s current, %+v and %+v give %+v", current, flags, env, choice)
		}
	}
}

func TestTheFileIsNotReadIfItHasNoSay(t *testing.T) {
	broken := func() (*File, error) { return nil, errors.New("broken") }
	for env, needed := range map[Settings]bool{{}: true, {DataDir: "d"}: false, {Context: Dev}: false, {Address: "c:1", Token: "t"}: false} {
		if _, err := Choose(Settings{}, env, broken); (err != nil) != needed {
			t.Errorf("%+v: %v", env, err)
		}
	}
}

func TestChangesAtOnceAreAllKeptPrivately(t *testing.T) {
	path := filepath.Join(t.TempDir(), "firebreak", "contexts.json")
	errs := make([]error, maxContexts+1)
	var all sync.WaitGroup
	for i := range errs {
		all.Go(func() {
			errs[i] = Update(path, func(f *File) error { return f.Set(fmt.Sprint("c", i), Change{Address: new("a:1")}) })
		})
	}
	all.Wait()
	f, err := Load(path)
	check(t, err)
	if refused := fmt.Sprint(errors.Join(errs...)); len(f.Contexts) != maxContexts || strings.Count(refused, "the limit") != 1 {
		t.Errorf("%d were kept; refused: %s", len(f.Contexts), refused)
	}
	info, err := os.Stat(path)
	check(t, err)
	if info.Mode().Perm() != 0o600 {
		t.Errorf("its mode is %v", info.Mode())
	}
	check(t, os.Chmod(path, 0o640))
	if _, err := Load(path); err == nil || !strings.Contains(err.Error(), "chmod 600") {
		t.Errorf("a file that others can read: %v", err)
	}
}

func TestAFileThatIsNotUnderstoodIsLeftAsItIs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "contexts.json")
	for text, want := range map[string]string{
		`{"contexts": [], "version": 2}`:                     "has version 2",
		`{"contexts": {}}`:                                   "lacks its version",
		`{"version": 1, "contexts": null}`:                   "or its contexts",
		`{"version": 1,`:                                     "mend it",
		`{"version": 1, "contexts": {"a": {"token": "t"}}} `: "the address of a",
	} {
		check(t, os.WriteFile(path, []byte(text), 0o600))
		err := Update(path, func(f *File) error { return f.Use(Dev) })
		after, _ := os.ReadFile(path)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) || string(after) != text {
			t.Errorf("%s: %v, and it is now %s", text, err, after)
		}
	}
}

func TestMistakesInAContextAreRefused(t *testing.T) {
	f, _ := two("b")()
	address := new("c:1")
	for want, err := range map[string]error{
		"give a token too":  f.Set("b", Change{Address: address}),
		"cannot be changed": f.Set(Dev, Change{Address: address}),
		"63 letters":        f.Set("$(c)", Change{Address: address}),
		`and not ""`:        f.Set("c", Change{}),
		`not "https://c:1"`: f.Set("c", Change{Address: new("https://c:1")}),
		"one word":          f.Set("c", Change{Address: address, Token: new("a\nb")}),
		"PEM certificates":  f.Set("c", Change{Address: address, CA: new("ca.pem")}),
		"is not a name":     f.Set("c", Change{Address: address, Tenant: new("a b")}),
		`no context "c"`:    f.Use("c"),
		`no context "d"`:    f.Delete("d"),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	check(t, f.Set("b", Change{Address: new("c:1, [2001:db8::1]:7443"), Token: new("token-c")}))
	if check(t, f.Delete("b")); f.Current != Dev || len(f.Contexts) != 1 {
		t.Errorf("after the current one was deleted: %+v", f)
	}
}
