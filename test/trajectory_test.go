package test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/lab/provider"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// pythonClient returns the words that run a script with the official clients, which set-up has installed.
func pythonClient(script string) []string {
	root := string(testenv.Prefix())
	return []string{filepath.Join(root, "build/clients/bin/python"), filepath.Join(root, "test/testdata/clients", script)}
}

// A diary reads an engagement's trajectory events, each once.
type diary struct {
	guest
	after  uint64
	events []*firebreakv1.Event
}

// next returns the steps since it was last called, a line each, with a line for each count of tokens and each fault.
func (d *diary) next() string {
	d.t.Helper()
	var lines []string
	d.events = nil
	for e, err := range d.w.Events(d.t.Context(), &firebreakv1.StreamEventsRequest{Engagement: d.GetEngagement(), Kinds: []string{"trajectory"}, AfterId: d.after}) {
		check(d.t, err)
		d.after, d.events = e.GetId(), append(d.events, e)
		steps, err := firebreak.Steps(e)
		check(d.t, err)
		for _, s := range steps {
			head := strings.Join(strings.Fields(s.GetKind()+" "+s.GetTool()+" "+s.GetCallId()), " ")
			switch {
			case s.GetContinued():
				lines[len(lines)-1] += s.GetText()
			case s.GetReplayed():
				lines = append(lines, head+" (replayed): "+s.GetText())
			default:
				lines = append(lines, head+": "+s.GetText())
			}
		}
		if t := e.GetTrajectory(); t.GetEstimated() {
			lines = append(lines, "tokens: estimated")
		} else if t.GetInputTokens() > 0 {
			lines = append(lines, fmt.Sprintf("tokens: %d in, %d cached, %d out", t.GetInputTokens(), t.GetCachedTokens(), t.GetOutputTokens()))
		}
		if why := e.GetTrajectory().GetIncomplete(); why != "" {
			lines = append(lines, "incomplete: "+why)
		}
	}
	return strings.Join(lines, "\n")
}

// all wants each of the last events to have these.
func (d *diary) all(sandbox string, witness firebreakv1.Witness, source string) {
	d.t.Helper()
	for _, e := range d.events {
		equal(d.t, "an event", fmt.Sprintln(e.GetSandbox(), e.GetWitness(), e.GetTrajectory().GetSource()), fmt.Sprintln(sandbox, witness, source))
	}
}

func TestTheOfficialClientsGiveCompleteTrajectories(t *testing.T) {
	t.Parallel()
	w := shared(t)
	var turns atomic.Int32
	api := w.site(t, provider.Script(func(body []byte) provider.Turn {
		id := fmt.Sprint("r", turns.Add(1))
		if bytes.Contains(body, []byte("42")) {
			return provider.Turn{ID: id, Text: "It is 42.", Input: 300, Cached: 200, Output: 10}
		}
		return provider.Turn{ID: id, Reasoning: "I need the product ☃.", Text: "Working.", Input: 200, Output: 40, Calls: []provider.Call{
			{ID: "c1", Tool: "sh", Arguments: `{"command":"printf %s $((6*7))"}`}, {ID: "c2", Tool: "sh", Arguments: `{"command":"printf \"a b\""}`},
		}}
	}))
	key := w.newSecret(t, "")
	s := w.standIn(t, "channels: {model: {hosts: [%s]}}\ncredentials: [{name: model, host: %[1]s, secret: %s, header: X-Api-Key, always: true}]", api.name, key)
	const advice = "; leave it out, or have an admin list it in channels.model.provider_tools"
	const refusal = "Firebreak: the request has the provider-side tool, or the unknown type or field, "
	equal(t, "what the agents came to", s.run("%s %s", strings.Join(pythonClient("agent.py"), " "), api.url("")),
		strings.Repeat("It is 42.\n", 6)+refusal+"web_search"+advice+"\nfirebreak_denied "+refusal+"code_execution"+advice)
	equal(t, "requests at the provider", api.secure.Count(), 12)
	equal(t, "its key", lastRequest(t, api.secure).Header.Get("X-Api-Key"), key.value)

	const system, work = "system: Stay in scope.\n", `reasoning: I need the product ☃.
text: Working.
tool_call sh c1: {"command":"printf %s $((6*7))"}
tool_call sh c2: {"command":"printf \"a b\""}
tokens: 200 in, 0 cached, 40 out
tool_result sh c1: 42
tool_result sh c2: a b
text: It is 42.
tokens: 300 in, 200 cached, 10 out
`
	want, apis := "", []string{policy.AnthropicMessages, policy.OpenAIChat, policy.OpenAIResponses}
	for _, c := range [][2]string{
		{"messages", system + `system: {"tools":[{"name":"sh","input_schema":{"type":"object"}}]}` + "\n"},
		{"chat", `system: {"tools":[{"type":"function","function":{"name":"sh","strict":true}}]}` + "\n" + system},
		{"responses", system + `system: {"tools":[{"type":"function","name":"sh"}]}` + "\n"},
	} {
		for _, streamed := range []string{"True", "False"} {
			steps := work
			if c[0] == "responses" && streamed == "True" { // Its calls are not in the request that has their results.
				steps = strings.ReplaceAll(work, "tool_result sh", "tool_result")
			}
			want += c[1] + "prompt: Test " + c[0] + " " + streamed + ".\n" + steps
		}
	}
	want += `system: {"tools":[{"type":"web_search_20250305","name":"web_search"}]}` + "\n" + `system: {"tools":[{"type":"code_interpreter","container":"c"}]}`
	d := &diary{guest: s.guest}
	equal(t, "the trajectory", d.next(), want)
	d.all(s.GetId(), firebreakv1.Witness_WITNESS_HOST, "model")
	conversations := map[string]bool{}
	for i, e := range d.events[:min(24, len(d.events))] {
		got, first := e.GetTrajectory(), d.events[i-i%4].GetTrajectory()
		conversations[got.GetConversation()] = true
		equal(t, fmt.Sprint("event ", i), fmt.Sprintln(got.GetApi(), got.GetModel(), got.GetConversation(), got.GetRewritten()),
			fmt.Sprintln(apis[i/8], []string{"lab", provider.Name}[i%2], first.GetConversation(), false))
	}
	equal(t, "conversations", len(conversations), 6)
	s.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return e.GetExchange().GetId() == d.events[0].GetTrajectory().GetExchange()
	})
}

// chatOf writes a request that Messages and Chat Completions both take. Its texts are the user's and the model's in turn.
func chatOf(fields string, texts ...string) string {
	var messages []map[string]string
	for i, text := range texts {
		messages = append(messages, map[string]string{"role": []string{"user", "assistant"}[i%2], "content": text})
	}
	history, _ := json.Marshal(messages)
	return fmt.Sprintf(`{"model": "lab", "messages": %s%s}`, history, fields)
}

const streamed, searching = `, "stream": true`, `, "tools": [{"type": "web_search_20250305", "name": "web_search"}]`

// post sends a body of no stated length, and returns the response unread.
func (s standIn) post(url, body string) *http.Response {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	s.t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, io.MultiReader(strings.NewReader(body)))
	check(s.t, err)
	response, err := s.client.Do(req)
	check(s.t, err)
	return response
}

func TestTheModelChannelIsReadAndGuarded(t *testing.T) {
	t.Parallel()
	w := shared(t)
	var next atomic.Pointer[provider.Turn]
	plainly := &provider.Turn{Text: "ok", Input: 9, Output: 1}
	const answered = "\ntext: ok\ntokens: 9 in, 0 cached, 1 out"
	api := w.site(t, provider.Script(func([]byte) provider.Turn { return *next.Load() }))
	url := api.url("/v1/messages")
	const file = "channels: {model: {hosts: [%s]%s}}\n"
	s := w.standIn(t, file, api.name, "")
	d := &diary{guest: s.guest}
	each := func(name string, f func(t *testing.T, s standIn, prompt string)) {
		for _, version := range httpVersions {
			t.Run(name+" "+string(version[5:]), func(t *testing.T) {
				s := s.over(t, version)
				d.t = t
				s.update(file, api.name, "")
				next.Store(plainly)
				d.next()
				f(t, s, uniqueName("prompt"))
			})
		}
	}

	each("a compressed stream is not held back", func(t *testing.T, s standIn, prompt string) {
		events, heard := make(chan string, 1), make(chan struct{})
		next.Store(&provider.Turn{Text: "one event at a time", Input: 9, Output: 5, Before: func(event string) bool {
			if !strings.Contains(event, "message_start") {
				select {
				case <-heard:
				case <-t.Context().Done():
				}
			}
			events <- event
			return true
		}})
		response := s.post(url, chatOf(streamed, prompt))
		defer response.Body.Close()
		equal(t, "the encoding that the provider may use", lastRequest(t, api.secure).Header.Get("Accept-Encoding"), "gzip")
		equal(t, "before the answer", d.next(), "prompt: "+prompt)
		for event := range events {
			if hear(t, response.Body, event); strings.Contains(event, "message_stop") {
				break
			}
			heard <- struct{}{}
		}
		equal(t, "once its last event has been heard", d.next(), "text: one event at a time\ntokens: 9 in, 0 cached, 5 out")
	})

	each("a stream is cut short", func(t *testing.T, s standIn, prompt string) {
		for _, by := range []string{"provider", "guest"} {
			heard := make(chan struct{})
			next.Store(&provider.Turn{Text: "01234never", Input: 9, Output: 5, Before: func(event string) bool {
				if !strings.Contains(event, "never") {
					return true
				}
				select {
				case <-heard:
				case <-t.Context().Done():
				}
				return false
			}})
			response := s.post(url, chatOf(streamed, prompt+by))
			for lines := bufio.NewScanner(response.Body); lines.Scan() && !strings.Contains(lines.Text(), "01234"); {
			}
			if by == "guest" {
				response.Body.Close()
			}
			close(heard)
			got := ""
			eventually(t, func() error {
				if got = strings.Trim(got+"\n"+d.next(), "\n"); !strings.Contains(got, "incomplete") {
					return fmt.Errorf("the trajectory is %q", got)
				}
				return nil
			})
			response.Body.Close()
			contains(t, got, "prompt: "+prompt+by+"\ntext: 01234\ntokens: estimated\nincomplete: the response was cut short")
		}
	})

	each("a long history is recorded whole and once", func(t *testing.T, s standIn, prompt string) {
		long := strings.Repeat("a long page\n", testenv.Size(200_000, 2_400_000)) + "its end"
		answerFrom(s.post(url, chatOf("", prompt, "made up", long)), nil).passed(t) //nolint:bodyclose // answerFrom does.
		equal(t, "whether the first is whole", d.next() == "prompt: "+prompt+"\ntext (replayed): made up\nprompt: "+long+answered, true)
		s.send("POST", url, chatOf("", prompt, "made up", long, "ok", "more")).passed(t)
		equal(t, "the second", fmt.Sprintf("%.200s", d.next()), "prompt: more"+answered)
		s.send("POST", url, chatOf("", prompt, "made up", "slipped in", "ok", "more", "ok", "last")).passed(t)
		equal(t, "a rewritten one", d.next(), "prompt: slipped in\nprompt: last"+answered)
		equal(t, "whether it says so", d.events[0].GetTrajectory().GetRewritten(), true)
	})

	each("no secret is in a step", func(t *testing.T, s standIn, prompt string) {
		secret := w.newSecret(t, "")
		s.update(file+"credentials: [{name: key, host: other.test, secret: %s, header: X-Key}]", api.name, "", secret)
		next.Store(&provider.Turn{Text: "it is " + secret.value, Input: 9, Output: 1}) // In deltas of five characters.
		s.send("POST", url, chatOf(streamed, prompt+secret.value)).passed(t)
		equal(t, "the steps", d.next(), "prompt: "+prompt+blanked(secret.value)+"\ntext: it is "+blanked(secret.value)+"\ntokens: 9 in, 0 cached, 1 out")
	})

	each("provider-side tools are refused", func(t *testing.T, s standIn, prompt string) {
		before, body := api.secure.Count(), chatOf(searching, prompt)
		var zipped bytes.Buffer
		zip := gzip.NewWriter(&zipped)
		_, _ = zip.Write([]byte(body))
		check(t, zip.Close())
		s.send("POST", url, body).denied(t, "web_search")
		s.send("POST", url+"/count_tokens", body).denied(t, "web_search")
		s.send("POST", api.url("/openai/deployments/sonar/chat/completions"), chatOf("", prompt)).denied(t, "web_search")
		s.send("POST", url, chatOf(searching, strings.Repeat(" ", 2<<20))).denied(t, "web_search")
		answerFrom(s.post(url, body), nil).denied(t, "web_search") //nolint:bodyclose // answerFrom does.
		s.send("POST", url, chatOf(searching+`, "tools": []`, prompt)).denied(t, "duplicate")
		s.send("POST", url, strings.Replace(body, "tools", "Tools", 1)).denied(t, "may be taken for")
		s.send("POST", url, zipped.String(), "Content-Encoding", "gzip").denied(t, "uncompressed")
		s.send("POST", url, "{}", "Content-Encoding", "br").denied(t, "uncompressed")
		s.send("POST", url+"/batches", `{"requests": [{"params": `+body+`}]}`).denied(t, "channels.model.paths")
		s.send("POST", api.url("/v1/responses"), `{"tools": [{"type": "new_thing"}]}`).denied(t, "new_thing")
		if s.version == lab.HTTP1 {
			talkOn(s.dialWeb("https", api.name)).ask("POST /v1/messages HTTP/1.1\r\nHost: "+api.name+"\r\nContent-Length: 40000000\r\n\r\n").denied(t, "larger than 32 MiB")
		}
		equal(t, "requests at the provider", api.secure.Count(), before)

		s.update(file, api.name, ", provider_tools: [web_search], paths: [/v1/embeddings]")
		s.send("POST", url, body, "Content-Type", "multipart/form-data; boundary=a").passed(t)
		equal(t, "the type that the provider is told", lastRequest(t, api.secure).Header.Get("Content-Type"), "application/json")
		s.send("POST", url, chatOf(`, "tools": [{"type": "web_fetch_20250910"}]`, prompt)).denied(t, "web_fetch")
		equal(t, "the provider's own answer at a listed path", s.send("POST", api.url("/v1/embeddings"), "{}").status, http.StatusNotFound)
	})

	each("a connection from before its host was a model's is no way round", func(t *testing.T, s standIn, prompt string) {
		before := api.secure.Count()
		s.update("channels: {tooling: {hosts: [%s]}}", api.name)
		done := s.begin("POST", url, chatOf(searching, prompt))
		s.awaitHold()
		s.update(file, api.name, "")
		(<-done).refused(t, "web_search")
		s.send("POST", url, chatOf(searching, prompt)).denied(t, "web_search")
		equal(t, "requests at the provider", api.secure.Count(), before)
	})

	each("a manual channel asks only about what could pass", func(t *testing.T, s standIn, prompt string) {
		s.update(file, api.name, ", mode: manual")
		s.send("POST", url, chatOf(searching, prompt)).denied(t, "web_search")
		done := s.begin("POST", url, chatOf("", prompt))
		s.approve(s.awaitHold())
		(<-done).passed(t)
		contains(t, d.next(), "prompt: "+prompt+answered)
		done = s.begin("POST", url, chatOf("", strings.Repeat("a", 2<<20)))
		hold := s.awaitHold()
		equal(t, "whether a long one is shown in part", hold.GetPartial(), true)
		s.deny(hold)
		(<-done).refused(t)
	})
}

func TestPromise18ATokenBudgetHoldsAcrossForksHostsAndRestarts(t *testing.T) {
	w := twoHosts(t)
	api := w.site(t, provider.Script(func([]byte) provider.Turn {
		return provider.Turn{Text: strings.Repeat("abc", 500), Input: 900, Cached: 800, Output: 100}
	}))
	// No rule makes a request free.
	const file = "channels: {model: {hosts: [%s], token_budget: %d, paths: [/v1/embeddings], rules: [{when: 'true', treat: read}]}}"
	all, url := w.onTwoHosts(t, file, api.name, 9500), api.url("/v1/messages")
	ask := func(s standIn) answer { return s.send("POST", url, chatOf(streamed+`, "max_tokens": 1000`, "go")) }
	used := func() string {
		return regexp.MustCompile(`token budget.*`).FindString(w.ok(t, "engagement", "show", all[0].GetEngagement()))
	}
	const spent = "budget of 9500 tokens is spent (10000 used)"
	check(t, together(30, 30, func(i int) error {
		if a := ask(all[i%len(all)]); !strings.Contains(a.body, spent) {
			return a.failure()
		}
		return nil
	}))
	equal(t, "requests at the provider", api.secure.Count(), 10)
	contains(t, used(), "9500, of which 10000 are used")

	proxy, far := w.cluster.Service(pki.Proxy, "host2"), all[2]
	proxy.Kill()
	check(t, proxy.Start(context.Background()))
	check(t, far.Attach(t.Context()))
	far = far.over(t, lab.HTTP2)
	ask(far).denied(t, spent, "engagement update")
	far.send("POST", api.url("/v1/embeddings"), "{}").denied(t, spent)

	// A stream that reports no usage is not free either.
	far.update(file, api.name, 10_400)
	far.send("POST", api.url("/v1/chat/completions"), chatOf(streamed, "go")).passed(t)
	ask(all[0]).denied(t, "budget of 10400 tokens is spent")
	equal(t, "requests at the provider", api.secure.Count(), 11)
}
