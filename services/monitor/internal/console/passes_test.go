package console

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/token"
)

func (p *passes) has(secret string) bool {
	_, ok := p.find(digestOf(secret), true)
	return ok
}

func TestAPassEndsWhenItIsIdleOrOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPasses(3*time.Hour, time.Hour)
		p.add("idle", token.New("a"))
		p.add("busy", token.New("a"))
		for i := range 5 {
			if time.Sleep(31 * time.Minute); !p.has("busy") {
				t.Fatal("one that is in use ended early")
			}
			if i == 1 && p.has("idle") {
				t.Error("one that was idle for an hour still works")
			}
		}
		if time.Sleep(31 * time.Minute); p.has("busy") {
			t.Error("use kept one past its lifetime")
		}
	})
}

func TestNobodyPushesOutAnothersPass(t *testing.T) {
	p := newPasses(time.Hour, time.Hour)
	p.add("quiet", token.New("small"))
	busy := token.New("small")
	for i := range 3 * maxTokenPasses {
		p.add(fmt.Sprint("again", i), busy)
	}
	if len(p.all) != 1+maxTokenPasses {
		t.Errorf("two tokens have %d passes", len(p.all))
	}
	for i := len(p.all); i < maxPasses; i++ { // As add would, without its search each time.
		p.all[digestOf(fmt.Sprint(i))] = &pass{token.New("large"), time.Now(), time.Now()}
	}
	for i := range 50 {
		p.add(fmt.Sprint("flood", i), token.New("large"))
	}
	p.add("late", token.New("third"))
	if len(p.all) != maxPasses || !p.has("quiet") || !p.has("late") {
		t.Errorf("there are %d passes; the first works: %v; the last: %v", len(p.all), p.has("quiet"), p.has("late"))
	}
}
