package compose

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// An expander replaces $NAME, ${NAME} and ${NAME:-word} and its kin, as the Compose specification says.
type expander struct {
	lookup Lookup
	// unset is told of a variable that has no value and no default.
	unset func(name string)
	spent *int
}

var (
	variableName = regexp.MustCompile(`^[A-Za-z_]\w*`)
	operator     = regexp.MustCompile(`^:?[-+?]`)
	errBraces    = errors.New("\"${\" must start ${NAME} or ${NAME:-default}; for a plain dollar sign, write $$")
)

func (e expander) expand(text string, depth int) (string, error) {
	if depth > maxDepth {
		return "", fmt.Errorf("variables are nested more than %d deep", maxDepth)
	}
	var out strings.Builder
	for {
		before, rest, found := strings.Cut(text, "$")
		if out.WriteString(before); !found {
			return out.String(), nil
		}
		value, inner := "$", variableName.FindString(rest)
		switch {
		case inner != "":
			text = rest[len(inner):]
		case strings.HasPrefix(rest, "{"):
			end := closingBrace(rest)
			if end < 2 {
				return "", errBraces
			}
			inner, text = rest[1:end], rest[end+1:]
		default:
			text = strings.TrimPrefix(rest, "$")
		}
		if inner != "" {
			var err error
			if value, err = e.value(inner, depth); err != nil {
				return "", err
			}
		}
		if *e.spent += len(value) + nodeCost; *e.spent > maxSpent {
			return "", fmt.Errorf("the variables come to more than the limit of %d MiB", maxSpent>>20)
		}
		out.WriteString(value)
	}
}

// closingBrace returns where the brace that starts a text is closed, or -1.
func closingBrace(text string) int {
	open := 0
	for i, c := range []byte(text) {
		switch c {
		case '{':
			open++
		case '}':
			if open--; open == 0 {
				return i
			}
		}
	}
	return -1
}

// value reads what is between the braces.
func (e expander) value(inner string, depth int) (string, error) {
	name := variableName.FindString(inner)
	op := operator.FindString(inner[len(name):])
	if name == "" || (op == "" && name != inner) {
		return "", errBraces
	}
	value, isSet := e.lookup(name)
	if op == "" {
		if !isSet {
			e.unset(name)
		}
		return value, nil
	}
	word, has := inner[len(name)+len(op):], isSet && (value != "" || op[0] != ':')
	switch kind := op[len(op)-1]; {
	case kind == '-' && !has, kind == '+' && has:
		return e.expand(word, depth+1)
	case kind == '?' && !has:
		return "", fmt.Errorf("the variable %.80s needs a value: %.200s", name, cmp.Or(word, "set it, or put it in .env"))
	}
	return value, nil
}
