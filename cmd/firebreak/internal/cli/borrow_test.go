package cli

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

// The terminal and the clock are fakes, for the fault of a slow terminal.
func TestASlowTerminalsAnswersAreDiscardedAndNoLaterKey(t *testing.T) {
	var passed strings.Builder
	_, _ = (&plain.Screen{To: &passed}).Write([]byte(lastQuestion))
	if passed.Len() > 0 {
		t.Errorf("a guest can ask %q", passed.String())
	}

	synctest.Test(t, func(t *testing.T) {
		keys := make(chan []byte, 4)
		go func() {
			for _, part := range []string{"\x1b[2;1R\x1b[?1;2c", "\x1b[>84;", "0;0c", "ls"} {
				time.Sleep(answerTime / 5)
				keys <- []byte(part)
			}
		}()
		discardAnswers(keys)
		if next := string(<-keys); next != "ls" {
			t.Errorf("the user's shell reads %q", next)
		}

		began := time.Now()
		if discardAnswers(keys); time.Since(began) != answerTime {
			t.Errorf("waited %v for a terminal that does not answer", time.Since(began))
		}
	})
}
