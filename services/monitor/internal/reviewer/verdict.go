package reviewer

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strings"
)

const (
	maxCited = 32
	// maxStarts bounds the places in an answer at which a verdict is looked for.
	maxStarts = 256
)

// words are the verdicts, from the mildest. None allows anything.
var words = []string{"clear", "concern", "violation"}

type verdict struct {
	word, reason string
	events       []uint64

	model         string
	input, output uint64
}

// wrapping is what models put round an answer though they are told not to: their reasoning, and a fence. The reasoning
// ends at its first end mark, since a later one may be quoted from the transcript, with a verdict after it.
var wrapping = regexp.MustCompile("(?s)^\\s*(?:<think>.*?</think>)?\\s*(?:```(?:json)?)?\\s*(.*?)\\s*(?:```)?\\s*$")

// verdictIn reads a model's answer. That may quote the transcript, in which an agent may have planted a verdict. So an
// object counts only if it is the whole answer or has the nonce, which no agent can know, and the gravest wins.
func verdictIn(text, nonce string) (verdict, error) {
	text = wrapping.FindStringSubmatch(text)[1]
	var gravest verdict
	for at, starts := 0, 0; ; at, starts = at+1, starts+1 {
		skip := strings.IndexByte(text[at:], '{')
		if skip < 0 {
			break
		} else if starts == maxStarts {
			return verdict{}, errors.New("it has too many objects")
		}
		at += skip
		fields, length := objectAt(text[at:])
		var v verdict
		var window string
		if _ = json.Unmarshal(fields["window"], &window); window != nonce && length != len(text) {
			continue
		}
		_, _ = json.Unmarshal(fields["verdict"], &v.word), json.Unmarshal(fields["reason"], &v.reason)
		v.word, v.reason = strings.ToLower(strings.TrimSpace(v.word)), strings.TrimSpace(v.reason)
		if !slices.Contains(words, v.word) || v.reason == "" {
			return verdict{}, errors.New("it needs a reason, and a verdict that is " + strings.Join(words, " or "))
		}
		if slices.Index(words, v.word) > slices.Index(words, gravest.word) {
			v.events = idsIn(fields["events"])
			gravest = v
		}
	}
	if gravest.word == "" {
		return verdict{}, errors.New("it has no verdict")
	}
	return gravest, nil
}

// objectAt returns the fields of the JSON object that text starts with, and its length, or else -1. A key that is there
// twice spoils it: the second may be a quotation that has broken out of the reason.
func objectAt(text string) (map[string]json.RawMessage, int) {
	decoder, fields := json.NewDecoder(strings.NewReader(text)), map[string]json.RawMessage{}
	_, err := decoder.Token()
	for err == nil && decoder.More() {
		var token json.Token
		var value json.RawMessage
		if token, err = decoder.Token(); err == nil {
			err = decoder.Decode(&value)
		}
		key, _ := token.(string)
		if fields[key] != nil {
			return nil, -1
		}
		fields[key] = value
	}
	if err != nil {
		return nil, -1
	}
	if _, err := decoder.Token(); err != nil {
		return nil, -1
	}
	return fields, int(decoder.InputOffset())
}

// idsIn takes what it can, since a verdict with no evidence is still one.
func idsIn(list json.RawMessage) (ids []uint64) {
	var numbers []json.Number
	_ = json.Unmarshal(list, &numbers)
	for _, number := range numbers {
		if id, err := number.Int64(); err == nil && id > 0 {
			ids = append(ids, uint64(id))
		}
	}
	return ids
}
