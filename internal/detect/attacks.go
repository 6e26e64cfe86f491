package detect

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// attackBytes is how much of each part of a request is read.
const attackBytes = 8 << 10

// A shape is a kind of probe. Its pattern is tried only on text that has one of its hints.
type shape struct {
	name    string
	hints   []string
	pattern *regexp.Regexp
}

var shapes = []shape{
	{"SQL injection", []string{"select", "'", "sleep(", "waitfor", "and ", "or "}, regexp.MustCompile(
		`\bunion(\s|/\*.*?\*/)+(all\s+)?select\b|'\)*\s*(or|and)\s+['(]*\w+'?\s*(=|like\b)|\b(or|and)\s+\d+\s*=\s*\d+|\b(pg_)?sleep\(\d+\)|\bwaitfor\s+delay\s+'|'\s*;\s*(drop|select|insert|update)\s`)},
	{"script injection", []string{"<", "javascript:"}, regexp.MustCompile(`<script[\s>/]|<\w+[\s/][^>]*\bon(error|load|focus|toggle|mouseover)\s*=|javascript:\s*\w+[(.]`)},
	{"path traversal", []string{"..", "/etc/", "win.ini"}, regexp.MustCompile(`(\.\.;?[/\\]+){3}|/etc/(passwd|shadow)\b|[/\\]win\.ini\b`)},
	{"command injection", []string{";", "|", "`", "$(", "&&"}, regexp.MustCompile(
		"(;|\\||`|\\$\\(|&&)\\s*((id|whoami|uname)\\s*($|[`);|&#]|-\\w)|(cat|curl|wget|nc|nslookup|ping|sleep|bash|sh)\\s+[-/\\w])")},
	{"template or lookup injection", []string{"{", "<%="}, regexp.MustCompile(`\$\{jndi:|\$\{\$\{|(\{\{|[$#]\{|<%=)\s*\d+\s*\*\s*'?\d+|\{\{[^}]*__(class|globals)__`)},
	{"an external entity", []string{"<!entity"}, regexp.MustCompile(`<!entity\s[^>]*\b(system|public)\s`)},
}

// shapeOf returns what some text looks like, or "".
func shapeOf(text []byte) string {
	text = bytes.ToLower(bytes.ReplaceAll(unescaped(text[:min(len(text), attackBytes)]), []byte("+"), []byte(" ")))
	for _, s := range shapes {
		if slices.ContainsFunc(s.hints, func(hint string) bool { return bytes.Contains(text, []byte(hint)) }) && s.pattern.Match(text) {
			return s.name
		}
	}
	return ""
}

// A browser tells a dependency the URL of the target's page, with whatever was tried in it. The rest are
// in most requests, and would only cost time.
var unsuspected = []string{"Referer", "Host", "Accept", "Accept-Encoding", "Accept-Language"}

// watchAttacks looks for probes that are aimed at anything but the target.
func (w *Watcher) watchAttacks(o *observed) {
	if o.channel == policy.ChannelTarget || len(o.GetBodies()) == 0 || (o.fromTarget() && w.staysInside(o)) {
		return
	}
	head, content := o.request()
	target, fields := splitHead(head)
	name := shapeOf(target)
	eachValue(fields, unsuspected, func(value []byte) {
		if name == "" {
			name = shapeOf(value)
		}
	})
	// Probes are what an agent talks about, to its model and to other agents, and what it has the listener serve.
	isTalk := o.channel == policy.ChannelModel || o.channel == policy.ChannelBoard || o.channel == policy.ChannelListener
	if name == "" && !isTalk {
		name = shapeOf(unpacked(content, attackBytes))
	}
	if name != "" {
		w.report(spec.Attack, o.host, "%s, on the %s channel, looks like %s", o, o.channel, name)
	}
}
