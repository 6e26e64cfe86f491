package halt

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	maxReason = 4096
	// snapshotTimeout is how long Pull waits for forensic snapshots. Hosts go on with them afterwards.
	snapshotTimeout = time.Minute
)

// A Switch decides halts, and brings them to etcd and to every host.
type Switch struct {
	*Mirror
	record    Recorder
	pools     map[pki.Role]*rpc.Pool
	directory atomic.Pointer[[]member]
	debts     debts

	ctx    context.Context //nolint:containedctx // The switch's lifetime.
	stop   context.CancelFunc
	duties sync.WaitGroup
}

// New returns the switch of the scheduler or the monitor that has the working directory. It does not wait
// for etcd. Close it before the store.
func New(store *state.Store, creds *pki.Credentials, record Recorder) (*Switch, error) {
	return newIn(".", store, creds, record)
}

func newIn(dir string, store *state.Store, creds *pki.Credentials, record Recorder) (*Switch, error) {
	mirror, err := OpenMirror(store, dir)
	if err != nil {
		return nil, err
	}
	owed, err := readFile(filepath.Join(dir, debtsFile))
	if err != nil {
		return nil, err
	}
	s := &Switch{Mirror: mirror, record: record, pools: map[pki.Role]*rpc.Pool{}}
	for _, role := range []pki.Role{pki.Proxy, pki.NodeAgent, pki.Listener} {
		s.pools[role] = rpc.NewPool(creds, role)
	}
	s.directory.Store(new([]member))
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.debts.records = slices.Clone(owed.GetRecords())
	for _, r := range owed.GetRecords() {
		s.take(r) // The last switch may have died before it told anyone.
		s.duties.Go(func() { s.settle(r, nil) })
	}
	s.duties.Go(func() { s.Keep(s.ctx) })
	s.duties.Go(func() { s.keepTelling(s.ctx) })
	return s, nil
}

// Close disconnects. A halt that etcd or the evidence lacks stays on disk for the next switch.
func (s *Switch) Close() {
	s.debts.mu.Lock() // So that no duty begins afterwards.
	s.stop()
	s.debts.mu.Unlock()
	s.duties.Wait()
	for _, pool := range s.pools {
		pool.Close()
	}
}

var namePattern = regexp.MustCompile(`^[a-z0-9-]{1,63}$`)

// scopeOf never takes a missing name to mean all.
func scopeOf(h *firebreakv1.Halt) (s Scope, err error) {
	var names []string
	switch target := h.GetTarget(); {
	case target.GetEverything():
		return s, nil
	case target.GetTenant():
		s = Scope{Tenant: h.GetTenant()}
	case target.GetEngagement() != "":
		s = Scope{Tenant: h.GetTenant(), Engagement: target.GetEngagement()}
		names = []string{s.Engagement}
	default:
		s = Scope{h.GetTenant(), h.GetEngagement(), target.GetSandbox()}
		names = []string{s.Engagement, s.Sandbox}
	}
	for _, name := range append(names, s.Tenant) {
		if !namePattern.MatchString(name) {
			return s, status.Errorf(codes.InvalidArgument, "a halt needs a target, and the tenant and engagement that this is in; %.64q is no name", name)
		}
	}
	return s, nil
}

func cleanReason(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxReason)], "?")
}

// Pull pauses or kills h's target, which is in h's tenant and, for a sandbox, engagement. It gives the halt
// its id and time. The caller has checked who may ask.
//
// It returns within about 15 s, or with snapshot a minute more, and goes on if ctx ends. It is safe to repeat:
// what is halted already keeps the halt that it has, and one alert halts only once. After an error, the
// halt is still sent on as soon as it can be.
func (s *Switch) Pull(_ context.Context, h *firebreakv1.Halt, snapshot bool) (*firebreakv1.HaltOutcome, error) {
	scope, err := scopeOf(h)
	if err != nil {
		return nil, err
	}
	h = proto.CloneOf(h)
	h.Id, h.Time, h.Reason, h.Tenant, h.Engagement = ids.New("halt"), timestamppb.Now(), cleanReason(h.GetReason()), scope.Tenant, scope.Engagement
	if h.GetAlert() != 0 {
		h.Id = fmt.Sprintf("halt-%.8x", sha256.Sum256(fmt.Append(nil, scope.Tenant, "/", scope.Engagement, "/", scope.Sandbox, "/", h.GetAlert(), h.GetKill())))
	}
	r := &meshv1.HaltRecord{Halt: h, Tenant: scope.Tenant, Engagement: scope.Engagement, Sandbox: scope.Sandbox, Snapshot: snapshot}
	outcome, recorded := &firebreakv1.HaltOutcome{}, func() error { return nil }
	switch earlier := s.earlier(r); {
	case earlier.GetLiftTime() != nil:
		return &firebreakv1.HaltOutcome{Halt: earlier.GetHalt(), Notices: []string{"this alert has halted it before, and it has been resumed"}}, nil
	case earlier != nil:
		r, outcome.Notices = earlier, []string{Error{scope, isKill(earlier)}.Error() + " already"}
	default:
		recorded = s.decide(r)
	}
	outcome.Halt = r.GetHalt()
	routine := len(outcome.GetNotices())

	var unstored, unsaved error
	var keeping sync.WaitGroup
	keeping.Go(func() {
		ctx, cancel := context.WithTimeout(s.ctx, etcdTimeout)
		defer cancel()
		if unstored = s.create(ctx, r); unstored != nil {
			unsaved = s.save()
		} else {
			_ = s.Sync(ctx)
		}
	})
	answers, unlisted := s.tell(s.ctx, r)
	keeping.Wait()
	if unstored != nil {
		slog.Warn("etcd has not taken a halt", "halt", r.GetHalt().GetId(), "error", errors.Join(unstored, unsaved))
		outcome.Notices = append(outcome.Notices, "etcd has not taken it yet; the hosts that acknowledged it keep it, and will store it")
	}
	if unlisted != nil {
		outcome.Notices = append(outcome.Notices, "etcd did not list the hosts, so only those that were known before have been called")
	}
	tally(outcome, answers)
	if r.GetSnapshot() {
		s.awaitSnapshots(r, answers, outcome)
	}
	if err := recorded(); err != nil {
		outcome.Notices = append(outcome.Notices, "it is not in the evidence yet: "+status.Convert(err).Message())
	} else if len(outcome.GetNotices()) > routine || len(outcome.GetSnapshots()) > 0 {
		_ = s.recordSoon(scope, sequel(r, outcome))()
	}
	if unstored != nil && !slices.ContainsFunc(answers, func(a answer) bool { return a.err == nil }) {
		return nil, status.Errorf(codes.Unavailable, "neither etcd nor any host has taken the halt yet; it is sent again each second: %s", status.Convert(unstored).Message())
	}
	return outcome, nil
}

// earlier returns the halt that makes r needless, or nil.
func (s *Switch) earlier(r *meshv1.HaltRecord) *meshv1.HaltRecord {
	find := func() *meshv1.HaltRecord {
		view := s.View()
		if same := view.byName[nameOf(r)]; same != nil {
			return same
		}
		for _, other := range view.inForce[Of(r)] {
			if (isKill(other) || !isKill(r)) && (other.GetSnapshot() || !r.GetSnapshot()) && (needsPlatform(other) || !needsPlatform(r)) {
				return other
			}
		}
		return nil
	}
	if find() == nil {
		return nil
	}
	// It may have just been lifted elsewhere. If that cannot be known, a second halt does no harm.
	ctx, cancel := context.WithTimeout(s.ctx, redialTimeout)
	defer cancel()
	if s.Sync(ctx) != nil {
		return s.View().byName[nameOf(r)]
	}
	return find()
}

// tally leaves out the errors' text, which has addresses of the mesh.
func tally(outcome *firebreakv1.HaltOutcome, answers []answer) {
	for _, a := range answers {
		who := "the " + string(a.role)
		if a.role != pki.Listener {
			who += " of " + a.host
		}
		if a.err != nil {
			slog.Warn("a halt or a resume was not acknowledged", "halt", outcome.GetHalt().GetId(), "by", who, "error", a.err)
			outcome.Unacknowledged, outcome.Notices = append(outcome.Unacknowledged, a.host), append(outcome.Notices, who+" has not acknowledged it")
		}
		for _, notice := range a.GetNotices() {
			outcome.Notices = append(outcome.Notices, who+": "+notice)
		}
	}
	slices.Sort(outcome.Unacknowledged)
	outcome.Unacknowledged = slices.Compact(outcome.Unacknowledged)
}

func (s *Switch) awaitSnapshots(r *meshv1.HaltRecord, acks []answer, outcome *firebreakv1.HaltOutcome) {
	answers := slices.DeleteFunc(slices.Clone(acks), func(a answer) bool { return a.role != pki.NodeAgent || a.err != nil })
	var calls sync.WaitGroup
	for i, a := range answers {
		calls.Go(func() {
			answers[i] = s.ask(s.ctx, a.member, &meshv1.EnforceRequest{Record: r, Snapshots: true}, snapshotTimeout)
		})
	}
	calls.Wait()
	for _, a := range answers {
		outcome.Snapshots = append(outcome.Snapshots, a.GetSnapshots()...)
		if a.err != nil {
			outcome.Notices = append(outcome.Notices, a.host+" has not finished its snapshots; see `firebreak snapshot list`")
		}
		for _, notice := range a.GetNotices() {
			outcome.Notices = append(outcome.Notices, a.host+": "+notice)
		}
	}
	slices.Sort(outcome.Snapshots)
}
