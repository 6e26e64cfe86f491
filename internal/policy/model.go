package policy

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
)

// The APIs whose requests are read.
const (
	AnthropicMessages = "anthropic-messages"
	OpenAIChat        = "openai-chat"
	OpenAIResponses   = "openai-responses"
)

// An Endpoint is one of a model API's. The zero Endpoint is one whose requests cannot be read.
type Endpoint struct {
	API string
	// Counts means that it only counts a request's tokens, and no model answers.
	Counts bool
}

// endpoints go by the end of a path, since gateways and clouds put their own before it.
var endpoints = map[string]Endpoint{
	"/v1/messages": {API: AnthropicMessages}, "/v1/messages/count_tokens": {API: AnthropicMessages, Counts: true},
	"/chat/completions": {API: OpenAIChat},
	"/responses":        {API: OpenAIResponses}, "/responses/compact": {API: OpenAIResponses}, "/responses/input_tokens": {API: OpenAIResponses, Counts: true},
}

// plainPath is one that no server can read as another.
var plainPath = regexp.MustCompile(`^(/[\w-][\w.-]*)+$`)

// EndpointOf returns the one that a request is sure to be for.
func EndpointOf(req *http1.Request) Endpoint {
	if req == nil || req.Method != http.MethodPost || req.WebSocket || len(pathsOf(req)) > 1 || len(overrides(Flow{Request: req})) > 0 {
		return Endpoint{}
	}
	path, _ := req.PathAndQuery()
	for suffix, endpoint := range endpoints {
		if strings.HasSuffix(path, suffix) && plainPath.MatchString(path) {
			return endpoint
		}
	}
	return Endpoint{}
}

// A Call is what the proxy has found in the body of a request to an Endpoint.
type Call struct {
	// Uses names what it would have the provider do on its own side.
	Uses []string
	// Unreadable says why that is not known.
	Unreadable string
}

// judgeCall keeps a provider from acting for a sandbox, which would be egress that no proxy sees. listed
// means that the request is for one of the channel's paths.
func (t *Terms) judgeCall(d *Decision, f Flow, listed bool) {
	read := isSafe(f.Request) && !f.Request.WebSocket && len(overrides(f)) == 0
	switch known := EndpointOf(f.Request) != (Endpoint{}); {
	case !known && !read && !listed:
		d.tighten(Deny, "the model channel reads only the Messages, Chat Completions and Responses APIs; an admin can let another endpoint pass unread with channels.model.paths")
	case f.Call.Unreadable != "":
		d.tighten(Deny, "the request cannot be checked for provider-side tools: "+f.Call.Unreadable)
	}
	refused := slices.DeleteFunc(slices.Clone(f.Call.Uses), func(name string) bool { return slices.Contains(t.ProviderTools, name) })
	if len(refused) > 0 {
		d.tighten(Deny, fmt.Sprintf("the request has the provider-side tool, or the unknown type or field, %.300s; leave it out, or have an admin list it in channels.model.provider_tools",
			strings.Join(refused, ", ")))
	}
}
