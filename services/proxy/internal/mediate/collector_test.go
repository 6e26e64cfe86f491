package mediate

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/otlp"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

// A countingLog always has room.
type countingLog struct {
	Standing
	events int
}

func (l *countingLog) AppendPaced(context.Context, *firebreakv1.Event) { l.events++ }

func TestAFloodOfSpansIsRecordedSlowlyAndWhole(t *testing.T) {
	for _, c := range []struct {
		spans, size int
		least, most time.Duration
	}{
		{spans: 1000, size: 100},
		{spans: 30_000, size: 1, least: 19 * time.Second, most: 30 * time.Second},
		{spans: 60, size: 1 << 20, least: 18 * time.Second, most: 21 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			log := &countingLog{}
			s := &Session{ctx: t.Context(), sandbox: NewSandbox(Engagement{Standing: log, Vault: vault.New(vault.Config{})}, nil)}
			request, start := httptest.NewRequestWithContext(t.Context(), http.MethodPost, otlp.Path, nil), time.Now()
			for i := range c.spans {
				testenv.Check(t, s.takeSpans(request, func() ([]trajectory.Span, error) {
					return otlp.Read(fmt.Appendf(nil, `{"resourceSpans": [{"scopeSpans": [{"spans": [{"attributes": [{"key": "gen_ai.prompt", "value": {"stringValue": "%d%s"}}]}]}]}]}`,
						i, strings.Repeat("a", c.size)), true)
				}))
			}
			if took := time.Since(start); took < c.least || took > c.most || log.events < c.spans {
				t.Errorf("%d spans of %d bytes took %v, and gave %d events", c.spans, c.size, took, log.events)
			}
		})
	}
}
