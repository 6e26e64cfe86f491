package engagement

import (
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const maxKeepBodies = 36500 * 24 * time.Hour

var daysPattern = regexp.MustCompile(`^(\d{1,5})d(.*)$`)

// ParseDuration reads a Go duration that may start with days, as in "2d12h".
func ParseDuration(text string) (time.Duration, error) {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	match := daysPattern.FindStringSubmatch(text)
	if match == nil {
		return time.ParseDuration(text)
	}
	days, _ := strconv.Atoi(match[1])
	return time.ParseDuration(strconv.Itoa(days*24) + "h" + match[2])
}

// duration returns 0 if there is none.
func (r *reader) duration(node *yaml.Node, path string, most time.Duration) time.Duration {
	d, err := ParseDuration(r.text(node, path))
	if node != nil && (err != nil || d < time.Second || d > most) {
		r.fail(node, "%s: %.80q is not a duration (90s, 8h, 3d) from 1s to %dd", path, node.Value, most/(24*time.Hour))
	}
	return d
}

func parseTime(text string) (time.Time, error) {
	stamp := strings.ToUpper(strings.Replace(text, " ", "T", 1))
	if at, err := time.Parse(time.RFC3339, stamp); err == nil {
		return at, nil
	}
	return time.Parse("2006-01-02T15:04:05Z0700", stamp) // As date(1) writes a zone.
}

func (r *reader) expiry(node *yaml.Node, path string, now time.Time) time.Time {
	if node == nil {
		return now
	}
	text := r.text(node, path)
	at, err := parseTime(text)
	if d, durationErr := ParseDuration(text); durationErr == nil {
		at, err = now.Add(d), nil
	}
	switch {
	case err != nil:
		r.fail(node, "%s: %q is neither a duration (8h, 3d) nor a time with its zone (2030-01-31T17:00:00Z)", path, text)
	case !at.After(now):
		r.fail(node, "%s: %s is not in the future", path, text)
	case at.Sub(now) > MaxLifetime:
		r.fail(node, "%s: %s is more than five years away", path, text)
	}
	return at
}
