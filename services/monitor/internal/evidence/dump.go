package evidence

import (
	"bufio"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"hash"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/database"
)

const (
	dumpMagic, dumpFormat = "firebreak-evidence-dump", "1"
	// dumpNotice is how long expiry waits for a dump that has stopped saying that it goes on.
	dumpNotice = time.Minute
)

var errDumpOvertaken = status.Error(codes.Aborted, "a redaction or a purge came during the dump; dump again")

// A moment is all but the events, which it names by the sizes of their logs. So no transaction lasts as long as the dump.
type moment struct {
	key     bundle.Key
	pair    KeyPair
	purged  []string
	order   []LogName
	logs    map[LogName]*meshv1.DumpedLog
	sizes   map[LogName]uint64
	letters map[LogName][]*meshv1.DumpedLetter
}

func (s *Store) readMoment(ctx context.Context, tx *sql.Tx) (m moment, err error) {
	m.logs, m.sizes = map[LogName]*meshv1.DumpedLog{}, map[LogName]uint64{}
	if m.key, m.pair, err = s.readKey(ctx, tx); err != nil {
		return m, err
	}
	if m.purged, err = database.Column[string](ctx, tx, "SELECT name FROM tenants WHERE purged = 1 ORDER BY name"); err != nil {
		return m, err
	}
	if m.letters, err = lettersIn(ctx, tx, "number"); err != nil {
		return m, err
	}
	duties, err := dutiesIn(ctx, tx)
	if err != nil {
		return m, err
	}
	var log LogName
	var text string
	var n uint64
	var bytes int64
	err = each(ctx, tx, "SELECT tenant, engagement, checkpoint, size, bytes FROM logs WHERE size > 0 AND NOT "+isStaged+" ORDER BY tenant, engagement", nil,
		[]any{&log.Tenant, &log.Engagement, &text, &n, &bytes}, func() {
			m.order, m.sizes[log], m.logs[log] = append(m.order, log), n, &meshv1.DumpedLog{
				Tenant: log.Tenant, Engagement: log.Engagement, Checkpoint: text, Bytes: bytes, Duties: duties[log], Streams: map[string]uint64{}, Cursors: map[string]uint64{},
			}
		})
	for query, of := range map[string]func(*meshv1.DumpedLog) map[string]uint64{
		"next_sequence FROM streams": (*meshv1.DumpedLog).GetStreams, "cursors.id FROM cursors": (*meshv1.DumpedLog).GetCursors,
	} {
		if err != nil {
			break
		}
		err = each(ctx, tx, "SELECT tenant, engagement, name, "+query+" JOIN logs ON logs.id = log", nil, []any{&log.Tenant, &log.Engagement, &text, &n}, func() {
			if m.logs[log] != nil {
				of(m.logs[log])[text] = n
			}
		})
	}
	return m, err
}

const letterColumns = "tenant, engagement, id, webhook, kind, folding, attempts, due, deadline, content"

func lettersIn(ctx context.Context, from database.Querier, order string) (map[LogName][]*meshv1.DumpedLetter, error) {
	letters, l := map[LogName][]*meshv1.DumpedLetter{}, &meshv1.DumpedLetter{}
	var log LogName
	return letters, each(ctx, from, "SELECT "+letterColumns+" FROM messages ORDER BY "+order, nil,
		[]any{&log.Tenant, &log.Engagement, &l.Id, &l.Webhook, &l.Kind, &l.Folding, &l.Attempts, &l.Due, &l.Deadline, &l.Content},
		func() { letters[log] = append(letters[log], proto.CloneOf(l)) })
}

func addLetter(log LogName, l *meshv1.DumpedLetter) statement {
	return stmt("INSERT INTO messages ("+letterColumns+") VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
		log.Tenant, log.Engagement, l.GetId(), l.GetWebhook(), l.GetKind(), l.GetFolding(), l.GetAttempts(), l.GetDue(), l.GetDeadline(), l.GetContent())
}

func (s *Store) isDumping(ctx context.Context) (dumping bool, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT dumping_until > ? FROM storage", time.Now().UnixMilli()).Scan(&dumping)
	return dumping, err
}

type dumper struct {
	moment
	store   *Store
	out     *bufio.Writer
	sum     hash.Hash
	noticed time.Time
}

// Dump writes all that the store has at one moment, with its bodies, and its signing key in the clear. Expiry waits for
// it. A redaction that overtakes it ends it, since what that removes must not go out.
func (s *Store) Dump(ctx context.Context, to io.Writer) error {
	d := &dumper{store: s, out: bufio.NewWriterSize(to, 256<<10), sum: sha256.New()}
	if err := d.giveNotice(ctx); err != nil {
		return err
	}
	defer func() { // Or else it runs out.
		_ = s.change(ctx, stmt("UPDATE storage SET dumping_until = 0 WHERE dumping_until = ?", d.noticed.Add(dumpNotice).UnixMilli()))
	}()
	err := s.db.View(ctx, func(tx *sql.Tx) (err error) {
		d.moment, err = s.readMoment(ctx, tx)
		return err
	})
	if err != nil {
		return err
	}
	if _, err := d.out.WriteString(dumpMagic + " " + dumpFormat + "\n"); err != nil {
		return err
	}
	records := []*meshv1.DumpedEvidence{{Record: &meshv1.DumpedEvidence_Key{Key: &meshv1.DumpedKey{PublicKey: d.pair.Public, PrivateKey: d.pair.Private}}}}
	for _, h := range d.key.Handovers {
		records = append(records, &meshv1.DumpedEvidence{Record: &meshv1.DumpedEvidence_Key{Key: &meshv1.DumpedKey{PublicKey: h.From, Successor: h.To, Signature: h.Signature}}})
	}
	for _, tenant := range d.purged {
		records = append(records, &meshv1.DumpedEvidence{Record: &meshv1.DumpedEvidence_Purged{Purged: tenant}})
	}
	err = d.write(ctx, records...)
	for i := 0; err == nil && i < len(d.order); i++ {
		err = d.log(ctx, d.order[i])
	}
	if err == nil {
		err = d.write(ctx, &meshv1.DumpedEvidence{Record: &meshv1.DumpedEvidence_End{End: d.sum.Sum(nil)}})
	}
	if err != nil {
		return err
	}
	return d.out.Flush()
}

func (d *dumper) giveNotice(ctx context.Context) error {
	if time.Since(d.noticed) < dumpNotice/4 {
		return nil
	}
	d.noticed = time.Now()
	return d.store.change(ctx, stmt("UPDATE storage SET dumping_until = ?", d.noticed.Add(dumpNotice).UnixMilli()))
}

func (d *dumper) write(ctx context.Context, records ...*meshv1.DumpedEvidence) error {
	for _, record := range records {
		data, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend(binary.AppendUvarint(nil, uint64(proto.Size(record))), record)
		if err != nil {
			return err
		}
		if _, err := io.MultiWriter(d.sum, d.out).Write(data); err != nil {
			return err
		}
	}
	return d.giveNotice(ctx)
}

func (d *dumper) log(ctx context.Context, log LogName) error {
	records := []*meshv1.DumpedEvidence{{Record: &meshv1.DumpedEvidence_Log{Log: d.logs[log]}}}
	for _, letter := range d.letters[log] {
		records = append(records, &meshv1.DumpedEvidence{Record: &meshv1.DumpedEvidence_Letter{Letter: letter}})
	}
	if err := d.write(ctx, records...); err != nil {
		return err
	}
	blobs, written := &blobReader{store: d.store, log: log}, uint64(0)
	for r, err := range d.store.rows(ctx, log, Span{1, d.sizes[log]}) {
		var contents []bundle.Content
		if err == nil {
			contents, err = blobs.contents(ctx, r.event, r.places)
		}
		if err != nil {
			return status.Errorf(status.Code(err), "dumping %s/%s: %s", log.Tenant, log.Engagement, status.Convert(err).Message())
		}
		event := &meshv1.DumpedEvent{Leaf: r.leaf}
		for _, c := range contents {
			if c.Removed.ID > d.sizes[log.whole().part(c.Removed.Late)] {
				return errDumpOvertaken
			}
			event.Bodies = append(event.Bodies, &meshv1.DumpedBody{Data: c.Data, RemovedBy: c.Removed.ID, RemovedLate: c.Removed.Late})
		}
		if err := d.write(ctx, &meshv1.DumpedEvidence{Record: &meshv1.DumpedEvidence_Event{Event: event}}); err != nil {
			return err
		}
		written++
	}
	if written != d.sizes[log] {
		return errDumpOvertaken
	}
	return nil
}
