package engagement

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
)

var (
	tokensPattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(|k|m|b)$`)
	tokenUnits    = map[string]float64{"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
	toolPattern   = regexp.MustCompile(`^[A-Za-z][\w.:-]{0,63}$`)
)

func (r *reader) tokens(node *yaml.Node, path string) uint64 {
	if match := tokensPattern.FindStringSubmatch(strings.ToLower(strings.ReplaceAll(r.text(node, path), "_", ""))); match != nil {
		if n, _ := strconv.ParseFloat(match[1], 64); n*tokenUnits[match[2]] >= 1 && n*tokenUnits[match[2]] <= 1e15 {
			return uint64(n*tokenUnits[match[2]] + 0.5)
		}
	}
	if node != nil {
		r.fail(node, "%s must be a number of tokens above 0, such as 500000, 500k or 2.5M; for no budget, leave it out", path)
	}
	return 0
}

func (r *reader) providerTools(node *yaml.Node, path string) (names []string) {
	for _, item := range r.items(node, path) {
		text := r.text(item, path)
		if !toolPattern.MatchString(text) {
			r.fail(item, "%s: %.80q is not a name such as web_search, web_fetch, url_fetch, code_execution or mcp; each is allowed by its own", path, text)
		} else if name := trajectory.ProviderTool(text); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// ModelTerms returns the terms of an engagement's model channel, or nil.
func ModelTerms(e *firebreakv1.Engagement) *firebreakv1.Channel {
	for _, c := range e.GetChannels() {
		if c.GetName() == string(policy.ChannelModel) {
			return c
		}
	}
	return nil
}

// noteModel says what the model channel lets through unseen.
func noteModel(e *firebreakv1.Engagement, note func(string, ...any)) {
	model := ModelTerms(e)
	if tools := model.GetProviderTools(); len(tools) > 0 {
		note("the model's provider may act for sandboxes (%.200s), and that egress is unmediated", strings.Join(tools, ", "))
	}
	if len(model.GetPaths()) > 0 {
		note("requests to channels.model.paths pass unread: they are not checked for provider-side tools, and have no trajectory and no count of tokens")
	}
}
