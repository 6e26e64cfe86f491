package scopefile

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
)

// Burp and ZAP write scope as regular expressions. A shape is one alternative of such an expression:
// text in which these marks stand for what is not literal.
const (
	anything = "\x01"
	digits   = "\x02" // Any run of digits.
	some     = "\x03" // A run of something else, which no rule can say exactly.
	label    = "\x04" // A run of whatever a label of a name can hold.
	dotted   = "\x05" // The same, and dots.
	begin    = "\x06"
	end      = "\x07"
	anyChar  = "\x08" // Only until the expression is expanded.

	// inexact are the runs that "*" is wider than.
	inexact = digits + some + label + dotted
)

const (
	maxShapes     = 1024
	maxExpression = 4096
)

var errTooManyShapes = fmt.Errorf("it has more than %d alternatives", maxShapes)

// An expander lists the alternatives of the expressions on one line.
type expander struct {
	*reader
	line int
}

// bareDot is one that nobody escaped, and that is sure to be meant as a dot.
var bareDot = regexp.MustCompile(anyChar + `([\w` + anything + inexact + `])`)

// shapesOf lists an expression's alternatives, with "^" and "$" kept as marks.
func (x expander) shapesOf(expression string) ([]string, error) {
	if len(expression) > maxExpression || strings.ContainsFunc(expression, func(c rune) bool { return c < ' ' }) {
		return nil, fmt.Errorf("an expression is one line of at most %d characters", maxExpression)
	}
	// Both tools ignore case, and a flag would make each letter a class.
	tree, err := syntax.Parse(strings.ReplaceAll(expression, "(?i)", ""), syntax.Perl)
	if err != nil {
		return nil, fmt.Errorf("not a regular expression that can be followed: %.120s", err.Error())
	}
	shapes, err := x.expand(tree)
	for i, shape := range shapes {
		if !x.spend(x.line, 256+64*len(shape)) {
			return nil, errTooManyShapes
		}
		shapes[i] = strings.ReplaceAll(bareDot.ReplaceAllString(shape, ".$1"), anyChar, some)
	}
	return shapes, err
}

func (x expander) expand(re *syntax.Regexp) (shapes []string, err error) {
	switch re.Op {
	case syntax.OpEmptyMatch:
		return []string{""}, nil
	case syntax.OpLiteral:
		text := string(re.Rune)
		if strings.ContainsFunc(text, func(c rune) bool { return c < ' ' || c == '*' }) {
			return nil, errors.New("it has a literal \"*\" or a control character")
		}
		if re.Flags&syntax.FoldCase != 0 {
			text = strings.ToLower(text)
		}
		return []string{text}, nil
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return []string{anyChar}, nil
	case syntax.OpBeginText, syntax.OpBeginLine:
		return []string{begin}, nil
	case syntax.OpEndText, syntax.OpEndLine:
		return []string{end}, nil
	case syntax.OpCapture:
		return x.expand(re.Sub[0])
	case syntax.OpCharClass:
		for pair := range slices.Chunk(re.Rune, 2) {
			for c := pair[0]; c <= pair[1]; c++ {
				if shapes = append(shapes, string(c)); len(shapes) > 26 || c <= ' ' || c == '*' {
					return []string{some}, nil
				}
			}
		}
		return shapes, nil
	case syntax.OpQuest:
		shapes, err = x.expand(re.Sub[0])
		return append(shapes, ""), err
	case syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
		return x.expandRun(re)
	case syntax.OpAlternate, syntax.OpConcat:
		return x.expandParts(re)
	}
	return nil, fmt.Errorf("%q cannot be followed", re)
}

// admits reports whether a class, or ".", matches each of some characters.
func admits(re *syntax.Regexp, chars string) bool {
	return re.Op == syntax.OpAnyChar || re.Op == syntax.OpAnyCharNotNL || (re.Op == syntax.OpCharClass && !strings.ContainsFunc(chars, func(c rune) bool {
		for pair := range slices.Chunk(re.Rune, 2) {
			if pair[0] <= c && c <= pair[1] {
				return false
			}
		}
		return true
	}))
}

const labelChars = "abcdefghijklmnopqrstuvwxyz0123456789-"

// labels matches any number of a name's labels, each with its dot.
var labels = regexp.MustCompile("^[" + anything + label + dotted + "][." + anyChar + "]$")

func (x expander) expandRun(re *syntax.Regexp) ([]string, error) {
	sub := re.Sub[0]
	unbounded := re.Op != syntax.OpRepeat || (re.Max < 0 && re.Min <= 1)
	switch inner, err := x.expand(sub); {
	case err != nil:
		return nil, err
	case unbounded && admits(sub, labelChars+"._/%~:;=@"):
		return []string{anything}, nil
	case unbounded && admits(sub, labelChars+".") && !admits(sub, "/"):
		return []string{dotted}, nil
	case unbounded && admits(sub, labelChars) && !admits(sub, "/"):
		return []string{label}, nil
	case strings.Join(inner, "") == "0123456789" && len(inner) == 10 && re.Min <= 1 && (unbounded || re.Max >= 3):
		return []string{digits}, nil
	case len(inner) == 1 && labels.MatchString(inner[0]) && re.Op == syntax.OpStar:
		return []string{dotted + ".", ""}, nil
	case len(inner) == 1 && labels.MatchString(inner[0]) && re.Op == syntax.OpPlus:
		return []string{dotted + "."}, nil
	case re.Op == syntax.OpRepeat && re.Max >= 0 && re.Max <= 4 && !slices.Contains(inner, anyChar) && !slices.Contains(inner, some):
		return x.expand(re.Simplify())
	}
	return []string{some}, nil
}

func (x expander) expandParts(re *syntax.Regexp) (shapes []string, _ error) {
	if re.Op == syntax.OpConcat {
		shapes = []string{""}
	}
	for _, sub := range re.Sub {
		next, err := x.expand(sub)
		if err != nil {
			return nil, err
		}
		switch {
		case re.Op == syntax.OpAlternate:
			shapes = append(shapes, next...)
		case len(shapes)*len(next) > maxShapes:
			return nil, errTooManyShapes
		default:
			shapes = product(shapes, next)
		}
		work := 0
		for _, shape := range shapes {
			work += 64 + len(shape)
		}
		if len(shapes) > maxShapes || !x.spend(x.line, work) {
			return nil, errTooManyShapes
		}
	}
	return shapes, nil
}

func product(heads, tails []string) (joined []string) {
	for _, head := range heads {
		for _, tail := range tails {
			joined = append(joined, head+tail)
		}
	}
	return joined
}

var (
	runs    = regexp.MustCompile("[" + anything + inexact + "]+")
	anchors = strings.NewReplacer(begin, "", end, "")
	// numbered is an address whose last octets may be anything.
	numbered = regexp.MustCompile(`^\d+(\.\d+){0,2}(\.[` + anything + digits + `])+$`)

	errTooFine = errors.New("no rule says exactly this, and a wider one is never guessed; list the hosts or paths, or use \".*\"")
)

// searched gives a shape the ends that it has when it is searched for, rather than matched whole.
func searched(shape string) string {
	if !strings.HasPrefix(shape, begin) {
		shape = anything + shape
	}
	if !strings.HasSuffix(shape, end) {
		shape += anything
	}
	return anchors.Replace(shape)
}

// hostsOf spells a shape as the hosts of rules.
func hostsOf(shape string, e effect) ([]string, error) {
	if numbered.MatchString(shape) && (strings.Count(shape, ".") == 3 || strings.HasSuffix(shape, anything)) && strings.Count(shape, ".") <= 3 {
		return expandOctets(runs.ReplaceAllString(shape, "*") + strings.Repeat(".*", 3-strings.Count(shape, ".")))
	}
	switch first, rest, _ := strings.Cut(shape, "."); {
	case (first == dotted || (first != "" && strings.Trim(first, anything) == "")) && !runs.MatchString(rest) && strings.Contains(rest, "."):
		return []string{"*." + rest}, nil
	case e == exclude:
		return []string{runs.ReplaceAllString(shape, "**")}, nil
	case strings.ContainsAny(shape, inexact):
		return nil, errTooFine
	case !strings.Contains(shape, "."):
		return nil, errors.New("a keyword would match other people's hosts; write the whole name")
	}
	return []string{runs.ReplaceAllString(shape, "*")}, nil
}

// pathOf spells a shape as the path of a rule. An exclusion loses any query, and so excludes more.
func pathOf(shape string, e effect) (string, error) {
	if head, _, hasQuery := strings.Cut(shape, "?"); hasQuery && e == exclude && runs.ReplaceAllString(strings.TrimPrefix(head, "/"), "") != "" {
		shape = head
	} else if hasQuery {
		return "", errors.New("scope does not go by a URL's query")
	}
	if e == include && strings.ContainsAny(shape, inexact) {
		return "", errTooFine
	}
	path := "/" + strings.TrimPrefix(strings.ReplaceAll(runs.ReplaceAllString(shape, "*"), " ", "%20"), "/")
	if rest, anyDirectory := strings.CutPrefix(path, "/*/"); anyDirectory && e == exclude && !strings.HasPrefix(shape, "/") {
		path = "/*" + rest // The run before the slash may be empty.
	}
	if !strings.HasSuffix(path, "*") {
		path += "$"
	}
	return path, nil
}
