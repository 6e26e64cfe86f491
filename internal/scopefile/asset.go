package scopefile

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An asset is one row of a platform's export, by the words of its columns or keys.
type asset map[string]string

// What the platforms call their columns, the most telling first.
var (
	targetColumns = []string{"identifier", "assetidentifier", "endpoint", "target", "targetname", "asset", "assetname", "name", "uri", "url", "domain", "host", "hostname", "location", "ipaddress", "ip"}
	typeColumns   = []string{"assettype", "type", "category", "targettype"}
	effectColumns = []string{"eligibleforsubmission", "inscope", "scope", "coverage", "tier", "outofscope"}
	noteColumns   = []string{"instruction", "instructions", "description", "notes", "note", "comment", "comments"}
	// limitColumns would make a row narrower than its target says.
	limitColumns = []string{"port", "ports", "path", "paths", "protocol", "exclude", "excluded", "exclusions", "except"}
)

var (
	networkType = regexp.MustCompile(`^(urls?|wildcards?|cidr|ip(address|range|v4|v6)?(es|s)?|domains?|subdomains?|web(site|app|application)?(testing)?|api(testing)?|network(testing)?|hosts?|)$`)
	otherType   = regexp.MustCompile(`android|ios|apple|googleplay|testflight|apk|ipa$|windowsapp|mobile|sourcecode|executable|hardware|device|iot|smartcontract|aimodel|^application$`)
	says        = map[effect]*regexp.Regexp{
		include: regexp.MustCompile(`^(true|t|yes|y|1|wahr|vrai|verdadero|waar|in|inscope|included?|eligible|tier\d|nobounty)$`),
		exclude: regexp.MustCompile(`^(false|f|no|n|0|falsch|faux|falso|onwaar|out|outofscope|notinscope|oos|excluded?|ineligible)$`),
	}
)

func (a asset) first(columns []string) string {
	for _, column := range columns {
		if text := strings.TrimSpace(a[column]); text != "" {
			return text
		}
	}
	return ""
}

// effect returns what the row says of itself. If any column excludes, it excludes.
func (a asset) effect(inherited effect) (effect, error) {
	found := inherited
	for _, column := range effectColumns {
		text := word(a[column])
		in, out := says[include].MatchString(text), says[exclude].MatchString(text)
		if column == "outofscope" && !strings.Contains(text, "scope") {
			in, out = out, in
		}
		switch {
		case out:
			return exclude, nil
		case in && found == unstated:
			found = include
		case !in && text != "" && inherited == unstated:
			return unstated, errors.New("its " + column + " says neither that it is in scope nor that it is out")
		}
	}
	return found, nil
}

func (r *reader) readAsset(line int, a asset, inherited effect) {
	source := a.first(targetColumns)
	e, err := a.effect(inherited)
	kind := a.first(typeColumns)
	switch {
	case a["archivedat"] != "" && e == include:
		r.notice(line, "%.60q is archived, and was skipped", source)
		return
	case otherType.MatchString(word(kind)):
		r.notice(line, "%.60q is no network asset (%.40s), and was skipped", source, kind)
		return
	case err == nil && e == unstated:
		err = errors.New("nothing says whether it is in scope or out")
	case e == include && a.first(limitColumns) != "":
		err = errors.New("another column limits it; write the port or the path in the target itself")
	}
	if err != nil {
		r.refuse(line, unstated, source, err)
		return
	}

	// A name may be only a label, with the target beside it. An inclusion takes the first column
	// that holds one, and an exclusion all of them.
	network, taken := networkType.MatchString(word(kind)), false
	for _, column := range targetColumns {
		for text := range strings.SplitSeq(undecorate(a[column]), "\n") {
			found, err := readEntry(text, e)
			if e == include && !network && (err != nil || !allUnmistakable(found.rules)) {
				continue
			}
			if err == nil && len(found.rules) == 0 && text != "" && (taken || (e == exclude && targetLike.MatchString(text))) && column != "name" {
				err = errProseCell
			}
			if err != nil {
				r.refuse(line, e, text, err)
				return
			}
			if len(found.rules) > 0 {
				r.take(line, e, text, found)
				taken = true
			}
		}
		if taken && e == include {
			r.instructions = append(r.instructions, instruction{line, source, a.first(noteColumns)})
			break
		}
	}
	if !taken && (e == exclude || network) {
		r.refuse(line, e, source, errProseCell)
	} else if !taken {
		r.notice(line, "%.60q may be no network asset (%.40s), and was skipped", source, kind)
	}
}

var errProseCell = errors.New("it is not a host, a range or a URL; replace it with those that it stands for, or remove the row")

// allUnmistakable is false for a bare name, which under no known type may as well be a product's.
func allUnmistakable(rules []string) bool {
	return !slices.ContainsFunc(rules, func(text string) bool {
		rule, err := scope.ParseInclude(text)
		return err != nil || (rule.Name() != "" && rule.Whole())
	})
}

// An instruction is the prose that goes with an included asset.
type instruction struct {
	line         int
	target, text string
}

var (
	// carvesOut is narrower than excludes, since most instructions forbid some kind of test.
	carvesOut = regexp.MustCompile(`(?i)\b(exclu\w*|except\w*|out.of.scope|not.in.scope|oos|off.limits|(not|n't|never) (be )?(test|scan|touch|attack)\w*)`)
	sentence  = regexp.MustCompile(`[.!?]\s|\n\n`)
)

// checkInstructions refuses one that names, as an exception, what the file's rules leave in scope.
func (r *reader) checkInstructions() {
	var rules *policy.Engagement
	for _, i := range r.instructions {
		for _, text := range sentence.Split(undecorate(i.text), -1) {
			if !carvesOut.MatchString(text) {
				continue
			}
			if rules == nil {
				rules = &policy.Engagement{Expires: time.Unix(1, 0), Include: scope.NewSet(r.Include...), Exclude: scope.NewSet(r.Exclude...)}
				rules.Site.Networks = policy.AllPrivateNetworks()
			}
			for token := range strings.FieldsSeq(text) {
				token = strings.Trim(token, "()[]<>\"'`,;:.!?")
				named := strings.Replace(strings.TrimSuffix(token, "*"), "*", "x", 1)
				if strings.HasPrefix(token, "/") && len(token) > 1 {
					named = strings.Replace(strings.TrimRight(i.target, "/*"), "*", "x", 1) + named
				} else if strings.EqualFold(token, i.target) || !targetLike.MatchString(token) {
					continue
				}
				if d, err := scope.ParseDestination(named); err == nil && policy.Decide(rules, policy.FlowTo(d, time.Unix(0, 0))).Allowed() {
					r.Add(i.line, "its instruction might exclude %.80q, which the rows leave in scope; add a row that excludes it, or remove the instruction", token)
				}
			}
			r.notice(i.line, "this instruction is not enforced: %.120q", text)
		}
	}
}
