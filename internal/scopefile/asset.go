package scopefile

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"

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
	appType     = regexp.MustCompile(`android|ios|apple|googleplay|testflight|apk|ipa$|windowsapp|mobile`)
	otherType   = regexp.MustCompile(`sourcecode|^code$|executable|hardware|device|iot|smartcontract|aimodel|^application$`)
	// shelf is the page of an app or of source code, on a site that is not the programme's own.
	shelf = regexp.MustCompile(`(?i)^(https?://)?(www\.)?(github\.com|gitlab\.com|bitbucket\.org|(apps|itunes)\.apple\.com|(play|chrome|chromewebstore)\.google\.com|marketplace\.atlassian\.com)/[^*]`)
	says  = map[effect]*regexp.Regexp{
		include: regexp.MustCompile(`^(true|t|yes|y|1|wahr|vrai|verdadero|waar|ja|oui|in|inscope|included?|eligible|tier\d|nobounty)$`),
		exclude: regexp.MustCompile(`^(false|f|no|n|0|falsch|faux|falso|onwaar|nein|non|nee|out|outofscope|notinscope|oos|excluded?|ineligible)$`),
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
	for _, text := range a {
		if headingOf(text) == exclude {
			return exclude, nil
		}
	}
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
		case !in && text != "" && (inherited == unstated || (inherited == include && column != "tier" && column != "scope")):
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
	case appType.MatchString(word(kind)) || (otherType.MatchString(word(kind)) && (e != exclude || !isExclusion(source))):
		r.notice(line, "%.60q is no network asset (%.40s), and was skipped", source, kind)
	case err != nil:
		r.refuse(line, unstated, source, err)
	case e == unstated:
		r.refuse(line, e, source, errors.New("nothing says whether it is in scope or out"))
	case e == exclude:
		r.excludeAsset(line, a)
	case a.first(limitColumns) != "":
		r.refuse(line, e, source, errors.New("another column limits it; write the port or the path in the target itself"))
	default:
		r.includeAsset(line, a, kind)
	}
}

// isExclusion reports whether a device or a repository has an address, which may lie under a wildcard.
func isExclusion(text string) bool {
	_, err := scope.ParseExclude(text)
	return err == nil && namesHost.MatchString(text)
}

// cells returns the different texts that may hold its targets. A name may be only a label, with the
// target beside it.
func (a asset) cells() (cells []string) {
	for _, column := range targetColumns {
		if text := undecorate(a[column]); text != "" && !slices.Contains(cells, text) {
			cells = append(cells, text)
		}
	}
	return cells
}

// excludeAsset takes every column that holds a target.
func (r *reader) excludeAsset(line int, a asset) {
	taken := false
	for _, cell := range a.cells() {
		isLabel := cell == undecorate(a["name"]) && !widens.MatchString(cell) && !namesHost.MatchString(cell)
		for text := range strings.SplitSeq(cell, "\n") {
			found, err := r.readEntry(line, text, exclude)
			if err == nil && len(found.rules) == 0 && strings.TrimSpace(text) != "" && !isLabel {
				err = errProseCell
			}
			if err != nil {
				r.refuse(line, exclude, text, err)
				return
			}
			if len(found.rules) > 0 {
				r.take(line, exclude, text, found)
				taken = true
			}
		}
	}
	if !taken {
		r.refuse(line, exclude, a.first(targetColumns), errProseCell)
	}
}

// includeAsset takes one column.
func (r *reader) includeAsset(line int, a asset, kind string) {
	source, network := a.included(), networkType.MatchString(word(kind))
	for text := range strings.SplitSeq(source, "\n") {
		found, err := r.readEntry(line, text, include)
		switch {
		case r.Full() || (text == "" && source != ""):
		case slices.ContainsFunc(found.rules, shelf.MatchString):
			r.notice(line, "%.60q is where an app or its source is kept, and was skipped", text)
		case !network && (err != nil || len(found.rules) == 0 || !allUnmistakable(found.rules)):
			r.notice(line, "%.60q may be no network asset (%.40s), and was skipped", text, kind)
			r.instruct(instruction{line: line, text: text})
		case err != nil || len(found.rules) == 0:
			r.refuse(line, include, text, cmp.Or(err, errProseCell))
		default:
			r.take(line, include, text, found)
		}
	}
	for _, column := range noteColumns {
		r.instruct(instruction{line: line, target: source, text: a[column]})
	}
}

// included returns the text of its targets. Bugcrowd's have a name and a link, and the name is the
// target unless it could be a product's.
func (a asset) included() string {
	name, link := undecorate(a["name"]), undecorate(cmp.Or(a.first([]string{"uri", "url"}), a.first([]string{"domain", "host", "hostname", "location", "ipaddress", "ip"})))
	first := undecorate(a.first(targetColumns))
	if name == "" || link == "" || (first != name && first != link) {
		return first
	}
	token, _, _ := strings.Cut(name, " ")
	if token = strings.ToLower(strings.TrimRight(token, ",;/")); !namesHost.MatchString(token) {
		return link
	}
	to, _ := scope.ParseDestination(link)
	if string(to.Name) == token || strings.ContainsAny(token, "*:/") || allUnmistakable([]string{token}) {
		return name
	}
	return link
}

var errProseCell = errors.New("it is not a host, a range or a URL; replace it with those that it stands for, or remove the row")

// allUnmistakable is false for a bare name or a page, which under no known type may as well be a
// product, or where to read about one.
func allUnmistakable(rules []string) bool {
	return !slices.ContainsFunc(rules, func(text string) bool {
		rule, err := scope.ParseInclude(text)
		return err != nil || (rule.Name() != "" && (rule.Whole() || rule.HasPath()))
	})
}
