package compose

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// environment joins a service's env_file and, over them, its environment.
func (t *translator) environment(s *service) {
	values := map[string]*yaml.Node{}
	for _, item := range t.list(s.fields.get("env_file"), "env_file") {
		for name, value := range t.envFile(item, values) {
			values[name] = scalar(item, value)
		}
	}
	// A name alone takes the client's value.
	inherit := func(at *yaml.Node, name string) {
		if value, ok := t.Lookup(name); ok && t.spend(at, len(value)) {
			values[name] = scalar(at, value)
		} else {
			delete(values, name)
		}
	}
	node := s.fields.get("environment")
	for _, f := range t.named(node, "environment") {
		switch name, value, ok := strings.Cut(f.name, "="); {
		case f.value != nil:
			values[f.name] = t.scalar(f.value, "environment")
		case ok && node.Kind != yaml.MappingNode:
			values[name] = scalar(f.key, value)
		default:
			inherit(f.key, f.name)
		}
	}
	env := mapping(s.key)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		set(env, name, values[name])
	}
	set(s.replica, "env", env)
}

// envFile can use the variables of the files before it.
func (t *translator) envFile(item *yaml.Node, earlier map[string]*yaml.Node) map[string]string {
	name, required, raw := item, true, false
	if item.Kind == yaml.MappingNode {
		long := t.fields(item, "env_file")
		t.review(long, "env_file.", keys{honoured: []string{"path", "required", "format"}})
		name, raw = long.get("path"), t.text(long.get("format"), "env_file.format") == "raw"
		required = long.get("required") == nil || t.boolean(long.get("required"), "env_file.required")
	}
	if t.text(name, "env_file") == "" {
		t.fail(item, "env_file: a path is missing")
		return nil
	}
	filename := t.local(name, t.text(name, "env_file"))
	text, err := t.Load(filename)
	if err != nil && (required || !errors.Is(err, fs.ErrNotExist)) {
		t.fail(item, "env_file: %v", err)
	}
	if !t.spend(item, len(text)) {
		return nil
	}
	values, err := readEnv(filename, text, raw, &t.spent, func(name string) (string, bool) {
		value, ok := t.Lookup(name)
		if !ok && earlier[name] != nil {
			return earlier[name].Value, true
		}
		return value, ok
	})
	if err != nil {
		t.mistakes.AddError(err)
	}
	return values
}

// ReadEnv reads a .env file. Its values can use the variables that lookup has, and those above them.
func ReadEnv(filename, text string, lookup Lookup) (map[string]string, error) {
	return readEnv(filename, text, false, new(int), lookup)
}

var (
	envName = regexp.MustCompile(`^(?:export[ \t]+)?([\pL\pN_.\[\]-]+)[ \t\x{a0}]*(?:([=:])|$)`)
	// A quoted value can span lines.
	quoted        = regexp.MustCompile(`(?s)^(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')[ \t]*(?:#[^\n]*)?(?:\n|$)`)
	doubleEscapes = strings.NewReplacer(`\n`, "\n", `\r`, "\r", `\t`, "\t", `\"`, `"`, `\\`, `\`, `\$`, "$$")
)

// readEnv leaves the file's text out of its errors, since it may be a secret.
func readEnv(filename, text string, raw bool, spent *int, lookup Lookup) (map[string]string, error) {
	values := map[string]string{}
	e := expander{spent: spent, unset: func(string) {}, lookup: func(name string) (string, bool) {
		if value, ok := lookup(name); ok {
			return value, true
		}
		value, ok := values[name]
		return value, ok
	}}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(text, "\ufeff"))
	for line := 1; text != ""; line++ {
		text = strings.TrimLeft(text, " \t")
		first, rest, _ := strings.Cut(text, "\n")
		match := envName.FindStringSubmatch(first)
		var err error
		switch {
		case first == "" || first[0] == '#':
		case match == nil:
			err = errors.New("a line must be NAME=VALUE, or start with #")
		case match[2] == "":
			if value, ok := lookup(match[1]); ok {
				values[match[1]] = value
			}
		case raw:
			values[match[1]] = first[len(match[0]):]
		default:
			if values[match[1]], rest, err = e.envValue(text[len(match[0]):]); err == nil {
				line += strings.Count(strings.TrimSuffix(text[:len(text)-len(rest)], "\n"), "\n")
			}
		}
		if err == nil && len(values) > maxFields {
			err = fmt.Errorf("the file has more than the limit of %d variables", maxFields)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", filename, line, err)
		}
		text = rest
	}
	return values, nil
}

// envValue reads what follows "=". rest starts at the next line.
func (e expander) envValue(text string) (value, rest string, err error) {
	text = strings.TrimLeft(text, " \t\u00a0")
	if !strings.HasPrefix(text, `"`) && !strings.HasPrefix(text, "'") {
		value, rest, _ = strings.Cut(text, "\n")
		value, _, _ = strings.Cut(value, " #")
		value, err = e.expand(strings.TrimSpace(value), 0)
		return value, rest, err
	}
	match := quoted.FindStringSubmatch(text)
	switch {
	case match == nil:
		return "", "", errors.New("a quote is not closed, or more than a comment follows it")
	case text[0] == '\'':
		value = strings.ReplaceAll(match[2], `\'`, "'")
	default:
		value, err = e.expand(doubleEscapes.Replace(match[1]), 0)
	}
	return value, text[len(match[0]):], err
}
