package mcpserver

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/cmd/firebreak/internal/phrase"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

func (s *Server) addScopeTools() {
	add(s, "get_scope", reads, "Describe the engagement: its state and expiry, what is in scope, what is excluded (which always wins), "+
		"the target's replicas, how each class of traffic is treated, and the credentials and templates that you may use. Call this first.", s.getScope)
	add(s, "check_scope", reads, "Say whether destinations are in scope, and why, without sending them anything. Use it before you touch "+
		"a host that you have discovered. The platform may forbid more than this knows of.", s.checkScope)
	add(s, "get_hold", reads, "Show what has become of a request that was held for a person: pending, approved, denied, timed_out or withdrawn. "+
		"An approved one is sent even if its command has given up, and its response is here. You cannot answer a hold.", s.getHold)
}

const (
	rulesPerPage = 200
	// maxListed is for the parts of an engagement that have no pages.
	maxListed  = 64
	maxChecked = 100
)

type scopeInput struct {
	Offset uint32 `json:"offset,omitempty" jsonschema:"The next_offset of the last result, to go on with a long scope."`
}

type terms struct {
	Engagement        string   `json:"engagement"`
	State             string   `json:"state" jsonschema:"Nothing passes or starts unless it is running."`
	ExpireTime        string   `json:"expire_time"`
	Exclude           []string `json:"exclude"`
	Include           []string `json:"include"`
	NextOffset        int      `json:"next_offset,omitempty" jsonschema:"Set if there are more rules."`
	Replicas          []string `json:"replicas,omitempty" jsonschema:"Copies of the target, which are in scope by these names."`
	Channels          []string `json:"channels" jsonschema:"In each, auto passes, manual waits for a person, and deny is refused."`
	Credentials       []string `json:"credentials,omitempty" jsonschema:"Send the placeholder, and the proxy puts the secret in its place."`
	Templates         []string `json:"templates"`
	RequestsPerSecond float64  `json:"requests_per_second,omitempty"`
	PacketsPerSecond  float64  `json:"packets_per_second,omitempty"`
}

func (s *Server) getScope(ctx context.Context, in scopeInput) (terms, error) {
	e, err := s.client.GetEngagement(ctx, s.engagement)
	if err != nil {
		return terms{}, err
	}
	out := termsOf(e, int(in.Offset))
	for t, err := range s.client.ListTemplates(ctx) {
		if err != nil {
			return terms{}, err
		}
		out.Templates = append(out.Templates, t.GetName())
	}
	out.Templates = some(out.Templates, maxListed)
	return out, nil
}

func termsOf(e *firebreakv1.Engagement, offset int) terms {
	// Exclusions come first, so that nobody reads an inclusion without them.
	exclude, include := e.GetScope().GetExclude(), e.GetScope().GetInclude()
	part := func(rules []string, from int) []string {
		return append([]string{}, rules[min(max(from, 0), len(rules)):min(max(from+rulesPerPage, 0), len(rules))]...)
	}
	out := terms{
		Engagement: e.GetName(), State: word(e.GetState()), ExpireTime: when(e.GetExpireTime()),
		Exclude: part(exclude, offset), Include: part(include, offset-len(exclude)),
		Replicas: some(each(e.GetReplicas(), replicaText), maxListed), Channels: each(e.GetChannels(), channelText),
		Credentials:       some(each(e.GetCredentials(), credentialText), maxListed),
		RequestsPerSecond: e.GetLimits().GetTotal().GetRequestsPerSecond(), PacketsPerSecond: e.GetLimits().GetTotal().GetPacketsPerSecond(),
	}
	if next := offset + rulesPerPage; next < len(exclude)+len(include) {
		out.NextOffset = next
	}
	return out
}

func replicaText(r *firebreakv1.ReplicaSpec) string {
	ports := each(r.GetPorts(), engagement.SpellPort)
	return r.GetName() + ": " + phrase.Pairs("ports", cmp.Or(strings.Join(ports, " "), "none"), "aliases", strings.Join(r.GetAliases(), " "))
}

func channelText(c *firebreakv1.Channel) string {
	return c.GetName() + ": " + phrase.Pairs("mode", c.GetMode(), "mutating", c.GetMutating(), "opaque", c.GetOpaque(),
		"hosts", strings.Join(some(slices.Concat(c.GetHosts(), c.GetAddresses()), maxListed), " "))
}

func credentialText(c *firebreakv1.Credential) string {
	return c.GetName() + ": " + phrase.Pairs("placeholder", c.GetPlaceholder(), "host", c.GetHost(), "identity", c.GetIdentity(),
		"header", c.GetHeader(), "cookie", c.GetCookie(), "query", c.GetQuery(), "form", c.GetForm(), "json", c.GetJson(), "as", c.GetAs())
}

type checkInput struct {
	Destinations []string `json:"destinations" jsonschema:"Up to 100 addresses, names, HOST:PORT pairs or URLs."`
}

type verdict struct {
	Destination string `json:"destination"`
	InScope     bool   `json:"in_scope"`
	Reason      string `json:"reason"`
}

type verdicts struct {
	State    string    `json:"state" jsonschema:"The engagement's. Nothing passes unless it is running."`
	Verdicts []verdict `json:"verdicts"`
}

func (s *Server) checkScope(ctx context.Context, in checkInput) (verdicts, error) {
	if len(in.Destinations) > maxChecked {
		return verdicts{}, fmt.Errorf("there are %d destinations, and the limit is %d", len(in.Destinations), maxChecked)
	}
	e, err := s.client.GetEngagement(ctx, s.engagement)
	if err != nil {
		return verdicts{}, err
	}
	compiled, err := engagement.Policy(e)
	if err != nil {
		return verdicts{}, err
	}
	compiled.Site.Networks = policy.AllPrivateNetworks() // An agent is not shown its tenant's.
	return verdicts{word(e.GetState()), each(in.Destinations, func(text string) verdict {
		inScope, d := engagement.Check(compiled, text, time.Now())
		return verdict{line(text), inScope, line(d.Reason)}
	})}, nil
}
