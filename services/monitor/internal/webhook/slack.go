package webhook

import (
	"cmp"
	"fmt"
	"strings"
	"unicode"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// These keep a message under the 4,000 characters at which Slack splits one, which would open a span.
const (
	slackItems = 4
	spanBytes  = 250
)

var headlines = map[string]string{
	"hold.open": "Waiting for approval", "alert": "Alert", "halt.pause": "Paused", "halt.resume": "Resumed", "halt.kill": "Killed",
}

// A slackMessage has no blocks, since servers that only resemble Slack would show nothing of them.
type slackMessage struct {
	Text        string `json:"text"`
	Parse       string `json:"parse"`
	LinkNames   bool   `json:"link_names"`
	UnfurlLinks bool   `json:"unfurl_links"`
	UnfurlMedia bool   `json:"unfurl_media"`
}

func (m *message) forSlack() slackMessage {
	lines := []string{fmt.Sprintf("Firebreak: %s in %s", headlines[m.Type], span(m.Data.Tenant+"/"+m.Data.Engagement))}
	shown := m.Data.Events[:min(len(m.Data.Events), slackItems)]
	for _, e := range shown {
		line := fmt.Sprintf("• event %d", e.ID)
		for _, part := range [][2]string{
			{"hold", e.Hold}, {"detector", e.Detector}, {"action", e.Action}, {"target", e.Target}, {"by", e.Actor}, {"from", cmp.Or(e.Replica, e.Sandbox)},
			{"for", cmp.Or(strings.TrimSpace(e.Method+" "+e.URL), e.Destination)}, {"reason", e.Reason},
		} {
			if strings.TrimSpace(part[1]) != "" {
				line += ", " + part[0] + " " + span(part[1])
			}
		}
		lines = append(lines, line)
	}
	if more := m.Data.Count - uint64(len(shown)); more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more, up to event %d", more, m.Data.LastEvent))
	}
	return slackMessage{Text: strings.Join(lines, "\n"), Parse: "none"}
}

var inert = map[rune]string{'&': "&amp;", '<': "&lt;", '>': "&gt;", '`': "'", '@': "[@]", '#': "[#]"}

// span makes text a span of code, in which nothing formats, and which it cannot end. Mentions and links work
// even there, so what they are made of is put in brackets, as is usual for hostile addresses.
func span(text string) string {
	runes := []rune(plain.Line(strings.TrimSpace(text)))
	var out strings.Builder
	for i, c := range runes {
		piece := cmp.Or(inert[c], string(c))
		if strings.ContainsRune(".:。．｡", c) && i+1 < len(runes) && !unicode.IsSpace(runes[i+1]) {
			piece = "[" + piece + "]"
		}
		if out.Len()+len(piece) > spanBytes {
			out.WriteString("…")
			break
		}
		out.WriteString(piece)
	}
	if strings.HasSuffix(out.String(), `\`) { // To some readers it would escape the span's end.
		out.WriteString(" ")
	}
	return "`" + out.String() + "`"
}
