package mcpserver

import (
	"fmt"
	"slices"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func TestALongScopeComesInPagesWithItsExclusionsFirst(t *testing.T) {
	scope := &firebreakv1.Scope{}
	for i := range 250 {
		scope.Include, scope.Exclude = append(scope.Include, fmt.Sprint("in", i, ".test")), append(scope.Exclude, fmt.Sprint("out", i, ".test"))
	}
	var rules []string
	var sizes []int
	for offset, more := 0, true; more; more = offset != 0 {
		page := termsOf(&firebreakv1.Engagement{Scope: scope}, offset)
		rules, sizes, offset = slices.Concat(rules, page.Exclude, page.Include), append(sizes, len(page.Exclude)+len(page.Include)), page.NextOffset
	}
	if !slices.Equal(rules, slices.Concat(scope.GetExclude(), scope.GetInclude())) || !slices.Equal(sizes, []int{200, 200, 100}) {
		t.Errorf("pages of %d: %q", sizes, rules)
	}
}
