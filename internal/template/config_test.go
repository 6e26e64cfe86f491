package template

import (
	"fmt"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

type config = firebreakv1.ImageConfig

func TestAnEntrypointAndACommandCombineAsInDocker(t *testing.T) {
	image := &config{Entrypoint: []string{"entry"}, Command: []string{"cmd"}}
	for want, over := range map[string]*config{
		"entry cmd": nil, "entry new": {Command: []string{"new"}}, "other": {Entrypoint: []string{"other"}},
		"new": {Entrypoint: []string{""}, Command: []string{"new"}}, "": {Entrypoint: []string{""}},
	} {
		if got := strings.Join(Main(Override(image, over)), " "); got != want {
			t.Errorf("with %v: got %q, want %q", over, got, want)
		}
	}
}

func TestACommandOverridesTheImageButTheImageCannotUndoTrust(t *testing.T) {
	image := &config{User: "app", Directory: "/srv", Env: map[string]string{"A": "1", "B": "1", "SSL_CERT_FILE": "/own", trust.JavaVariable: "-Xss1m"}}
	got := Apply(image, &firebreakv1.CommandSpec{Directory: "sub", Env: map[string]string{"B": "2"}})
	if want := "app /srv/sub map[A:1 B:2 JAVA_TOOL_OPTIONS:-Xss1m " + trust.Variables[trust.JavaVariable] + "]"; fmt.Sprint(got.GetUser(), " ", got.GetDirectory(), " ", got.GetEnv()) != want {
		t.Errorf("got %v, want %s", got, want)
	}
	got = Apply(image, &firebreakv1.CommandSpec{User: "root", Directory: "/", Env: map[string]string{"SSL_CERT_FILE": "/mine"}})
	if got.GetUser() != "root" || got.GetDirectory() != "/" || got.GetEnv()["SSL_CERT_FILE"] != "/mine" {
		t.Errorf("got %v", got)
	}
}

func TestAConfigurationThatCouldNotRunIsRefused(t *testing.T) {
	for why, bad := range map[string]*config{
		"the limit is":      {Command: []string{strings.Repeat("x", MaxConfigBytes)}},
		"a variable's name": {Env: map[string]string{"": "x"}},
		"has a NUL":         {Env: map[string]string{"A": "\x00"}},
		"must start with /": {Directory: "srv"},
	} {
		if err := Check(bad); !strings.Contains(fmt.Sprint(err), why) {
			t.Errorf("got %v; want an error about %q", err, why)
		}
	}
}
