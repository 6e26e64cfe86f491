package engagement

import (
	"cmp"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	defaultReviewInterval = 15 * time.Second
	defaultReviewTimeout  = 2 * time.Minute
	maxReviewWait         = 24 * time.Hour
	defaultReviewTokens   = 5_000_000
	maxReviewRulesBytes   = 32 << 10

	minWindowBytes, defaultWindowBytes, maxWindowBytes = 8 << 10, 64 << 10, 1 << 20
)

func (r *reader) readReviewer(node *yaml.Node, e *firebreakv1.Engagement) {
	const path = "reviewer"
	fields := r.mapping(node, path, []string{"url", "api", "model", "secret", "addresses", "rules", "action", "interval", "timeout", "window", "tokens"})
	if node == nil || !r.require(node, fields, path+": ", "url", "api", "model") {
		return
	}
	base, addresses := r.endpoint(fields, path)
	duration := func(key string, otherwise time.Duration) *durationpb.Duration {
		return durationpb.New(cmp.Or(r.duration(fields[key], path+"."+key, maxReviewWait), otherwise))
	}
	window := cmp.Or(r.size(fields["window"], path+".window"), defaultWindowBytes)
	if window < minWindowBytes || window > maxWindowBytes {
		r.fail(fields["window"], "%s.window must be from %dKiB to %dMiB", path, minWindowBytes>>10, maxWindowBytes>>20)
	}
	e.Reviewer = &firebreakv1.Reviewer{
		Api: r.oneOf(fields["api"], path+".api", "anthropic", "openai"), Model: r.text(fields["model"], path+".model"),
		Secret: r.secretName(fields["secret"], path+".secret"), Addresses: addresses, Rules: r.reviewRules(fields["rules"]),
		Action:   cmp.Or(r.oneOf(fields["action"], path+".action", "alert", "pause-sandbox", "pause-engagement"), "alert"),
		Interval: duration("interval", defaultReviewInterval), Timeout: duration("timeout", defaultReviewTimeout),
		WindowBytes: uint32(window), Tokens: r.reviewTokens(fields["tokens"]),
	}
	if model := fields["model"]; model.Kind == yaml.ScalarNode && strings.TrimSpace(model.Value) == "" {
		r.fail(model, "%s.model is empty", path)
	}
	if base != nil {
		e.Reviewer.Url = callURL(base, e.GetReviewer().GetApi())
	}
}

// callURL completes a base URL as the API's own clients would. A whole one stays as it is.
func callURL(base *url.URL, api string) string {
	whole, path := *base, strings.TrimRight(base.Path, "/")
	switch {
	case api == "anthropic" && !strings.HasSuffix(path, "/messages"):
		path = strings.TrimSuffix(path, "/v1") + "/v1/messages"
	case api == "openai" && !strings.HasSuffix(path, "/chat/completions"):
		path = cmp.Or(path, "/v1") + "/chat/completions"
	}
	whole.Path = path
	return whole.String()
}

// reviewRules takes one text, or a list of them.
func (r *reader) reviewRules(node *yaml.Node) string {
	const path = "reviewer.rules"
	var rules []string
	size := 0
	for _, item := range r.items(node, path) {
		if item.Kind != yaml.ScalarNode {
			r.fail(item, "%s: each rule is one piece of text; put it in quotes", path)
		}
		if size += len(item.Value) + 1; size > maxReviewRulesBytes+1 {
			r.fail(node, "%s is longer than %d bytes", path, maxReviewRulesBytes)
			return ""
		}
		if !isNull(item) {
			rules = append(rules, strings.TrimSpace(item.Value))
		}
	}
	return strings.Join(rules, "\n")
}

var thousands = regexp.MustCompile(`^\d{1,3}(,\d{3})+$`)

func (r *reader) reviewTokens(node *yaml.Node) uint64 {
	if node == nil {
		return defaultReviewTokens
	}
	text := strings.ReplaceAll(r.text(node, "reviewer.tokens"), "_", "")
	if thousands.MatchString(text) {
		text = strings.ReplaceAll(text, ",", "")
	}
	tokens, err := strconv.ParseUint(text, 10, 62)
	if err != nil || tokens == 0 {
		r.fail(node, "reviewer.tokens must be a whole number above 0, such as 5_000_000")
	}
	return tokens
}
