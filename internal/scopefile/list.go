package scopefile

import (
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
	ruleLine = regexp.MustCompile(`^[-=_*~#+|: ]*$`)
)

const nouns = `(targets?|assets?|hosts?|domains?|urls?|ranges?|items?|list|scope)?`

var errProse = errors.New("it is not a host, a range or a URL; if it is only a note, start it with \"#\"")

func headingOf(text string) effect {
	switch text = strings.TrimLeft(word(text), "0123456789"); {
	case inHeading.MatchString(text):
		return include
	case outHeading.MatchString(text):
		return exclude
	}
	return unstated
}

// readList reads typed text and nmap's lists. Lines include until a heading says otherwise.
func (r *reader) readList(text string) {
	section, titled, signs := include, true, map[string]bool{}
	for i, source := range strings.Split(text, "\n") {
		if r.Full() {
			return
		}
		source = undecorate(source)
		if ruleLine.MatchString(strings.NewReplacer(",", "", ";", "", `"`, "").Replace(source)) {
			continue
		}
		if signs[source[:1]] = true; signs["+"] && signs["-"] {
			r.Fatal(i+1, "with lines that start with \"+\", a \"-\" might mean an exclusion; list exclusions under a line that says \"Out of scope\"")
		}
		line, e := bullet.ReplaceAllString(source, ""), section
		comment := strings.HasPrefix(line, "#") || strings.HasPrefix(line, "//")
		label := ""
		switch match := labelled.FindStringSubmatch(line); {
		case !targetLike.MatchString(line) && (comment || match != nil || headingOf(line) != unstated) && (match == nil || match[2] == "" || comment):
			label, line = line, ""
		case comment:
			continue // A target that was commented out, or a note on one.
		case led.MatchString(line):
			match = led.FindStringSubmatch(line)
			e, line = headingOf(match[1]), match[2]
		case strings.HasPrefix(line, "!"):
			e, line = exclude, line[1:]
		case match != nil && (headingOf(match[1]) != unstated || targetLike.MatchString(match[2])):
			label, line = match[1], match[2]
		}
		if heading := headingOf(label); heading != unstated {
			section, e, titled = heading, heading, false
		} else if section == include && excludes.MatchString(label) {
			r.Add(i+1, "%.80q might mean that what follows is excluded; write \"Out of scope\" if so, and otherwise remove it", source)
			continue
		}
		if line == "" {
			continue
		}

		found, err := readEntry(line, e)
		switch {
		case err != nil:
			r.refuse(i+1, e, source, err)
		case len(found.rules) > 0:
			r.take(i+1, e, source, found)
			titled = false
		case titled && e == include && !excludes.MatchString(line):
			r.notice(i+1, "%.60q was taken for a title", source)
		default:
			r.refuse(i+1, e, source, errProse)
		}
	}
}
