package etcd

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const tidyInterval = 10 * time.Second

// A tidier keeps one member's database small. Compaction frees pages for reuse, but only defragmenting
// shrinks the file, and it is the file that counts against the quota.
type tidier struct {
	store   *state.Store
	address string
	quota   int64
	// alarmed is since when this member's alarm has been seen, and purged the last rotation's revision.
	alarmed time.Time
	purged  int64
}

func (t *tidier) keep(ctx context.Context) {
	sealing := t.store.Sealing().Changes(ctx, nil)
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-sealing:
		case <-time.After(tidyInterval):
		}
		bounded, cancel := context.WithTimeout(ctx, 5*time.Minute)
		err := errors.Join(t.shrink(bounded), t.forgetOldSeals(bounded))
		if cancel(); err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot tidy etcd's database", "error", err)
		}
		failing = err != nil
	}
}

func (t *tidier) shrink(ctx context.Context) error {
	// The client's own methods for these would each connect afresh.
	maintenance := etcdserverpb.NewMaintenanceClient(t.store.Client.ActiveConnection())
	defragment := func(ctx context.Context) error {
		_, err := maintenance.Defragment(ctx, &etcdserverpb.DefragmentRequest{})
		return err
	}
	measure := func() (*etcdserverpb.StatusResponse, error) {
		return maintenance.Status(ctx, &etcdserverpb.StatusRequest{}, grpc.WaitForReady(true))
	}
	now, err := measure()
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(now.GetErrors(), func(text string) bool { return strings.Contains(text, etcdserverpb.AlarmType_NOSPACE.String()) }) {
		t.alarmed = time.Time{}
		if free := now.GetDbSize() - now.GetDbSizeInUse(); free > t.quota/8 && free > now.GetDbSizeInUse() {
			return t.store.Exclusively(ctx, turns, defragment)
		}
		return nil
	}

	// Now etcd refuses every write, a lock's too, until each member that raised the alarm takes it back.
	t.alarmed = cmp.Or(t.alarmed, time.Now())
	roomy := t.quota * 3 / 4
	if now.GetDbSize() > roomy {
		if err := t.compact(ctx, now.GetHeader().GetRevision()); err != nil {
			return err
		}

		if err := defragment(ctx); err != nil {
			return err
		}
		if now, err = measure(); err != nil {
			return err
		}
		if now.GetDbSize() > t.quota*9/10 {
			slog.Error("etcd is full, and refuses writes; raise etcd_member.quota_mib", "bytes", now.GetDbSize())
			wait.Sleep(ctx, time.Minute)
			return nil
		}
	} else if time.Since(t.alarmed) < retention {
		return nil // A person may have raised it, to keep etcd still for a moment.
	}
	slog.Info("etcd has room again", "bytes", now.GetDbSize())
	_, err = maintenance.Alarm(ctx, &etcdserverpb.AlarmRequest{
		Action: etcdserverpb.AlarmRequest_DEACTIVATE, MemberID: now.GetHeader().GetMemberId(), Alarm: etcdserverpb.AlarmType_NOSPACE,
	})
	return err
}

func (t *tidier) compact(ctx context.Context, revision int64) error {
	if _, err := t.store.Client.Compact(ctx, revision, clientv3.WithCompactPhysical()); !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}

// forgetOldSeals drops the history from before a rotation of the sealing key, which the old key opens.
func (t *tidier) forgetOldSeals(ctx context.Context) error {
	revision, err := t.store.Sealing().Revision(ctx, state.Only)
	if err != nil || revision <= t.purged {
		return err
	}
	record, err := t.store.Sealing().Get(ctx, state.Only)
	if err != nil || record.GetNext() != "" || record.GetPrevious() != "" {
		return err
	}
	if err = t.compact(ctx, revision); err == nil {
		t.purged = revision
	}
	return err
}
