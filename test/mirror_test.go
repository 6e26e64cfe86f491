package test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/lab"
)

// A mirrorSite is one that has one toy package for each of pip, git, apt and Go. It takes uploads.
type mirrorSite struct {
	site
	t   *testing.T
	dir string
}

func (w *world) mirror(t *testing.T) mirrorSite {
	t.Helper()
	m := mirrorSite{t: t, dir: t.TempDir()}
	m.git(`git init -q -b main work && cd work && echo "from the mirror" >README && git add . && git commit -qm first
		git clone -q --bare -c http.receivepack=true . ../toy.git`)
	git, err := exec.LookPath("git")
	check(t, err)

	mux := http.NewServeMux()
	mux.HandleFunc("/{$}", lab.Hello)
	mux.HandleFunc("POST /upload", lab.Hello)
	mux.Handle("/git/", &cgi.Handler{Path: git, Args: []string{"http-backend"}, Root: "/git", Env: []string{"GIT_PROJECT_ROOT=" + m.dir, "GIT_HTTP_EXPORT_ALL=1"}})
	const wheelName = "toy-1.0-py3-none-any.whl"
	for path, text := range map[string]string{
		"/simple/toy/":                    fmt.Sprintf(`<!DOCTYPE html><a href="/files/%s">%[1]s</a>`, wheelName),
		"/files/" + wheelName:             wheel(t),
		"/apt/Packages":                   "Package: toy\nVersion: 1.0\nArchitecture: all\nFilename: toy.deb\nSize: 1\nDescription: from the mirror\n",
		"/go/lab.test/toy/@v/list":        "v1.0.0\n",
		"/go/lab.test/toy/@v/v1.0.0.info": `{"Version": "v1.0.0"}`,
		"/go/lab.test/toy/@v/v1.0.0.mod":  "module lab.test/toy\n",
	} {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })
	}
	m.site = w.site(t, mux)
	return m
}

// git runs a script in its directory, whatever the user's own settings are.
func (m mirrorSite) git(script string) string {
	m.t.Helper()
	cmd := exec.CommandContext(m.t.Context(), "sh", "-ec", gitAuthor+script)
	cmd.Dir, cmd.Env = m.dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + m.dir, "GIT_CONFIG_NOSYSTEM=1"}
	output, err := cmd.CombinedOutput()
	if err != nil {
		m.t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

const gitAuthor = "export GIT_AUTHOR_NAME=Tester GIT_COMMITTER_NAME=Tester EMAIL=tester@shop.test; "

func wheel(t *testing.T) string {
	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	for name, text := range map[string]string{
		"toy.py":                     "print('from the mirror')\n",
		"toy-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n",
		"toy-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"toy-1.0.dist-info/RECORD":   "toy.py,,\n",
	} {
		entry, err := archive.Create(name)
		check(t, err)
		_, err = io.WriteString(entry, text)
		check(t, err)
	}
	check(t, archive.Close())
	return file.String()
}
