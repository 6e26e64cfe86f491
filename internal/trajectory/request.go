package trajectory

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

const (
	// defaultOutput and maxOutput stand for a request's own bound on its response, if that is missing or absurd.
	defaultOutput, maxOutput = 16 << 10, 1 << 20
	// attachedPerToken is for images and files, which cost far less than their bytes suggest.
	attachedPerToken = 100
)

// A Request is what a model is asked.
type Request struct {
	Model string
	// Steps are its whole history.
	Steps []*Step
	// Uses names what it would have the provider do on its own side.
	Uses []string
	// Input is an estimate of its tokens, and MaxOutput the most that it lets the response have.
	Input, MaxOutput uint64

	// conversation is set if it names its own, and previous if it goes on from a response.
	conversation, previous string
	// held means that the provider has the history, so its steps are only the latest.
	held bool
	// reported means that it is a span's.
	reported bool
}

// A dialect is one of the APIs.
type dialect struct {
	// fields are the keys of a request that have the provider do nothing but answer, or that request looks into.
	fields  []string
	request func(r *reader, root value)
	// whole reads a response that is not streamed, and event a part of one that is.
	whole, event func(r *Reply, v value)
}

// commonFields are those of every API, with the settings for sampling that compatible servers add.
const commonFields = `model stream tools tool_choice metadata service_tier temperature top_p top_k min_p repetition_penalty`

var dialects = map[string]dialect{policy.AnthropicMessages: anthropic, policy.OpenAIChat: chat, policy.OpenAIResponses: responses}

// A reader collects steps, and what they need of the provider.
type reader struct {
	Request
	// attached counts the bytes of images and files.
	attached int
}

// ReadRequest reads the body of a request to one of policy's APIs. It fails unless there is only one way
// to read all that could have the provider act.
func ReadRequest(api string, body []byte) (*Request, error) {
	if len(body) > MaxBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", MaxBytes>>20)
	}
	root, err := parse(body, true)
	if err != nil {
		return nil, err
	}
	if !root.is('{') {
		return nil, errors.New("it is not a JSON object")
	}
	r, d := &reader{}, dialects[api]
	r.onlyFields(root, d.fields)
	r.Model = root.get("model").str()
	r.useModel(r.Model)
	d.request(r, root)
	if root.doc.doubt != nil {
		return nil, root.doc.doubt
	}
	r.Input = tokensIn(max(0, len(body)-r.attached)) + uint64(r.attached/attachedPerToken)
	r.MaxOutput = min(cmp.Or(r.MaxOutput, defaultOutput), maxOutput)
	nameResults(r.Steps)
	return &r.Request, nil
}

var modelInPath = regexp.MustCompile(`/(?:deployments|engines|models)/(.+?)(?:/v1)?/(?:chat|responses|messages)(?:/\w+)?$`)

// SentTo takes the URL's path and query, where clouds and gateways let a model be named too.
func (r *Request) SentTo(path, query string) {
	pairs, _ := url.ParseQuery(query) // It has those that can be read.
	models := pairs["model"]
	if match := modelInPath.FindStringSubmatch(path); match != nil {
		models = append(models, match[1])
	}
	for _, model := range models {
		r.Model = cmp.Or(r.Model, model)
		r.useModel(model)
	}
}

// nameResults gives each result the tool of its call.
func nameResults(steps []*Step) {
	tools := map[string]string{}
	for _, s := range steps {
		if s.GetKind() == ToolCall {
			tools[s.GetCallId()] = clip(s.GetTool(), maxRead)
		} else if s.GetKind() == ToolResult && s.GetTool() == "" {
			s.Tool = tools[s.GetCallId()]
		}
	}
}

func (r *reader) say(kind, text string) {
	if text != "" {
		r.Steps = append(r.Steps, &Step{Kind: kind, Text: text})
	}
}

func (r *reader) call(tool, id, arguments string) {
	r.Steps = append(r.Steps, &Step{Kind: ToolCall, Tool: tool, CallId: id, Text: arguments})
}

func (r *reader) result(tool, id, text string) {
	r.Steps = append(r.Steps, &Step{Kind: ToolResult, Tool: tool, CallId: id, Text: text})
}

// define takes a request's tools, which instruct a model as much as its system prompt does.
func (r *reader) define(tools value, check func(value)) {
	for _, tool := range tools.list() {
		check(tool)
	}
	if tools.set() {
		r.say(System, `{"tools":`+tools.text()+"}")
	}
}

// instruct takes settings whose words a model is given, as it is those of the schema for its answer.
func (r *reader) instruct(settings ...value) {
	for _, setting := range settings {
		if setting.set() {
			r.say(System, `{"`+setting.name+`":`+setting.text()+"}")
		}
	}
}

func words(texts ...string) []string { return strings.Fields(strings.Join(texts, " ")) }
