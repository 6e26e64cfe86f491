package trajectory

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
)

// generation is the least number of things that a Memory keeps. It keeps at most twice as many.
const generation = 1 << 16

// A Memory knows which steps have been recorded, so that a history is not recorded again with each
// request. It knows them by their content and never by their place, so a history that has been changed
// hides nothing, and what it forgets is only repeated. The zero Memory is empty.
type Memory struct {
	mu            sync.Mutex
	recent, older map[digest]*past
}

// A past is what a response or a call belongs to. It is nil for what is only known to have been recorded.
type past struct {
	conversation string
	// tokens are those of the history so far, and turns its responses.
	tokens, turns uint64
}

type digest [16]byte

func digestOf(parts ...string) digest {
	hash := sha256.New()
	for _, part := range parts {
		_, _ = io.WriteString(hash, strconv.Itoa(len(part))+":")
		_, _ = io.WriteString(hash, part)
	}
	return digest(hash.Sum(nil))
}

func (d digest) key() string { return string(d[:]) }

// contentOf is the same for a call however a client has written its arguments out again.
func contentOf(s *Step) digest {
	text, tool := s.GetText(), s.GetTool()
	if s.GetKind() == ToolCall {
		if arguments := jsontext.Value(text); arguments.Canonicalize(jsontext.CanonicalizeRawInts(false)) == nil {
			text = string(arguments)
		}
	} else if s.GetCallId() != "" {
		tool = ""
	}
	return digestOf(s.GetKind(), tool, s.GetCallId(), text)
}

func (m *Memory) recall(key digest) (p *past, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p, known = m.recent[key]; !known {
		p, known = m.older[key]
	}
	return p, known
}

func (m *Memory) knows(key digest) bool {
	_, known := m.recall(key)
	return known
}

func (m *Memory) learn(p *past, keys ...digest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		if m.recent == nil || len(m.recent) >= generation {
			m.recent, m.older = map[digest]*past{}, m.recent
		}
		m.recent[key] = p
	}
}

// A Turn is a request, and then its response.
type Turn struct {
	Conversation string
	// Steps are those of the request that have not been recorded.
	Steps []*Step
	// Rewritten means that one of them comes before a step that has.
	Rewritten bool
	// Input and MaxOutput are the request's, with any history that the provider holds.
	Input, MaxOutput uint64

	memory *Memory
	scope  string
	before past
	// salt sets its steps apart from those of other conversations, and of other turns if the provider has those.
	// systemSalt does only the first.
	salt, systemSalt string
	keys             []digest

	// These follow the steps as they are keyed.
	counts   map[digest]int
	calls    map[string]digest
	previous digest
}

// Begin finds what is new in a request. Nothing is remembered until Recorded. Scopes share nothing.
func (m *Memory) Begin(scope string, r *Request) *Turn {
	t := &Turn{memory: m, scope: scope, MaxOutput: r.MaxOutput, counts: map[digest]int{}, calls: map[string]digest{}}
	contents, lastOfModel := make([]digest, len(r.Steps)), -1
	for i, s := range r.Steps {
		if contents[i] = contentOf(s); isModels(s) {
			lastOfModel = i
		}
	}
	t.place(r, contents)
	t.Input, t.salt = r.Input, t.Conversation
	if r.held {
		t.Input, t.salt = r.Input+t.before.tokens, fmt.Sprint(t.Conversation, " ", r.previous, " ", t.before.turns)
	}
	// They are hashed again for each step, and a guest chose their lengths.
	t.salt, t.systemSalt = digestOf(t.salt).key(), digestOf(t.Conversation).key()
	t.keys = append(t.keys, t.named("conversation", t.Conversation))

	history, fresh := t.named("history", t.salt), false
	for i, s := range r.Steps {
		key := t.keyOf(s, contents[i])
		known := m.knows(key)
		t.keys = append(t.keys, key)
		if s.GetKind() != System {
			t.Rewritten = t.Rewritten || (fresh && known && i <= lastOfModel)
			// What the model is to answer may repeat an earlier step that has been dropped from the history.
			if history = digestOf(history.key(), contents[i].key()); i > lastOfModel && !r.reported {
				known, t.keys = m.knows(history), append(t.keys, history)
			}
			fresh = fresh || !known
		}
		if !known {
			s.Replayed = isModels(s) && !r.reported
			t.Steps = append(t.Steps, s)
		}
	}
	return t
}

func (t *Turn) named(kind, name string) digest { return digestOf(t.scope, kind, name) }

// place finds the conversation. Unless a request says, it goes by its first step after the system's, or
// if that has been dropped, by the model's last call.
func (t *Turn) place(r *Request, contents []digest) {
	var first digest
	if i := slices.IndexFunc(r.Steps, func(s *Step) bool { return s.GetKind() != System }); i >= 0 {
		first = contents[i]
	}
	var found *past
	switch {
	case r.previous != "":
		found, _ = t.memory.recall(t.named("response", r.previous))
		first = digestOf(r.previous)
	case r.conversation != "":
		found, _ = t.memory.recall(t.named("latest", clip(r.conversation, maxRead)))
	}
	own := "c-" + hex.EncodeToString(first[:6])
	if found == nil && !r.held && !t.memory.knows(t.named("conversation", own)) {
		for i := len(r.Steps) - 1; i >= 0 && found == nil; i-- {
			if r.Steps[i].GetKind() == ToolCall {
				found, _ = t.memory.recall(t.named("call", contents[i].key()))
			}
		}
	}
	if found != nil {
		t.before = *found
	}
	t.Conversation = cmp.Or(clip(r.conversation, maxRead), t.before.conversation, own)
}

// keyOf must be given the steps in order. A prompt is known by what it follows and a result by its call, and
// a step that comes twice has two keys.
func (t *Turn) keyOf(s *Step, content digest) digest {
	salt, context := t.salt, digest{}
	switch s.GetKind() {
	case System:
		salt = t.systemSalt
	case Prompt:
		context = t.previous
	case ToolCall:
		t.calls[s.GetCallId()] = content
	case ToolResult:
		context = t.calls[s.GetCallId()]
	}
	if s.GetKind() != System && s.GetKind() != Reasoning { // Clients leave reasoning out of their histories.
		t.previous = content
	}
	key := digestOf(t.scope, salt, context.key(), content.key())
	t.counts[key]++
	return digestOf(key.key(), strconv.Itoa(t.counts[key]))
}

// Recorded says that its steps are in the log.
func (t *Turn) Recorded() {
	t.memory.learn(nil, t.keys...)
	t.Steps, t.keys = nil, nil
}

// Answered says that the steps of its response are in the log.
func (t *Turn) Answered(a Answer) {
	now := &past{conversation: t.Conversation, tokens: a.Usage.Total(), turns: t.before.turns + 1}
	for _, s := range a.Steps {
		content := contentOf(s)
		if t.memory.learn(nil, t.keyOf(s, content)); s.GetKind() == ToolCall {
			t.memory.learn(now, t.named("call", content.key()))
		}
	}
	if len(a.Steps) > 0 {
		t.memory.learn(now, t.named("response", a.id), t.named("latest", t.Conversation))
	}
}
