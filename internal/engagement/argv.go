package engagement

import (
	"errors"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// maxVerbatimBytes bounds a word of a command, and a variable.
const maxVerbatimBytes = 64 << 10

// verbatim is text for a guest, to which spaces and length matter. Aliases could multiply it, so it is counted.
func (r *reader) verbatim(node *yaml.Node, path string) string {
	r.copied += len(node.Value) + 1
	switch {
	case r.copied > MaxStoredBytes:
		r.fail(node, "%s: the replicas' commands, variables and files come to more than %d bytes", path, MaxStoredBytes)
		r.Stop()
	case node.Kind != yaml.ScalarNode:
		r.fail(node, "%s: each value is one piece of text; put it in quotes", path)
	case isNull(node) && node.Value == "":
		r.fail(node, "%s: a value is missing; for an empty one, write \"\"", path)
	case len(node.Value) > maxVerbatimBytes:
		r.fail(node, "%s: a value is longer than %d bytes", path, maxVerbatimBytes)
	case strings.Contains(node.Value, "\x00"):
		r.fail(node, "%s: a value has a NUL character", path)
	default:
		return node.Value
	}
	return ""
}

// argv reads a list of words, or one text that has them all.
func (r *reader) argv(node *yaml.Node, path string) *firebreakv1.Argv {
	if node == nil {
		return nil
	}
	argv := &firebreakv1.Argv{}
	if node.Kind == yaml.ScalarNode {
		var err error
		if argv.Words, err = splitWords(r.verbatim(node, path)); err != nil {
			r.fail(node, "%s: %v", path, err)
		}
		return argv
	}
	if node.Kind != yaml.SequenceNode {
		r.fail(node, "%s must be a list of words, or one piece of text; put it in quotes", path)
		return argv
	}
	for _, item := range node.Content {
		if r.Full() {
			break
		}
		if r.negated(item) {
			r.fail(item, "%s: put a word that starts with \"!\" in quotes", path)
		}
		argv.Words = append(argv.Words, r.verbatim(resolve(item), path))
	}
	return argv
}

// program is argv for what must name a program.
func (r *reader) program(node *yaml.Node, path string) *firebreakv1.Argv {
	argv := r.argv(node, path)
	if words := argv.GetWords(); len(words) == 0 || words[0] == "" || words[0][0] == '-' {
		r.fail(node, "%s: a command starts with a program; write it as \"psql -f a.sql\" or as [psql, -f, a.sql]", path)
	}
	return argv
}

// splitWords splits at spaces and removes quotes as a shell would. It expands nothing.
func splitWords(text string) (words []string, err error) {
	var (
		word   []byte
		inWord bool
		quote  byte
	)
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case quote != 0 && c == quote:
			quote = 0
		case c == '\\' && quote != '\'' && i+1 < len(text) && (quote == 0 || strings.IndexByte("$`\"\\\n", text[i+1]) >= 0):
			if i++; text[i] != '\n' {
				word, inWord = append(word, text[i]), true
			}
		case quote != 0:
			word = append(word, c)
		case c == '\'' || c == '"':
			quote, inWord = c, true
		case strings.IndexByte(";&|<>`", c) >= 0:
			return nil, fmt.Errorf("no shell reads this, so %q would do nothing; quote it, or write sh -c '...'", c)
		case strings.IndexByte(" \t\r\n", c) < 0:
			word, inWord = append(word, c), true
		case inWord:
			words, word, inWord = append(words, string(word)), word[:0], false
		}
	}
	if quote != 0 {
		return nil, errors.New("a quote is not closed")
	}
	if inWord {
		words = append(words, string(word))
	}
	return words, nil
}
