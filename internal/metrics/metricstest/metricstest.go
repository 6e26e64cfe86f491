// Package metricstest reads metrics as Prometheus is given them.
package metricstest

import (
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A Page is one scrape.
type Page struct {
	Text string
	// Series has each value, by its line's name and labels.
	Series map[string]float64
	t      *testing.T
}

// Scrape returns what this process would serve in a role.
func Scrape(t *testing.T, role pki.Role) Page {
	t.Helper()
	reply := httptest.NewRecorder()
	metrics.Handler(role).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return Parse(t, reply.Body.String())
}

// Parse reads Prometheus's text format.
func Parse(t *testing.T, text string) Page {
	t.Helper()
	p := Page{text, map[string]float64{}, t}
	for line := range strings.Lines(text) {
		if i := strings.LastIndexByte(line, ' '); !strings.HasPrefix(line, "#") {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[i+1:]), 64)
			testenv.Check(t, err)
			p.Series[line[:i]] = value
		}
	}
	return p
}

// Since returns how each series has changed.
func (p Page) Since(before Page) Page {
	changes := Page{Series: map[string]float64{}, t: p.t}
	for name, value := range p.Series {
		changes.Series[name] = value - before.Series[name]
	}
	return changes
}

// Want fails the test unless it has these series, with these values.
func (p Page) Want(wanted map[string]float64) {
	p.t.Helper()
	for name, want := range wanted {
		if got, found := p.Series[name]; got != want || !found {
			p.t.Errorf("%s is %v (found: %v), and should be %v", name, got, found, want)
		}
	}
}

// Promtool runs Prometheus's own checker, which set-up installs, and fails the test if that does.
func Promtool(t *testing.T, input string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %q: %v\n%s", args, err, output)
	}
}
