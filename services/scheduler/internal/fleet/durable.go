package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

var errNoStorage = status.Error(codes.FailedPrecondition,
	"a durable snapshot needs object storage, and this cluster has none; set storage.s3 for each scheduler and nodeagent")

// DurableSnapshot is Snapshot and then MakeDurable.
func (f *Fleet) DurableSnapshot(ctx context.Context, sandbox state.Key, name, actor string, request Request) (*firebreakv1.Snapshot, error) {
	if !f.Storage.HasS3() {
		return nil, errNoStorage
	}
	taken, err := f.Snapshot(ctx, sandbox, name, actor, request)
	if err != nil {
		return nil, err
	}
	stored, err := f.MakeDurable(ctx, snapshotKey(taken), actor)
	if err != nil && !state.IsNotFound(err) {
		return nil, status.Errorf(status.Code(err), "the snapshot %s was taken, but is not durable: %s; try `firebreak snapshot make-durable %[1]s`",
			taken.GetId(), status.Convert(err).Message())
	}
	return stored, err
}

// MakeDurable has a host put all that a kept snapshot needs in object storage.
func (f *Fleet) MakeDurable(ctx context.Context, key state.Key, actor string) (*firebreakv1.Snapshot, error) {
	if !f.Storage.HasS3() {
		return nil, errNoStorage
	}
	ctx, done := f.work(ctx, key[1])
	defer done()
	record, err := f.settleSnapshot(ctx, key)
	about := record.GetSnapshot()
	if err != nil || about.GetDurable() {
		return about, err
	}
	if record.GetPurpose() != meshv1.Purpose_PURPOSE_KEEP {
		return nil, status.Errorf(codes.FailedPrecondition, "the snapshot %q is a forensic one, which is never run; keep it with `firebreak snapshot export`", key[1])
	}
	err = f.Record(ctx, key[0], about.GetEngagement(), &firebreakv1.Event{
		Kind: "snapshot.store", Sandbox: about.GetSandbox(), Actor: actor,
		Detail: &firebreakv1.Event_Snapshot{Snapshot: &firebreakv1.SnapshotDetail{Id: about.GetId(), Name: about.GetName()}},
	})
	if err != nil {
		return nil, err
	}
	err = persist(ctx, func() (err error) {
		about, err = f.store(ctx, key)
		return err
	})
	return about, err
}

// store tries each host that has a snapshot. If they all refuse, the snapshot gives its folders up.
func (f *Fleet) store(ctx context.Context, key state.Key) (*firebreakv1.Snapshot, error) {
	record, err := f.Store.Snapshots.Get(ctx, key)
	if err != nil || record.GetSnapshot().GetDurable() {
		return record.GetSnapshot(), err
	}
	folders := record.GetFolders()
	var doubt, refused error
	for _, node := range record.GetSnapshot().GetNodes() {
		var planned map[string]string
		if planned, err = f.storeFrom(ctx, node, record); planned != nil {
			folders = planned
		}
		if err == nil {
			doubt, refused = nil, nil
			break
		}
		if rpc.InDoubt(err) {
			doubt = err
		} else if refused == nil || state.IsNotFound(refused) {
			refused = err
		}
	}
	if state.IsNotFound(refused) { // Of a host, and not of the record.
		refused = cmp.Or(doubt, status.Errorf(codes.DataLoss, "no host has the snapshot %q any more", key[1]))
	}
	failure := cmp.Or(refused, doubt)
	if rpc.InDoubt(failure) {
		return nil, failure
	}
	fault.Point("durable.written")
	about, err := f.finishStoring(ctx, key, folders, failure)
	if err != nil {
		f.dropFolders(ctx, key[0], folders)
	}
	return about, err
}

// storeFrom returns the folders that it asked the host to write to, if it got that far.
func (f *Fleet) storeFrom(ctx context.Context, node string, record *meshv1.SnapshotRecord) (map[string]string, error) {
	key := snapshotKey(record.GetSnapshot())
	listed, err := call(ctx, f, node, &meshv1.ListPartsRequest{Tenant: key[0], Snapshot: refOf(record)}, meshv1.NodeServiceClient.ListParts)
	if err != nil {
		return nil, err
	}
	folders, err := f.planFolders(ctx, key, listed.GetParts())
	if err != nil {
		return nil, err
	}
	fault.Point("durable.planned")
	_, err = call(ctx, f, node, &meshv1.StoreSnapshotRequest{Tenant: key[0], Snapshot: refOf(record), Folders: folders}, meshv1.NodeServiceClient.StoreSnapshot)
	if err != nil {
		return folders, err
	}
	return folders, f.withStorage(ctx, func(storage *blob.Store) error {
		// What a host had put in some other bucket could never be removed, nor found by the rest.
		_, err := storage.Stat(ctx, chunk.FolderPrefix(key[0], folders[key[1]])+chunk.IndexObject)
		if errors.Is(err, blob.ErrNotFound) {
			return status.Errorf(codes.FailedPrecondition, "the scheduler cannot see what the host %q has stored; give both the same storage.s3", node)
		} else if err != nil {
			return status.Errorf(codes.Unavailable, "object storage: %v", err)
		}
		return nil
	})
}

// planFolders gives each part the folder that the tenant has for it, or else a new one. It writes the
// record of each, so that none is doomed on the word of an earlier look at the snapshots.
func (f *Fleet) planFolders(ctx context.Context, key state.Key, parts []string) (folders map[string]string, err error) {
	err = f.Store.Transact(ctx, func(tx *state.Tx) error {
		record, recordErr := f.Store.Snapshots.Read(tx, key)
		known, knownErr := f.Store.Folders.ReadAll(tx, key[:1])
		if err := cmp.Or(recordErr, knownErr); err != nil {
			return err
		}
		folders = map[string]string{}
		for _, part := range parts {
			folder := &meshv1.FolderRecord{Name: ids.New(part), Part: part}
			if i := slices.IndexFunc(known, func(other *meshv1.FolderRecord) bool { return other.GetPart() == part && !other.GetDoomed() }); i >= 0 {
				folder = known[i]
			}
			folder.WriteTime, folders[part] = timestamppb.Now(), folder.GetName()
			f.Store.Folders.Write(tx, state.Key{key[0], folder.GetName()}, folder)
		}
		record.Folders = folders
		f.Store.Snapshots.Write(tx, key, record)
		return nil
	})
	return folders, err
}

// finishStoring records what came of writing to some folders. It returns failure, unless another try has succeeded.
func (f *Fleet) finishStoring(ctx context.Context, key state.Key, folders map[string]string, failure error) (about *firebreakv1.Snapshot, err error) {
	err = f.Store.Transact(ctx, func(tx *state.Tx) error {
		record, err := f.Store.Snapshots.Read(tx, key)
		switch about = record.GetSnapshot(); {
		case err != nil || about.GetDurable() || len(folders) == 0 || !maps.Equal(record.GetFolders(), folders):
			return err
		case failure != nil:
			record.Folders = nil
		default:
			about.Durable = true
		}
		f.Store.Snapshots.Write(tx, key, record)
		return nil
	})
	if err != nil || about.GetDurable() {
		return about, err
	}
	return nil, cmp.Or(failure, status.Error(codes.Unavailable, "another scheduler failed to store it at the same time"))
}
