package gateway

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestBindingsOutliveTheProxyWholeOrNotAtAll(t *testing.T) {
	file, err := os.OpenFile(t.TempDir()+"/bindings", os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	testenv.Check(t, err)
	defer file.Close()
	reload := func() string {
		var b bindings
		testenv.Check(t, b.load(file))
		return fmt.Sprint(b.lookup(target, time.Now()))
	}
	var first bindings
	testenv.Check(t, first.load(file))
	first.bind("old.shop.test", nil, target, time.Second, time.Now().Add(-minBindingLife-time.Second))
	first.bind("app.shop.test", []scope.Name{"front.test", "excluded.test"}, target, time.Hour, time.Now())
	const whole = "[old.shop.test app.shop.test] [front.test excluded.test] [old.shop.test]"
	if got := reload(); got != whole {
		t.Errorf("got %s", got)
	}

	// A line that has lost an alias would get past that alias's exclusion.
	testenv.Check(t, file.Truncate(int64(first.journalBytes-len(" excluded.test ;"))))
	if got := reload(); got != "[old.shop.test] [] [old.shop.test]" {
		t.Errorf("cut short: %s", got)
	}

	long := scope.Name(strings.Repeat("a", 250))
	for range handoff.MaxBindingsBytes / 200 {
		first.bind(long, nil, target.Next(), time.Hour, time.Now())
	}
	if info, _ := file.Stat(); info.Size() > handoff.MaxBindingsBytes || reload() != whole {
		t.Errorf("after many answers: %d bytes, and %s", info.Size(), reload())
	}
}
