package scopefile

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

const maxEntryBytes = 1 << 20

// An entry is what a person wrote on one line, or in one cell: targets, and perhaps a remark.
type entry struct {
	rules  []string
	remark string
	notes  []string
}

var (
	bullet     = regexp.MustCompile(`^(?:(?:[-*+>·o]|\d{1,3}[.)]|\(\d{1,3}\))\s+|[•◦▪▫‣⁃●○■□►▸\x{f0b7}]\s*)+`)
	link       = regexp.MustCompile(`\[([^\]]+)\]\(https?://[^)\s]*\)`)
	spacedSpan = regexp.MustCompile(`(\d+\.\d+\.\d+\.\d+|:[0-9a-fA-F]+) *(?:-|\bto\b) *(\d+\.\d+\.\d+\.\d+|[0-9a-fA-F]*:[0-9a-fA-F:]+|\d{1,3}(?:$|[,;]))`)
	spacedMask = regexp.MustCompile(`(\d+\.\d+\.\d+\.\d+) */ *(\d)`)
	// targetLike tells a target from a word. It may still prove to be no rule.
	targetLike = regexp.MustCompile(`[^.\s]\.[^.\s]|^\.\w|://|\w:\d|::`)
	namesHost  = regexp.MustCompile(`[\pL\d*]\.\pL{2}|\d\.\d+\.[\d*]|::`)
	// spanOrPort may as well be an address and the port that is open there.
	spanOrPort = regexp.MustCompile(`\d+\.\d+\.\d+\.\d+ +- +(2[1235]|53|8[08]|1(10|35|39|43|61))($|[,;])`)
	joined     = regexp.MustCompile(`^(?i:and|&) +(\S+)`)
	numeric    = regexp.MustCompile(`^\d+(-\d+)?(/|$)`)

	// excludes is what may take something out of scope, and narrows what may limit a target.
	excludes = regexp.MustCompile(`(?i)\b(not?|non|never|none|nor|without|but|unless|minus|exclu\w*|excl|except\w*|out|oos|off|avoid\w*|skip\w*|ignor\w*|omit\w*|leave|` +
		`forbid\w*|prohibit\w*|den(y|ied)|disallow\w*|ineligible|unauthori[sz]ed|restrict\w*|block\w*|blacklist\w*|denylist\w*|remov\w*|retir\w*|decommission\w*|` +
		`descoped?|w/o|apart|other than|save for|aside|besides|false|dont|third.party|3rd.party|nicht|kein\w*|sauf|hors|pas|niet|geen|fuera|ausgeschlossen\w*|ausschl\w*|ausgenommen|ausnahme\w*|au(ss|ß)er\w*|uitgesl\w*|buiten|esclus\w*)\b|n't|n/a|[❌✗✘✖⛔🚫]`)
	narrows = regexp.MustCompile(`(?i)\b(ports?|tcp|udp|https?|paths?)\b|(^|[\s(:])/\w|^\W*\d[\d\W]*(only)?\W*$|:\d`)
	widens  = regexp.MustCompile(`(?i)\b(and|or|also|plus|incl\w*|all|any\w*|every\w*|sub.?domains?|below|under|etc|others?|similar|related|through|thru|to +\d+)\b|[&+*…]|\.\.\.`)
)

// readEntry returns no rules, and no error, for prose.
func (r *reader) readEntry(line int, text string, e effect) (found entry, _ error) {
	defer func() { r.spend(line, 256*len(found.rules)) }()
	if len(text) > maxEntryBytes {
		return found, fmt.Errorf("it is longer than %d MiB", maxEntryBytes>>20)
	}
	text = link.ReplaceAllString(bullet.ReplaceAllString(undecorate(text), ""), "$1")
	if e == include && spanOrPort.MatchString(text) {
		return found, errors.New("the last number could be a port or the end of a range; write ADDRESS:PORT, or the range with no spaces")
	}
	text = spacedMask.ReplaceAllString(spacedSpan.ReplaceAllString(text, "$1-$2"), "$1/$2")
	for rest := text; ; {
		if rest = strings.TrimLeft(rest, " \n,;|"); rest == "" {
			return found, nil
		}
		if next := joined.FindStringSubmatch(rest); next != nil && len(found.rules) > 0 && namesHost.MatchString(next[1]) {
			rest = rest[len(next[0])-len(next[1]):]
		}
		token := rest
		if i := strings.IndexAny(rest, " \n"); i >= 0 {
			token = rest[:i]
		}
		if !targetLike.MatchString(token) || strings.ContainsAny(token[:1], "(#") || strings.HasPrefix(token, "//") || token == "e.g." {
			found.remark = rest
			return found, found.checkRemark(e)
		}
		if after := strings.TrimSpace(rest[len(token):]); strings.HasSuffix(token, "-") && after != "" && !strings.ContainsAny(after[:1], "0123456789#") {
			return found, errors.New("the dash could start a remark or leave a range open; put a space before it, or end the range")
		}
		written := token
		if strings.HasSuffix(token, ":") && !strings.HasSuffix(token, "::") && token != rest {
			written = token[:len(token)-1] // It leads to a remark.
		}
		for _, target := range splitTargets(written) {
			if err := found.add(unquote(target, e), e); err != nil {
				return found, err
			}
			if len(found.rules) > MaxRules {
				return found, fmt.Errorf("it makes more than %d rules", MaxRules)
			}
		}
		rest = rest[len(token):]
	}
}

func (found entry) checkRemark(e effect) error {
	switch remark := found.remark; {
	case len(found.rules) == 0:
	case e == include && (excludes.MatchString(remark) || says[exclude].MatchString(word(remark))):
		return fmt.Errorf("the remark %.60q might mean an exclusion; list what is out of scope by itself, or remove the remark", remark)
	case e == include && narrows.MatchString(remark):
		return fmt.Errorf("the remark %.60q might limit it to a port or a path; write HOST:PORT or a URL, or remove the remark", remark)
	case e == exclude && (widens.MatchString(remark) || targetLike.MatchString(remark) || numeric.MatchString(remark)):
		return fmt.Errorf("the remark %.60q might exclude more; list each host by itself, or remove the remark", remark)
	}
	return nil
}

// splitTargets divides at separators, but not inside nmap's lists of octets, or a list of ports.
func splitTargets(token string) (targets []string) {
	for part := range strings.FieldsFuncSeq(token, func(c rune) bool { return c == ';' || c == '|' }) {
		if part = strings.Trim(part, ","); octetList.MatchString(part) {
			targets = append(targets, part)
			continue
		}
		var pieces []string
		for piece := range strings.FieldsFuncSeq(part, func(c rune) bool { return c == ',' }) {
			if len(pieces) > 0 && !numeric.MatchString(piece) {
				targets, pieces = append(targets, strings.Join(pieces, ",")), nil
			}
			pieces = append(pieces, piece)
		}
		targets = append(targets, strings.Join(pieces, ","))
	}
	return slices.DeleteFunc(targets, func(target string) bool { return target == "" })
}

func unquote(target string, e effect) string {
	target = strings.Trim(target, "\"'`<>")
	if inner, bold := strings.CutPrefix(target, "**"); bold && e == include && strings.HasSuffix(inner, "**") {
		return strings.TrimSuffix(inner, "**")
	}
	return target
}

func (found *entry) add(target string, e effect) error {
	switch {
	case strings.HasPrefix(target, "-") || strings.HasPrefix(target, "!") || strings.HasPrefix(target, "~"):
		return errors.New("the sign before it might mean an exclusion; list exclusions under a line that says \"Out of scope\"")
	case strings.HasPrefix(target, "."):
		return errors.New("a leading dot may or may not take in the name itself; write the name, a wildcard, or both")
	case !targetLike.MatchString(target):
		return fmt.Errorf("%.40q is not a host, a range or a URL", target)
	case octetList.MatchString(target) && strings.ContainsAny(target, ",-*"):
		ranges, err := expandOctets(target)
		found.rules = append(found.rules, ranges...)
		return err
	}
	if address, mask, ok := strings.Cut(target, "/"); ok {
		target = address + "/" + prefixLength(mask)
	}
	if p, err := netip.ParsePrefix(target); err == nil && p.Masked() != p {
		found.notes = append(found.notes, fmt.Sprintf("%s was read as nmap reads it, as all of %s", target, p.Masked()))
		target = p.Masked().String()
	}
	if e == exclude {
		wide, err := widen(target)
		if err != nil {
			return err
		}
		if wide != target {
			found.notes, target = append(found.notes, fmt.Sprintf("the exclusion %.80q was read as %.80q", target, wide)), wide
		}
	}
	found.rules = append(found.rules, target)
	return nil
}

var (
	urlParts = regexp.MustCompile(`^(\w+://)?([^/:]*)([^/]*)(.*)$`)
	stars    = regexp.MustCompile(`\*+`)
)

// widen gives an exclusion the most that it could mean: a "*" inside a host spans dots, and a path
// loses its query and the full stop of its sentence.
func widen(target string) (string, error) {
	parts := urlParts.FindStringSubmatch(target)
	if parts == nil {
		return target, nil
	}
	scheme, host, ports, path := parts[1], parts[2], parts[3], parts[4]
	if strings.Contains(strings.TrimPrefix(host, "*."), "*") && !strings.Contains(host, "**") {
		if _, err := scope.ParseInclude("*" + strings.TrimLeftFunc(host[strings.LastIndexByte(host, '*'):], func(c rune) bool { return c != '.' })); err != nil {
			return "", errors.New("its wildcard could match any owner's names; write it below one domain, as in *.shop.test")
		}
		host = stars.ReplaceAllString(strings.TrimSuffix(host, "."), "**")
	}
	if i := strings.IndexAny(path, "?#"); i > 1 {
		path = path[:i]
	}
	if !strings.HasSuffix(path, "/.") && !strings.HasSuffix(path, "..") {
		path = strings.TrimSuffix(path, ".")
	}
	return scheme + host + ports + path, nil
}

// prefixLength turns a netmask into its length, and leaves all else.
func prefixLength(mask string) string {
	if addr, err := netip.ParseAddr(mask); err == nil && addr.Is4() {
		for bits := 1; bits <= 32; bits++ {
			if netip.PrefixFrom(netip.MustParseAddr("255.255.255.255"), bits).Masked().Addr() == addr {
				return strconv.Itoa(bits)
			}
		}
	}
	return mask
}

// take adds an entry's rules.
func (r *reader) take(line int, e effect, source string, found entry) {
	r.add(line, e, source, found.rules...)
	for _, note := range found.notes {
		r.notice(line, "%s", note)
	}
	if found.remark != "" {
		r.notice(line, "the remark %.60q was ignored", found.remark)
	}
}
