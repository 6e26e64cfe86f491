package evidence

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"log/slog"
	"math"
	"regexp"
	"strings"

	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
)

// A load puts its logs under tenants that nobody reads, "+LOAD/TENANT", a little at a time. One transaction then gives them their names.

// isStaged is the condition for such logs.
const isStaged = "(tenant LIKE '+%')"

const (
	maxRecordBytes = 96 << 20
	// A load's transactions and blobs have about so much each.
	loadEvents, loadBytes = 4096, 1 << 20
)

var tenantPattern, engagementPattern = regexp.MustCompile(`^[a-z0-9-]{1,63}$`), regexp.MustCompile(`^[a-z0-9-]{1,63}(/late)?$`)

func unstaged(log LogName) LogName {
	_, log.Tenant, _ = strings.Cut(log.Tenant, "/")
	return log
}

func badDump(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, "the dump of the evidence "+format, args...)
}

type loader struct {
	moment
	store *Store
	id    string
	in    *bufio.Reader
	sum   hash.Hash
	// tree is that of the last log, under its staged name.
	tree *tree
}

func (l *loader) staged(log LogName) LogName {
	return LogName{"+" + l.id + "/" + log.Tenant, log.Engagement}
}

// Load takes what Dump wrote, whole or not at all, and refuses if it has one of those logs already. An audit log is the
// exception: what it has follows the dump's events. The dump's signing key becomes the one in use, by a hand-over.
func (s *Store) Load(ctx context.Context, from io.Reader) error {
	l := &loader{store: s, id: rand.Text(), in: bufio.NewReaderSize(from, 256<<10), sum: sha256.New()}
	l.logs, l.letters = map[LogName]*meshv1.DumpedLog{}, map[LogName][]*meshv1.DumpedLetter{}
	line, err := l.in.ReadSlice('\n')
	switch format, isDump := strings.CutPrefix(strings.TrimSuffix(string(line), "\n"), dumpMagic+" "); {
	case err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull):
		return err
	case !isDump:
		return status.Error(codes.InvalidArgument, "this is not a dump of the evidence")
	case format != dumpFormat:
		return badDump("has format %.20q, and this version reads format %s; upgrade Firebreak", format, dumpFormat)
	}
	if err = s.abandonLoads(ctx, l.id); err == nil {
		err = l.read(ctx)
	}
	if err == nil {
		err = l.transact(ctx, l.settle)
	}
	if err != nil {
		if failed := l.undo(context.WithoutCancel(ctx)); failed != nil {
			slog.Error("cannot remove what a load has left; the next one does", "error", failed)
		}
		return err
	}
	for _, log := range l.order {
		s.news.tell(log)
	}
	if err := s.Claim(ctx); err != nil {
		slog.Error("cannot take up the logs that have been loaded; each tenant's next call does", "error", err)
	}
	return nil
}

// abandonLoads ends any that is under way, removes what it has staged, and lets the next begin.
func (s *Store) abandonLoads(ctx context.Context, next string) error {
	var staged []LogName
	err := s.db.WriteLocked(ctx, loadLock, func(ctx context.Context, tx *sql.Tx) error {
		var log LogName
		if err := each(ctx, tx, "SELECT tenant, engagement FROM logs WHERE "+isStaged, nil, []any{&log.Tenant, &log.Engagement}, func() { staged = append(staged, log) }); err != nil {
			return err
		}
		return run(ctx, tx, stmt("UPDATE storage SET loading = ?", next))
	})
	if err != nil {
		return err
	}
	return s.dropStaged(ctx, staged)
}

// undo first waits for a last transaction that seemed to fail. If it did not, nothing is staged any more.
func (l *loader) undo(ctx context.Context) error {
	err := l.store.db.WriteLocked(ctx, loadLock, func(ctx context.Context, tx *sql.Tx) error {
		return run(ctx, tx, stmt("UPDATE storage SET loading = '' WHERE loading = ?", l.id))
	})
	if err != nil {
		return err
	}
	staged, err := l.store.logsWhere(ctx, "tenant LIKE ?", "+"+l.id+"/%")
	return errors.Join(err, l.store.dropStaged(ctx, staged))
}

func (s *Store) dropStaged(ctx context.Context, staged []LogName) error {
	for _, log := range staged {
		var last blobID
		for r, err := range s.withBodies(log, Span{1, math.MaxUint64}).rows(ctx) {
			if at, _ := decodeLayout(r.places); err == nil && at.blob != last {
				last, err = at.blob, blobError(s.blobs.Delete(ctx, at.blob.key(unstaged(log))))
			}
			if err != nil {
				return err
			}
		}
		if err := s.drop(ctx, log); err != nil {
			return err
		}
	}
	return nil
}

func (l *loader) transact(ctx context.Context, f func(context.Context, *sql.Tx) error) error {
	return l.store.db.WriteLocked(ctx, loadLock, func(ctx context.Context, tx *sql.Tx) error {
		var loading string
		if err := tx.QueryRowContext(ctx, "SELECT loading FROM storage").Scan(&loading); err != nil {
			return err
		} else if loading != l.id {
			return status.Error(codes.Aborted, "another load or a purge came during this load")
		}
		return f(ctx, tx)
	})
}

func (l *loader) next() (*meshv1.DumpedEvidence, error) {
	size, err := binary.ReadUvarint(l.in)
	if err == nil && size > maxRecordBytes {
		return nil, badDump("has a record of more than %d bytes", maxRecordBytes)
	}
	var data bytes.Buffer
	if err == nil {
		_, err = io.CopyN(&data, l.in, int64(size))
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, badDump("is cut short")
	} else if err != nil {
		return nil, err
	}
	record := &meshv1.DumpedEvidence{}
	if proto.Unmarshal(data.Bytes(), record) != nil {
		return nil, badDump("has a record that cannot be read")
	}
	if record.GetEnd() == nil {
		l.sum.Write(binary.AppendUvarint(nil, size))
		l.sum.Write(data.Bytes())
	}
	return record, nil
}

func (l *loader) read(ctx context.Context) error {
	for {
		record, err := l.next()
		if err != nil {
			return err
		}
		switch key := record.GetKey(); {
		case key.GetSuccessor() != "":
			l.key.Handovers = append(l.key.Handovers, bundle.Handover{From: key.GetPublicKey(), To: key.GetSuccessor(), Signature: key.GetSignature()})
		case key != nil:
			l.pair = KeyPair{key.GetPrivateKey(), key.GetPublicKey()}
		case tenantPattern.MatchString(record.GetPurged()):
			l.purged = append(l.purged, record.GetPurged())
		case record.GetLog() != nil:
			if err = l.finishLog(ctx); err == nil {
				err = l.beginLog(ctx, record.GetLog())
			}
		case record.GetLetter() != nil && l.tree != nil:
			l.letters[unstaged(l.tree.name)] = append(l.letters[unstaged(l.tree.name)], record.GetLetter())
		case record.GetEvent() != nil && l.tree != nil:
			err = l.addEvent(ctx, record.GetEvent())
		case record.GetEnd() != nil:
			return l.finish(ctx, record.GetEnd())
		default:
			err = badDump("has a record that is out of place")
		}
		if err != nil {
			return err
		}
	}
}

func (l *loader) finish(ctx context.Context, sum []byte) error {
	if _, err := l.in.Peek(1); err != nil && !errors.Is(err, io.EOF) {
		return err
	} else if err == nil || !bytes.Equal(sum, l.sum.Sum(nil)) {
		return badDump("does not match its hash")
	}
	_, errPair := l.pair.signer()
	if _, _, err := bundle.Lineage(l.pair.Public, l.key.Handovers); err != nil || errPair != nil {
		return badDump("has signing keys that do not fit together")
	}
	return l.finishLog(ctx)
}

func (l *loader) beginLog(ctx context.Context, dumped *meshv1.DumpedLog) error {
	log := LogName{dumped.GetTenant(), dumped.GetEngagement()}
	if !tenantPattern.MatchString(log.Tenant) || !engagementPattern.MatchString(log.Engagement) || l.logs[log] != nil {
		return badDump("has a log that cannot be named %.80q/%.80q", log.Tenant, log.Engagement)
	}
	l.order, l.logs[log], l.tree = append(l.order, log), dumped, newTree(l.staged(log))
	return checkRoom(ctx, l.store.db.Reader, log)
}

func (l *loader) addEvent(ctx context.Context, dumped *meshv1.DumpedEvent) error {
	t, e := l.tree, &firebreakv1.Event{}
	good := proto.Unmarshal(dumped.GetLeaf(), e) == nil && e.GetId() == uint64(t.size)+1 && len(e.GetBodies()) == len(dumped.GetBodies())
	at := layout{blob: t.pack.id}
	for i, body := range dumped.GetBodies() {
		here := place{removed: bundle.Ref{Late: body.GetRemovedLate(), ID: body.GetRemovedBy()}}
		if here.removed.ID == 0 && good {
			var sum [sha256.Size]byte
			here, sum = t.pack.put(body.GetData())
			good = hex.EncodeToString(sum[:]) == e.GetBodies()[i].GetDataSha256()
		}
		at.places = append(at.places, here)
	}
	if log := unstaged(t.name); !good {
		return badDump("is damaged at event %d of %s/%s", t.size+1, log.Tenant, log.Engagement)
	}
	if err := t.addLeaf(dumped.GetLeaf(), at); err != nil || (len(t.rows) < loadEvents && t.bytes < loadBytes) {
		return err
	}
	return l.flush(ctx)
}

func (l *loader) flush(ctx context.Context) error {
	s, t, log := l.store, l.tree, unstaged(l.tree.name)
	if len(t.rows) == 0 {
		return nil
	}
	// The rows first, since it is by them that a load's blobs are found and removed.
	err := l.transact(ctx, func(ctx context.Context, tx *sql.Tx) error { return s.insert(ctx, tx, t, l.logs[log].GetCheckpoint()) })
	if err == nil {
		err = s.putBlob(ctx, log, t.pack)
	}
	if err == nil {
		l.tree, err = openTree(ctx, s.db.Reader, t.name)
	}
	return err
}

func (l *loader) finishLog(ctx context.Context) error {
	if l.tree == nil {
		return nil
	}
	log := unstaged(l.tree.name)
	head, errHead := bundle.ParseHead(l.logs[log].GetCheckpoint())
	root, errRoot := tlog.TreeHash(l.tree.size, l.tree)
	if errHead != nil || errRoot != nil || head.Size == 0 || head != (bundle.Head{Name: "firebreak/" + log.Tenant + "/" + log.Engagement, Size: l.tree.size, Root: root}) {
		return badDump("has events of %s/%s that are not what its checkpoint signs", log.Tenant, log.Engagement)
	}
	return l.flush(ctx)
}
