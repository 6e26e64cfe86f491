package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// A fake source stands for a cluster or a guest that names things as it likes.
func TestOnlyInertNamesAreOffered(t *testing.T) {
	cmd := &cobra.Command{}
	cmd.SetContext(t.Context())
	good := []string{"sb-1:/tmp/scan_1.xml", "web.replica.test"}
	bad := []string{"", "-rf", "a b", "a\nb", "a\n", "a\tb", "$(id)", "a`id`", "a;b", "a'", "a*", "a\\", "a\x1b[2J", "a\u202e", "~root", ":4", "_activeHelp_ a", strings.Repeat("a", 2000)}
	if got, _ := (&app{}).complete(words(slices.Concat(bad, good)...), typing{cmd: cmd}); !slices.Equal(got, good) {
		t.Errorf("got %q", got)
	}
	endless := func(_ context.Context, _ *app, _ typing, offer func(string) bool) {
		for n := 0; offer(fmt.Sprint(n)) && n < 2*maxConsidered; {
			n++
		}
	}
	if got, _ := (&app{}).complete(endless, typing{cmd: cmd}); len(got) != maxConsidered {
		t.Errorf("got %d", len(got))
	}
}

func TestEachSourceCompletesSomeArgument(t *testing.T) {
	used := map[string]bool{}
	walk(newRoot(), func(cmd *cobra.Command) {
		noun, _, _ := strings.Cut(pathOf(cmd), " ")
		for _, argument := range argumentsOf(cmd) {
			if used[noun+" "+strings.Trim(argument, "[].")] = true; strings.HasPrefix(strings.Trim(argument, "["), "-") {
				t.Errorf("%q has the argument %q", cmd.Use, argument)
			}
		}
	})
	for key := range argumentSources {
		if !used[key] {
			t.Errorf("no command has %q", key)
		}
	}
}
