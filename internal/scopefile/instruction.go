package scopefile

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An instruction is prose that makes no rule, such as an asset's description or a comment.
type instruction struct {
	line int
	// target is the asset that it goes with, if any.
	target, text string
	// excluding means that its place makes all of it an exception.
	excluding bool
}

var (
	// carvesOut is narrower than excludes, since most instructions forbid some kind of test.
	carvesOut = regexp.MustCompile(`(?i)\b(exclu\w*|except\w*|out.of.scope|not.in.scope|oos|off.limits|but not|other than|apart from|avoid|leave\b.*\balone|(not|never) (be )?(test|scan|touch|attack|include|including)\w*)|n't (test|scan|touch|attack)`)
	sentence  = regexp.MustCompile(`[a-zA-Z)][.!?]\s|\n\n`)
)

func (r *reader) instruct(i instruction) {
	if i.text != "" {
		r.instructions = append(r.instructions, i)
	}
}

// checkInstructions refuses one that names, as an exception, what the file's rules leave in scope.
func (r *reader) checkInstructions() {
	if len(r.instructions) == 0 {
		return
	}
	rules := &policy.Engagement{Expires: time.Unix(1, 0), Include: scope.NewSet(r.Include...), Exclude: scope.NewSet(r.Exclude...)}
	rules.Site.Networks = policy.AllPrivateNetworks()
	for _, i := range r.instructions {
		listFollows := false
		for _, text := range sentences(undecorate(i.text)) {
			if r.Full() || (!i.excluding && !listFollows && !carvesOut.MatchString(text)) {
				continue
			}
			for token := range strings.FieldsFuncSeq(text, func(c rune) bool { return strings.ContainsRune(" \n()<>\"'`,;|\\", c) }) {
				if named := i.names(token); named != "" && r.spend(i.line, ruleCost+16*(len(r.Include)+len(r.Exclude))) && leavesIn(rules, named) {
					r.Add(i.line, "this might exclude %.80q, which the rules leave in scope; list it as an exclusion, or remove the remark", token)
				}
			}
			if !listFollows && !i.excluding {
				r.notice(i.line, "this instruction is not enforced: %.120q", text)
			}
			listFollows = strings.HasSuffix(strings.TrimRight(text, "*_ \n"), ":") || headingOf(text) == exclude || (listFollows && bullet.MatchString(text))
		}
	}
}

func sentences(text string) (all []string) {
	start := 0
	for _, at := range sentence.FindAllStringIndex(text, -1) {
		all, start = append(all, strings.TrimSpace(text[start:at[1]])), at[1]
	}
	return slices.DeleteFunc(append(all, text[start:]), func(s string) bool { return s == "" })
}

// names returns a destination that a word stands for, or "".
func (i instruction) names(token string) string {
	token = strings.TrimRight(strings.Trim(strings.ReplaceAll(token, "**", ""), "[]"), ".:!?*")
	switch {
	case strings.HasPrefix(token, "/") && len(token) > 1 && i.target != "":
		token = strings.TrimRight(i.target, "/*") + token
	case strings.EqualFold(token, i.target) || !targetLike.MatchString(token):
		return ""
	}
	if rule, err := scope.ParseExclude(token); err == nil && rule.Whole() && rule.Addresses().From.IsValid() {
		return rule.Addresses().From.String()
	}
	return strings.ReplaceAll(token, "*", "x")
}

func leavesIn(rules *policy.Engagement, named string) bool {
	return slices.ContainsFunc([]string{"", "https://", "http://"}, func(scheme string) bool {
		d, err := scope.ParseDestination(scheme + named)
		return err == nil && policy.Decide(rules, policy.FlowTo(d, time.Unix(0, 0))).Allowed()
	})
}
