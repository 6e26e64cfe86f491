package machine

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

// These pools have no machines. Those that do are in the end-to-end tests.
func TestOnlyAPoolThatIsUnusedGivesWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var h Host
		var history []string
		use := func(templates ...string) {
			for _, name := range templates {
				h.pools.use(name, func() *pool {
					history = append(history, "+"+name)
					return &pool{template: name, image: "of " + name, end: func() { history = append(history, "-"+name) }}
				})
			}
		}
		use("a", "b", "c", "d", "e", "a", "e")
		time.Sleep(poolTenure)
		use("a", "b", "d", "e", "f")
		h.ForgetTemplates("of b")
		use("f")
		if got := fmt.Sprint(history); got != "[+a +b +c +d -c +e -b +f]" {
			t.Errorf("they began and ended as %s", got)
		}
	})
}
