package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/oci"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAComposeFileTakesNothingFromOutsideItsDirectoryUnlessThatIsListed(t *testing.T) {
	check, home := testenv.Check, t.TempDir()
	for _, dir := range []string{"private", "work/app/site", "work/app/spaced ", "work/app2"} {
		check(t, os.MkdirAll(home+"/"+dir, 0o700))
	}
	for link, target := range map[string]string{
		"work/app/conf": "../../private", "work/app/spaced": "../../private", "work/app/key": home + "/private/key", "work/app/current": "site", "shortcut": "work/app",
	} {
		check(t, os.Symlink(target, home+"/"+link))
	}
	check(t, os.WriteFile(home+"/private/key", []byte("A=hunter2"), 0o600))
	t.Setenv("HOME", home)
	t.Chdir(home + "/shortcut")
	read := func(options, service string) error {
		check(t, errors.Join(os.WriteFile("../e.yaml", []byte("name: a\nexpires: 1h\ncompose: {file: app/c.yaml, "+options+"}"), 0o600),
			os.WriteFile("c.yaml", []byte("services: {a: {"+service+"}}\nsecrets: {s: {file: ./key}}"), 0o600)))
		_, err := parseEither("../e.yaml")
		return err
	}
	for _, service := range []string{
		"image: i, volumes: ['./conf:/x:ro']", "image: i, volumes: ['./conf/key:/x:ro']", "image: i, volumes: ['./spaced :/x:ro']",
		"image: i, volumes: ['../../private:/x:ro']", "image: i, volumes: ['${HOME}/private:/x:ro']", "image: i, secrets: [s]",
		"image: i, env_file: key", "image: i, env_file: [{path: key, required: false}]", "image: 'oci:app/conf:v1'", "image: 'archive:${HOME}/private/key'",
		"image: 'archive:${HOME}/work/app/conf/../private/key'",
	} {
		if err := read("outside: app2", service); err == nil || !strings.HasPrefix(err.Error(), "app/c.yaml:") || !strings.Contains(err.Error(), "list it in compose.outside") {
			t.Errorf("%s: got %v", service, err)
		}
		if err := read("outside: ../private", service); err != nil {
			t.Errorf("%s, listed: %v", service, err)
		}
	}
	if err := read("", "image: i, volumes: ['../app2:/x:ro']"); err == nil {
		t.Error("a neighbour with a longer name counts as inside")
	}
	check(t, read("", "image: i, volumes: ['.:/a:ro', './current:/b:ro', '${HOME}/shortcut/site:/c:ro'], env_file: [{path: ../absent, required: false}]"))
	check(t, read("env_file: ../private/key, services: {a: {image: 'oci:../private', files: [{from: ../private, to: /x}]}}", "build: ."))

	unlinked, err := oci.TempFile()
	check(t, err)
	defer unlinked.Close()
	if err := read("", fmt.Sprintf("image: i, volumes: ['/dev/fd/%d:/x:ro']", unlinked.Fd())); err == nil {
		t.Error("a file with no path counts as absent")
	}
	check(t, os.Symlink("key", ".env"))
	if err := read("", "image: i"); err == nil || !strings.Contains(err.Error(), `"app/.env" leads to`) {
		t.Errorf("a link for .env: got %v", err)
	}
}

func TestAnImagesHealthCheckGetsTheTimeThatItAsksFor(t *testing.T) {
	for want, image := range map[string]oci.Healthcheck{
		"30s 10m0s":   {},
		"2m0s 21m30s": {Timeout: 2 * time.Minute, StartPeriod: 20 * time.Minute},
		"30s 50m0s":   {Interval: 5 * time.Minute, Retries: 10, Timeout: -1},
		"30s 24h0m0s": {Interval: 1 << 62, StartPeriod: 1 << 62, Retries: 1 << 30},
	} {
		check := checkOf(&image)
		if got := fmt.Sprint(check.GetTimeout().AsDuration(), check.GetDeadline().AsDuration()); got != want {
			t.Errorf("%+v: got %s, want %s", image, got, want)
		}
	}
}
