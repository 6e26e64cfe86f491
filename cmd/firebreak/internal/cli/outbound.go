package cli

import (
	"fmt"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// outboundOf describes an engagement's reviewer and webhooks.
func outboundOf(e *firebreakv1.Engagement) (lines []string) {
	add := func(label string, values ...string) { lines = append(lines, detailsOf(label, values)...) }
	if r := e.GetReviewer(); r != nil {
		add("reviewer", r.GetUrl()+": "+inWords("api", r.GetApi(), "model", r.GetModel(), "secret", r.GetSecret(), "action", r.GetAction()))
		add("  limit", inWords("interval", r.GetInterval().AsDuration().String(), "timeout", r.GetTimeout().AsDuration().String(),
			"window", counted(uint64(r.GetWindowBytes()), "byte"), "tokens", fmt.Sprint(r.GetTokens())))
		add("  address", r.GetAddresses()...)
		add("  rule", strings.Split(r.GetRules(), "\n")...)
	}
	for _, w := range e.GetWebhooks() {
		add("webhook", w.GetName()+": "+inWords("url", w.GetUrl(), "url_secret", w.GetUrlSecret(), "format", w.GetFormat(), "secret", w.GetSecret(),
			"events", strings.Join(w.GetEvents(), " "), "retry_for", w.GetRetryFor().AsDuration().String()))
		add("  address", w.GetAddresses()...)
	}
	return lines
}
