package scopefile

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// octetList is nmap's way to write addresses: each octet is a list of numbers and ranges, or "*".
var octetList = regexp.MustCompile(`^\d[\d,-]*(\.(\*|[\d,-]+)){3}$`)

// expandOctets returns the ranges that such a list stands for.
func expandOctets(text string) ([]string, error) {
	var octets [4][][2]int
	for i, octet := range strings.Split(text, ".") {
		for item := range strings.SplitSeq(strings.ReplaceAll(octet, "*", "-"), ",") {
			first, last, isRange := strings.Cut(item, "-")
			if isRange {
				first, last = cmp.Or(first, "0"), cmp.Or(last, "255")
			} else {
				last = first
			}
			from, _ := strconv.Atoi(first)
			to, _ := strconv.Atoi(last)
			if strconv.Itoa(from) != first || strconv.Itoa(to) != last || from > to || to > 255 {
				return nil, fmt.Errorf("%q is not a number from 0 to 255 with no leading zero, or a rising range of them", item)
			}
			octets[i] = append(octets[i], [2]int{from, to})
		}
	}
	// The octets after last take every value, so each run of the one at last is a single range.
	last := 3
	for last > 0 && len(octets[last]) == 1 && octets[last][0] == [2]int{0, 255} {
		last--
	}
	count := len(octets[last])
	for _, runs := range octets[:last] {
		values := 0
		for _, run := range runs {
			values += run[1] - run[0] + 1
		}
		count = min(count, MaxRules+1) * values
	}
	if count > MaxRules {
		return nil, fmt.Errorf("it makes more than %d ranges", MaxRules)
	}
	starts := []string{""}
	for i := 0; ; i++ {
		var next []string
		for _, start := range starts {
			for _, run := range octets[i] {
				if i == last {
					next = append(next, fmt.Sprint(start, run[0], strings.Repeat(".0", 3-i), "-", start, run[1], strings.Repeat(".255", 3-i)))
				}
				for n := run[0]; i < last && n <= run[1]; n++ {
					next = append(next, fmt.Sprint(start, n, "."))
				}
			}
		}
		if starts = next; i == last {
			return starts, nil
		}
	}
}
