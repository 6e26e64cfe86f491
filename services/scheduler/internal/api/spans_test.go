package api

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAnEngagementsExportsAreReadOneAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns := &exports{}
		done, err := turns.await(t.Context(), "t/a")
		testenv.Check(t, err)
		other, err := turns.await(t.Context(), "t/b")
		testenv.Check(t, err)
		other()

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := turns.await(ctx, "t/a"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a second at once: got %v", err)
		}
		time.AfterFunc(time.Second, done)
		next, err := turns.await(t.Context(), "t/a")
		testenv.Check(t, err)
		if next(); len(turns.busy) > 0 {
			t.Errorf("it keeps %v", turns.busy)
		}
	})
}
