package api

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/keys"
)

const (
	// maxLosses is how many a reply names.
	maxLosses = 1000
	// restoredReason is why engagements come back paused. A backup cannot know of a later halt, a narrower
	// scope, a revoked grant or a budget that has been spent, and the old cluster may still be running.
	restoredReason = "it was restored from a backup; check that it is still authorised as it stands, and resume it"
)

// A restoration works out what a backup's records become in another cluster. It does no I/O.
type restoration struct {
	store   *state.Store
	tables  map[string]proto.Message
	adopter keys.Adopter
	actor   string
	reply   *firebreakv1.RestoreBackupResponse

	kept   []*meshv1.BackupRecord
	places map[string]int // In kept, by table and key.
	// events are for the logs of open engagements, by tenant and name.
	events map[[2]string][]*firebreakv1.Event
	// These are settled once all records have been seen. Each key is a tenant and a name or an id.
	lostSandboxes []*firebreakv1.Sandbox
	snapshots     map[[2]string]bool
	names         map[*meshv1.BackupRecord][2]string
}

func newRestoration(store *state.Store, header *meshv1.BackupHeader, adopter keys.Adopter, actor string) *restoration {
	return &restoration{
		store: store, tables: store.Lasting(), adopter: adopter, actor: actor, places: map[string]int{},
		reply:  &firebreakv1.RestoreBackupResponse{Id: header.GetId(), CreateTime: header.GetCreateTime(), Restored: map[string]uint64{}, Lost: map[string]uint64{}},
		events: map[[2]string][]*firebreakv1.Event{}, snapshots: map[[2]string]bool{}, names: map[*meshv1.BackupRecord][2]string{},
	}
}

func (r *restoration) lose(kind, tenant, id string) {
	if r.reply.Lost[kind]++; len(r.reply.GetLosses()) < maxLosses {
		r.reply.Losses = append(r.reply.Losses, &firebreakv1.Loss{Kind: kind, Tenant: tenant, Id: id})
	}
}

func (r *restoration) add(stored *meshv1.BackupRecord) error {
	empty := r.tables[stored.GetTable()]
	if empty == nil {
		return fmt.Errorf("%w: this version has no table %.64q; upgrade Firebreak", backup.ErrInvalid, stored.GetTable())
	}
	record := proto.Clone(empty)
	err := proto.Unmarshal(stored.GetValue(), record)
	if err == nil && r.adapt(stored, record) {
		stored.Value, err = proto.Marshal(record)
		// A later record takes the place of one with its key.
		key := stored.GetTable() + "/" + stored.GetKey()
		if i, again := r.places[key]; again {
			r.kept[i] = stored
		} else {
			r.places[key], r.kept = len(r.kept), append(r.kept, stored)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: the record %s/%.256s: %w", backup.ErrInvalid, stored.GetTable(), stored.GetKey(), err)
	}
	return nil
}

// adapt changes a record for this cluster, and reports whether it comes back. One of any other kind does, as it is.
func (r *restoration) adapt(stored *meshv1.BackupRecord, record proto.Message) bool {
	key := state.Key(strings.Split(stored.GetKey(), "/"))
	tenant, name := key[0], key[len(key)-1]
	if r.adopter.Adopt(key, record) != nil { // Nor could the old cluster open it.
		kind := "CA"
		if stored.GetTable() == r.store.Secrets.Name() {
			kind = "secret"
		}
		r.lose(kind, tenant, name)
		return false
	}
	switch record := record.(type) {
	case *meshv1.HostRecord:
		if !record.GetRemoved() {
			r.lose("host", "", name)
		}
		return false
	case *firebreakv1.Sandbox:
		r.lose("sandbox", tenant, name)
		r.lostSandboxes = append(r.lostSandboxes, record)
		return false
	case *firebreakv1.Hold: // The evidence has them all.
		if record.GetState() == firebreakv1.HoldState_HOLD_STATE_PENDING {
			r.lose("hold", tenant, name)
		}
		return false
	case *meshv1.Docket:
		record.Pending, record.Decided = nil, nil
	case *meshv1.SnapshotRecord:
		purpose := record.GetPurpose()
		if purpose != meshv1.Purpose_PURPOSE_KEEP && purpose != meshv1.Purpose_PURPOSE_FORENSIC && purpose != meshv1.Purpose_PURPOSE_SET {
			return false // No client knows of it, and it goes with its sandbox.
		}
		if !record.GetSnapshot().GetDurable() || record.GetSet() != "" {
			r.lose("snapshot", tenant, name)
			return false
		}
		record.Snapshot.Nodes, r.snapshots[[2]string{tenant, name}] = nil, true
	case *meshv1.SnapshotRef:
		r.names[stored] = [2]string{tenant, record.GetId()}
	case *meshv1.ImageRecord: // Its templates keep the record, and a durable snapshot has its own copy.
		r.lose("image", tenant, name)
		record.Nodes = nil
	case *firebreakv1.Engagement:
		if delete(r.events, [2]string{tenant, name}); engagement.Closed(record) {
			break
		}
		r.events[[2]string{tenant, name}] = nil
		// It may have been extended since. It stays expired, and its owner has the usual time before it closes.
		if record.GetExpireTime().AsTime().Before(time.Now()) {
			record.ExpireTime, record.PolicyVersion = timestamppb.Now(), record.GetPolicyVersion()+1
		}
	}
	return true
}

// records returns what to store: the halts, with a pause of each open engagement, and then the rest.
func (r *restoration) records() (halts, rest []*meshv1.BackupRecord) {
	for _, stored := range r.kept {
		if snapshot, isName := r.names[stored]; isName && !r.snapshots[snapshot] {
			continue
		}
		if r.reply.Restored[stored.GetTable()]++; stored.GetTable() == r.store.Halts.Name() {
			halts = append(halts, stored)
		} else {
			rest = append(rest, stored)
		}
	}
	// No service may see a folder without the snapshots that use it, or an engagement without its CA, nor a client a tenant without all of it.
	order := []string{r.store.Folders.Name(), r.store.Engagements.Name(), r.store.Tokens.Name()}
	slices.SortStableFunc(rest, func(a, b *meshv1.BackupRecord) int {
		return slices.Index(order, a.GetTable()) - slices.Index(order, b.GetTable())
	})
	for key := range r.events {
		halts = append(halts, r.pause(key[0], key[1]))
	}
	for _, s := range r.lostSandboxes {
		if key := [2]string{s.GetTenant(), s.GetEngagement()}; r.events[key] != nil {
			r.events[key] = append(r.events[key], &firebreakv1.Event{
				Kind: "sandbox.lost", Sandbox: s.GetId(), Branch: s.GetBranch(), Replica: s.GetReplica(), Reason: "it was in the cluster that the backup is of",
			})
		}
	}
	if r.reply.GetLost()["image"] > 0 {
		r.reply.Notices = append(r.reply.Notices, "built images were only on hosts; build their templates again with --replace")
	}
	return halts, rest
}

// pause gives the halt an id that a repeat of the restore gives it too.
func (r *restoration) pause(tenant, name string) *meshv1.BackupRecord {
	h := &firebreakv1.Halt{
		Id:     fmt.Sprintf("halt-%.8x", sha256.Sum256(fmt.Append(nil, r.reply.GetId(), "/", tenant, "/", name))),
		Target: &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: name}},
		Reason: restoredReason, Actor: r.actor, Time: timestamppb.Now(), Tenant: tenant, Engagement: name, ByPlatform: true,
	}
	r.reply.Paused++
	r.events[[2]string{tenant, name}] = []*firebreakv1.Event{{
		Kind: "halt.pause", Time: h.GetTime(), Actor: r.actor, Reason: h.GetReason(), Detail: &firebreakv1.Event_Halt{Halt: &firebreakv1.HaltOutcome{Halt: h}},
	}}
	value, _ := proto.Marshal(&meshv1.HaltRecord{Halt: h, Tenant: tenant, Engagement: name}) // Its text has come from a message.
	return &meshv1.BackupRecord{Table: r.store.Halts.Name(), Key: tenant + "/" + name + "/*/" + h.GetId(), Value: value}
}
