// Package scopefile reads scope as testers bring it: the exports of bounty platforms, Burp's and
// ZAP's files, nmap's target lists and typed text. It tells them apart by what they hold. It never
// guesses wider: an inclusion gets its narrower meaning, an exclusion its wider, and what is left in
// doubt refuses the file.
package scopefile

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Limits on a file.
const (
	MaxBytes = 8 << 20
	// MaxRules applies to inclusions and to exclusions.
	MaxRules   = 20000
	maxNotices = 50

	// A short line can stand for thousands of rules, so work has a limit too. Its unit is about what
	// it takes to copy a byte.
	maxWork  = 1 << 29
	ruleCost = 2048
)

// A Scope is what a file means.
type Scope struct {
	Include, Exclude []scope.Rule
	// Notices say what was skipped or ignored, each as FILENAME:LINE.
	Notices []string
}

// An effect is what an entry does.
type effect uint8

const (
	unstated effect = iota
	include
	exclude
)

func (e effect) parse(text string) (scope.Rule, error) {
	if e == include {
		return scope.ParseInclude(text)
	}
	return scope.ParseExclude(text)
}

type reader struct {
	Scope
	mistakes.List
	seen        map[string]bool
	moreNotices int
	work        int
	ports       map[string]string // What Burp's expressions for them came to.
	// instructions are read once all the rules are known.
	instructions []instruction
}

var (
	startsAsJSON = regexp.MustCompile(`^\s*(\{|\[\s*[{\["\]])`)
	startsAsXML  = regexp.MustCompile(`(?i)^\s*<(\?xml|!--|!doctype|[a-z]+[ >])`)
)

// Parse reads a file. The error names each mistake as FILENAME:LINE.
func Parse(filename string, data []byte) (Scope, error) {
	r := &reader{List: mistakes.List{Filename: filename}, seen: map[string]bool{}, ports: map[string]string{}}
	text, ok := r.decode(data)
	switch body := untitled(text); {
	case !ok:
	case startsAsJSON.MatchString(body):
		r.readJSON(body)
	case startsAsXML.MatchString(body):
		r.readZAP(body)
	case !r.readTable(text):
		r.readList(text)
	}
	r.checkInstructions()
	if err := r.Err(); err != nil {
		return Scope{}, err
	}
	if r.moreNotices > 0 {
		r.Notices = append(r.Notices, fmt.Sprintf("%s: and %d more notices", filename, r.moreNotices))
	}
	return r.Scope, nil
}

// untitled empties the first lines, as far as they can only be a title. The others keep their numbers.
func untitled(text string) string {
	skipped := 0
	for line := range strings.Lines(text) {
		if skipped == maxTitleLines || strings.ContainsAny(line, "{[<") || len(line) > 256 || namesHost.MatchString(line) || excludes.MatchString(line) {
			break
		}
		text, skipped = text[len(line):], skipped+1
	}
	return strings.Repeat("\n", skipped) + text
}

// spend counts work, and reports whether to go on.
func (r *reader) spend(line, work int) bool {
	if r.work += work; r.work > maxWork {
		r.Fatal(line, "up to here, the file stands for too many rules or alternatives; write fewer and plainer ones")
	}
	return !r.Full()
}

func (r *reader) notice(line int, format string, args ...any) {
	if len(r.Notices) == maxNotices {
		r.moreNotices++
		return
	}
	r.Notices = append(r.Notices, fmt.Sprintf("%s:%d: %s", r.Filename, line, fmt.Sprintf(format, args...)))
}

// add takes rules as an engagement file would spell them. source is what the line says.
func (r *reader) add(line int, e effect, source string, texts ...string) {
	list := &r.Exclude
	if e == include {
		list = &r.Include
	}
	for _, text := range texts {
		if !r.spend(line, ruleCost+64*len(text)) {
			return
		}
		rule, err := e.parse(text)
		if err != nil {
			r.refuse(line, e, source, err)
			return
		}
		if key := fmt.Sprint(e, rule); !r.seen[key] {
			r.seen[key], *list = true, append(*list, rule)
		}
		if len(*list) > MaxRules {
			r.Fatal(line, "this makes more than %d rules, which is the limit", MaxRules)
		}
	}
}

func (r *reader) refuse(line int, e effect, source string, why error) {
	if e == exclude {
		r.Add(line, "the exclusion %.80q cannot be read: %v", source, why)
	} else {
		r.Add(line, "%.80q: %v", source, why)
	}
}
