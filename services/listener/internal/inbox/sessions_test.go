package inbox

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
)

func TestOnlyAnIdleSessionGivesWayAtTheQuota(t *testing.T) {
	storetest.EachDatabase(t, idleSessionsGiveWay)
}

func idleSessionsGiveWay(t *testing.T, place func(testing.TB) database.Place) {
	db, err := shelf.Open(t.Context(), place(t), "callbacks", format1, format2)
	testenv.Check(t, err)
	defer db.Close()
	start := time.Now()
	testenv.Check(t, db.Transact(t.Context(), func(tx *sql.Tx) error {
		for n := range int64(maxSessions) {
			_, err := tx.ExecContext(t.Context(), "INSERT INTO sessions VALUES ('t/e', ?, 's', '', '', 0, ?)", fmt.Sprint(n), start.Unix()+n)
			testenv.Check(t, err)
		}
		if err := roomForSession(t.Context(), tx, "t/e", "new", start.Add(idleSession)); !strings.Contains(fmt.Sprint(err), "quota of 1000 interactsh sessions") {
			t.Errorf("with none idle: %v", err)
		}
		testenv.Check(t, roomForSession(t.Context(), tx, "t/other", "new", start))
		testenv.Check(t, roomForSession(t.Context(), tx, "t/e", "new", start.Add(2*idleSession)))
		var left, first int
		err := tx.QueryRowContext(t.Context(), "SELECT count(*), min(CAST(id AS INTEGER)) FROM sessions").Scan(&left, &first)
		if left != maxSessions-1 || first != 1 {
			t.Errorf("%d are left, from %d on", left, first)
		}
		return err
	}))
}
