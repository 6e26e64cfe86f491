package engagement

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // A service sees none of its host's files.

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// weekdays are in the order of time.Weekday.
var weekdays = []string{"sun", "mon", "tue", "wed", "thu", "fri", "sat"}

var clockPattern = regexp.MustCompile(`^(?:([01]?\d|2[0-3]):([0-5]\d)|(24):00)$`)

func (r *reader) windows(node *yaml.Node) (windows []*firebreakv1.Window) {
	items := r.items(node, "windows")
	if node != nil && len(items) == 0 {
		r.fail(node, "windows is empty, which could mean always or never; list some, or remove it")
	}
	for _, item := range items {
		fields := r.mapping(item, "windows", []string{"from", "to", "days", "zone"})
		if !r.require(item, fields, "windows: ", "from", "to") {
			continue
		}
		from, to := r.text(fields["from"], "windows.from"), r.text(fields["to"], "windows.to")
		start, startErr := parseTime(from)
		end, endErr := parseTime(to)
		switch {
		case clockPattern.MatchString(from) && clockPattern.MatchString(to) && minuteOf(from) != minuteOf(to):
			w := &firebreakv1.Window{OpenMinute: minuteOf(from), CloseMinute: minuteOf(to), Zone: r.text(fields["zone"], "windows.zone"), Days: r.days(fields["days"])}
			if _, err := time.LoadLocation(w.GetZone()); err != nil || w.GetZone() == "" || w.GetZone() == "Local" {
				r.fail(item, "windows: times of day need a zone, such as UTC or Europe/Berlin, and %.80q is none", w.GetZone())
			}
			windows = append(windows, w)
		case startErr == nil && endErr == nil && start.Before(end) && fields["days"] == nil && fields["zone"] == nil:
			windows = append(windows, &firebreakv1.Window{StartTime: timestamppb.New(start), EndTime: timestamppb.New(end)})
		default:
			r.fail(item, "windows: from and to are two different times of day (09:00), or else an earlier and a later time with their zones (2030-01-31T17:00:00Z) and no more")
		}
	}
	return windows
}

func minuteOf(clock string) uint32 {
	hours, minutes, _ := strings.Cut(clock, ":")
	h, _ := strconv.Atoi(hours)
	m, _ := strconv.Atoi(minutes)
	return uint32(h*60 + m)
}

// days reads names and ranges of them, such as mon-fri. With no list it is every day.
func (r *reader) days(node *yaml.Node) (days []string) {
	if node == nil {
		return weekdays
	}
	if node.Kind == yaml.SequenceNode && len(node.Content) == 0 {
		r.fail(node, "windows.days is empty, which could mean every day or none; list some, or remove it")
	}
	index := func(text string) int {
		text = strings.ToLower(strings.TrimSpace(text))
		return slices.IndexFunc(weekdays, func(day string) bool {
			return text == day || text == strings.ToLower(time.Weekday(slices.Index(weekdays, day)).String())
		})
	}
	for _, item := range r.items(node, "windows.days") {
		from, to, isRange := strings.Cut(r.text(item, "windows.days"), "-")
		first, last := index(from), index(to)
		if !isRange {
			last = first
		}
		if first < 0 || last < 0 {
			r.fail(item, "windows.days: %.80q is not a day (mon) or a range of days (mon-fri)", item.Value)
			continue
		}
		for i := range (last-first+7)%7 + 1 {
			days = append(days, weekdays[(first+i)%7])
		}
	}
	return days
}
