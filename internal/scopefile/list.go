package scopefile

import (
	"cmp"
	"errors"
	"regexp"
	"strings"
)

var (
	// Headings are matched as words, so case, spaces and decoration make no difference.
	inHeading  = regexp.MustCompile(`^(inscope|included?|includes|inclusions?|allowed|allowlist)` + nouns + `$|^` + nouns + `inscope$`)
	outHeading = regexp.MustCompile(`^(outofscope|outscope|notinscope|oos|excluded?|excludes|exclusions?|excludedfromscope|donottest|donotscan|offlimits|denylist)` + nouns +
		`$|^` + nouns + `(outofscope|notinscope|exclusions)$`)
	// led is a line that states its own effect, as `scope show` prints them.
	led = regexp.MustCompile(`(?i)^(include|exclude) +(\S+)$`)
	// labelled is a line that starts with a few words and a colon.
	labelled = regexp.MustCompile(`^([^:.]{1,60}):(?:\W*$| +(.*)$)`)
	ruleLine = regexp.MustCompile(`^[-=_*~#+|:,;" ]*$`)
	aside    = regexp.MustCompile(`\([^)]*\)\W*$`)
	// targetLabel tells "Web: app.shop.test" from "Tester: acme.test".
	targetLabel = regexp.MustCompile(`(?i)\b(scope|target|asset|host|server|web\w*|site|portal|app\w*|api|url|endpoint|(sub)?domain|wildcard|ip(v[46])?|address(es)?|cidr|range|(sub)?net(work)?|` +
		`staging|prod(uction)?|test|dev|uat|qa|internal|external|db|database|mail|vpn)s?\W*\d*$`)
	// hostsTitle is what follows the host in "shop.test pentest scope".
	hostsTitle = regexp.MustCompile(`(?i)^[^(#]*\b(scope|targets|assets|pentest|penetration|engagement|assessment)\b`)
	only       = regexp.MustCompile(`(?i)\bonly\b`)
)

const nouns = `(targets?|assets?|hosts?|domains?|urls?|ranges?|items?|list|scope)?`

var errProse = errors.New("it is not a host, a range or a URL; if it is only a note, start it with \"#\"")

func headingOf(text string) effect {
	if len(text) > 256 {
		return unstated
	}
	if strings.Contains(text, "(") && outHeading.MatchString(word(aside.ReplaceAllString(text, ""))) {
		return exclude
	}
	switch text = strings.TrimLeft(word(text), "0123456789"); {
	case inHeading.MatchString(text):
		return include
	case outHeading.MatchString(text):
		return exclude
	}
	return unstated
}

// A lister is how far readList has come.
type lister struct {
	*reader
	section effect
	// started means that no more titles can come.
	started    bool
	firstTitle int
}

// readList reads typed text and nmap's lists. Lines include until a heading says otherwise.
func (r *reader) readList(text string) {
	l, signs, line := &lister{reader: r, section: include}, map[byte]bool{}, 0
	for source := range strings.Lines(text) {
		if line++; r.Full() {
			return
		}
		if source = undecorate(source); ruleLine.MatchString(source) {
			continue
		}
		if signs[source[0]] = true; signs['+'] && signs['-'] {
			r.Fatal(line, "with lines that start with \"+\", a \"-\" might mean an exclusion; list exclusions under a line that says \"Out of scope\"")
		}
		l.readLine(line, source)
	}
	if !l.started && l.firstTitle > 0 {
		r.Add(l.firstTitle, "no scope was found: %v", errProse)
	}
}

func (l *lister) readLine(line int, source string) {
	text, e, label := bullet.ReplaceAllString(source, ""), l.section, ""
	comment := strings.HasPrefix(text, "#") || strings.HasPrefix(text, "//")
	switch match := labelled.FindStringSubmatch(text); {
	case !targetLike.MatchString(text) && (comment || match != nil || headingOf(text) != unstated) && (match == nil || match[2] == "" || comment):
		label, text = text, ""
	case comment: // A target that was commented out, or a note on one.
		l.instruct(instruction{line: line, text: strings.TrimLeft(text, "#/"), excluding: e == exclude || excludes.MatchString(text)})
		return
	case led.MatchString(text):
		match = led.FindStringSubmatch(text)
		e, text = headingOf(match[1]), match[2]
	case strings.HasPrefix(text, "!"):
		e, text = exclude, text[1:]
	case match != nil && (headingOf(match[1]) != unstated || targetLike.MatchString(match[2])):
		label, text = match[1], match[2]
	}
	switch heading := headingOf(label); {
	case heading != unstated:
		l.section, e, l.started = heading, heading, true
	case label == "":
	case e == include && excludes.MatchString(label):
		l.Add(line, "%.80q might mean that what follows is excluded; write \"Out of scope\" if so, and otherwise remove it", source)
		return
	case e == include && only.MatchString(label) && narrows.MatchString(label):
		l.Add(line, "%.80q might limit what follows to a port or a path; write HOST:PORT or URLs, and remove it", source)
		return
	case e == include && text != "" && !targetLabel.MatchString(label):
		text = source // It may not be a target at all.
	case e == exclude && !comment && widens.MatchString(label):
		l.refuse(line, e, source, errProse)
		return
	case text == "" && !comment:
		l.notice(line, "%.60q was taken for a subheading", source)
	}
	if text != "" {
		l.readTargets(line, source, text, e)
	}
}

func (l *lister) readTargets(line int, source, text string, e effect) {
	found, err := l.readEntry(line, text, e)
	titled := !l.started && e == include
	if titled && hostsTitle.MatchString(found.remark) && headingOf(found.remark) != include {
		found.rules = nil
	}
	switch {
	case err != nil:
		l.refuse(line, e, source, err)
		l.started = true
	case len(found.rules) > 0:
		l.take(line, e, source, found)
		l.started = true
	case titled && !excludes.MatchString(text):
		l.notice(line, "%.60q was taken for a title", source)
		l.firstTitle = cmp.Or(l.firstTitle, line)
	default:
		l.refuse(line, e, source, errProse)
		l.started = true
	}
}
