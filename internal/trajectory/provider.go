package trajectory

import (
	"bytes"
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// What a provider does on its own side goes by one name in every API and version. Anything that is not
// known to be harmless goes by its own.
const (
	webSearch     = "web_search"
	codeExecution = "code_execution"
	remoteMCP     = "mcp"
	urlFetch      = "url_fetch"
)

var synonyms = map[string]string{
	"web_search_options": webSearch, "code_interpreter": codeExecution, "container": codeExecution, "container_upload": codeExecution,
	"mcp_servers": remoteMCP, "mcp_toolset": remoteMCP, "mcp_tool_reference": remoteMCP, "mcp_toolset_reference": remoteMCP, "mcp_tool_listing": remoteMCP,
	"tool_search_tool_bm25": "tool_search", "tool_search_tool_regex": "tool_search", "prompt": "stored_prompt", "background_options": "background",
}

var version = regexp.MustCompile(`(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$`)

// ProviderTool returns the name by which an engagement allows a type of tool, a type of content or a field.
func ProviderTool(kind string) string {
	name := version.ReplaceAllString(kind, "")
	return cmp.Or(synonyms[name], name)
}

// maxUses bounds those that are told apart. A request with more is refused, as no engagement lists as many.
const maxUses = 257

func (r *Request) use(kind string) {
	if len(kind) > 64 { // No name that can be allowed has a space.
		kind = kind[:64] + " ..."
	}
	if name := cmp.Or(ProviderTool(kind), "(no type)"); len(r.Uses) < maxUses && !slices.Contains(r.Uses, name) {
		r.Uses = append(r.Uses, name)
	}
}

// onlyFields names each field of an object that is set, and is not among those known.
func (r *reader) onlyFields(object value, known []string) {
	for _, field := range object.items {
		if !slices.Contains(known, field.name) && field.set() {
			r.use(field.name)
		}
	}
}

var searching = regexp.MustCompile(`(?i)(^|[^a-z])(search|deep.?research|online|sonar|compound)([^a-z]|$)`)

// useModel notices one whose name says that it searches the web unasked.
func (r *Request) useModel(model string) {
	if searching.MatchString(model) {
		r.use(webSearch)
	}
}

// anthropicClientTools are those that Anthropic defines and the client runs. Each is listed with its
// version, since a later one might be hosted.
var anthropicClientTools = words(`bash_20241022 bash_20250124 computer_20241022 computer_20250124 computer_20251124 computer_toolset_20260801
	browser_toolset_20260801 text_editor_20241022 text_editor_20250124 text_editor_20250429 text_editor_20250728 memory_20250818 wait_20261101`)

func (r *reader) anthropicTool(tool value) {
	if kind := tool.kind(); kind != "" && kind != "custom" && !slices.Contains(anthropicClientTools, kind) {
		r.use(kind)
	} else if kind == "" {
		r.needName(tool)
	}
}

// needName is for a tool with no type. Through a gateway, one with no name may be another provider's, as {"googleSearch": {}} is.
func (r *reader) needName(tool value) {
	if tool.get("name").str() == "" {
		r.use("")
	}
}

func (r *reader) openAITool(tool value) {
	switch kind := tool.kind(); kind {
	case "function", "custom", "local_shell", "apply_patch", "computer", "computer_use", "computer_use_preview":
	case "namespace", "allowed_tools":
		for _, inner := range slices.Concat(tool.get("tools").list(), tool.get("allowed_tools", "tools").list()) {
			r.openAITool(inner)
		}
	case "shell":
		if place := tool.get("environment"); place.present() && place.kind() != "local" {
			r.use("hosted_shell")
		}
	case "tool_search", "video_read":
		if tool.get("execution").str() != "client" {
			r.use(kind)
		}
	default:
		r.use(kind)
	}
}

// openAIChoice is for tool_choice, which can name a hosted tool by itself.
func (r *reader) openAIChoice(choice value) {
	if !choice.is('"') && choice.present() {
		r.openAITool(choice)
	} else if word := choice.str(); !slices.Contains([]string{"", "none", "auto", "required", "any"}, word) {
		r.use(word)
	}
}

// isAddress reports whether part of an attachment is something that the provider would fetch.
func isAddress(name, text string) bool {
	return text != "" && !strings.HasPrefix(text, "data:") && (namesAddress(name) || strings.Contains(text, ":"))
}

func namesAddress(key string) bool {
	key = strings.ToLower(key)
	return strings.HasSuffix(key, "url") || strings.HasSuffix(key, "uri")
}

// strayAddress is for a part whose type has no address of its own. Some servers go by its keys, whatever its type.
func (r *reader) strayAddress(part value) {
	if slices.ContainsFunc(part.items, func(v value) bool { return namesAddress(v.name) && v.present() }) {
		r.use(urlFetch)
	}
}

// verbatim returns content that has no plainer form, as JSON. An attachment anywhere in it may still be fetched.
func (r *reader) verbatim(content value) string {
	content.walk(func(v value) {
		if v.is('{') && resembles(v.name, "source") && v.get("url").present() {
			r.use(urlFetch)
		}
		if slices.ContainsFunc(addressKeys, func(key string) bool { return resembles(v.name, key) }) && v.present() && !bytes.HasPrefix(v.raw, []byte(`"data:`)) {
			r.use(urlFetch)
		}
	})
	return content.text()
}

var addressKeys = words("image_url file_url audio_url video_url")
