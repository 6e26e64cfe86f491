package inbox

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// An Author is a sandbox, or else a token.
type Author struct {
	caller.Caller
	Token string
}

func (a Author) sandbox() string { return a.GetFrom().GetSandbox() }

func (a Author) event(kind string) *firebreakv1.Event {
	e := a.Event(kind)
	e.Actor, e.Channel = a.Token, string(policy.ChannelListener)
	return e
}

// A Name is a callback name, with its engagement and what it answers.
type Name struct {
	*firebreakv1.CallbackName
	Key      standing.Key
	Response *firebreakv1.CallbackResponse
}

var idPattern = regexp.MustCompile(`(?i)cb-[a-z2-7]{16}`)

// maxTried bounds the look-ups for one callback.
const maxTried = 8

// idsIn returns what may be ids in some texts. In each the last comes first, since what is before it in
// a host is data.
func idsIn(texts ...string) (found []string) {
	for _, text := range texts {
		for _, id := range slices.Backward(idPattern.FindAllString(text, -1)) {
			if id = strings.ToLower(id); len(found) < maxTried && !slices.Contains(found, id) {
				found = append(found, id)
			}
		}
	}
	return found
}

func (in *Inbox) names(ctx context.Context, from database.Querier, where string, args ...any) (names []Name, err error) {
	err = each(ctx, from, func(row *sql.Rows) error {
		name, lease := Name{CallbackName: &firebreakv1.CallbackName{}, Response: &firebreakv1.CallbackResponse{}}, &firebreakv1.PortLease{}
		var engagement string
		var created, until int64
		var response []byte
		if err := row.Scan(&name.Id, &engagement, &name.Sandbox, &created, &lease.Port, &lease.Public, &until, &response); err != nil {
			return err
		}
		name.Key, name.Host, name.CreateTime = shelf.KeyOf(engagement), name.Id+"."+guestnet.ListenerName, timestamppb.New(time.UnixMilli(created))
		if in.network.Domain != "" {
			name.PublicHost = name.Id + "." + in.network.Domain
		}
		if until > time.Now().UnixMilli() {
			name.Lease, lease.ExpireTime = lease, timestamppb.New(time.UnixMilli(until))
		}
		names = append(names, name)
		return proto.Unmarshal(response, name.Response)
	}, "SELECT id, engagement, sandbox, created, port, public, leased_until, "+where, args...)
	return names, err
}

// one returns the zero Name if there is none.
func (in *Inbox) one(ctx context.Context, from database.Querier, where string, args ...any) (Name, error) {
	names, err := in.names(ctx, from, "response FROM names WHERE "+where, args...)
	if len(names) == 0 {
		return Name{}, err
	}
	return names[0], err
}

// Exists reports whether it is a name at all.
func (n Name) Exists() bool { return n.CallbackName != nil }

// Find returns the first of an engagement's names that some texts hold, or the zero Name.
func (in *Inbox) Find(ctx context.Context, key standing.Key, texts ...string) (Name, error) {
	return in.find(ctx, texts, func(name Name) bool { return name.Key == key })
}

// FindAny is Find among the names of all engagements.
func (in *Inbox) FindAny(ctx context.Context, texts ...string) (Name, error) {
	return in.find(ctx, texts, Name.Exists)
}

func (in *Inbox) find(ctx context.Context, texts []string, wanted func(Name) bool) (Name, error) {
	for _, id := range idsIn(texts...) {
		if name, err := in.one(ctx, in.db.Reader, "id = ?", id); err != nil || wanted(name) {
			return name, err
		}
	}
	return Name{}, nil
}

// Get is Find for a name that a client has asked for. One of another engagement looks missing.
func (in *Inbox) Get(ctx context.Context, key standing.Key, text string) (Name, error) {
	name, err := in.Find(ctx, key, text)
	if err == nil && !name.Exists() {
		err = status.Errorf(codes.NotFound, "no callback name %.80q", text)
	}
	return name, err
}

// List returns up to limit of the names after an id. A sandbox sees only those that it minted.
func (in *Inbox) List(ctx context.Context, who Author, after string, limit int) (list []*firebreakv1.CallbackName, err error) {
	if after != plain.Line(after) {
		return nil, invalid("%.80q is not a name's id, after which a page could start", after)
	}
	names, err := in.names(ctx, in.db.Reader, "NULL FROM names WHERE engagement = ?1 AND id > ?2 AND ?3 IN ('', sandbox) ORDER BY id LIMIT ?4",
		shelf.Name(who.Engagement.Key), after, who.sandbox(), limit)
	for _, name := range names {
		list = append(list, name.CallbackName)
	}
	return list, err
}

// change makes one for an author, and returns once its event is on disk.
func (in *Inbox) change(ctx context.Context, who Author, e *firebreakv1.Event, size int, apply func(context.Context, *sql.Tx, int64) error) error {
	if err := in.writePaced(ctx, who.Engagement, in.activityOf(who.Engagement).changes, 0, size, apply); err != nil {
		return Refuse(who, err)
	}
	who.Engagement.Append(e)
	return who.Engagement.Sync(ctx)
}

func (a Author) nameEvent(kind, id string, response *firebreakv1.CallbackResponse) *firebreakv1.Event {
	e := a.event(kind)
	e.Destination, e.Detail = id+"."+guestnet.ListenerName, &firebreakv1.Event_Callback{Callback: &firebreakv1.CallbackDetail{Name: id}}
	if proto.Size(response) > 0 {
		e.Bodies = []*firebreakv1.Body{spool.BodyOf("response_head", describe(response), Kept), spool.BodyOf("response", response.GetBody(), Kept)}
	}
	return e
}

// Mint makes a name.
func (in *Inbox) Mint(ctx context.Context, who Author, req *firebreakv1.CreateCallbackNameRequest) (*firebreakv1.CallbackName, error) {
	response, err := encodeResponse(req.GetResponse())
	if err != nil {
		return nil, err
	}
	if err := checkLease(req); err != nil {
		return nil, err
	}
	var name Name
	id, engagement := ids.New("cb"), shelf.Name(who.Engagement.Key)
	e := who.nameEvent("callback.mint", id, req.GetResponse())
	err = in.change(ctx, who, e, len(response), func(ctx context.Context, tx *sql.Tx, _ int64) error {
		var count int64
		if err := tx.QueryRowContext(ctx, "SELECT count(*) FROM names WHERE engagement = ?", engagement).Scan(&count); err != nil {
			return err
		}
		if count >= in.quotas.Names {
			return overQuota(in.quotas.Names, "callback names")
		}
		lease, err := in.lease(ctx, tx, who.Engagement, req)
		if err != nil {
			return err
		}
		if lease.GetPort() != 0 {
			e.Destination = fmt.Sprint(e.GetDestination(), ":", lease.GetPort())
		}
		_, err = tx.ExecContext(ctx, "INSERT INTO names VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
			id, engagement, who.sandbox(), time.Now().UnixMilli(), lease.GetPort(), lease.GetPublic(), lease.GetExpireTime().AsTime().UnixMilli(), response)
		if err == nil {
			name, err = in.one(ctx, tx, "id = ?", id)
		}
		return err
	})
	return name.CallbackName, err
}

// own returns a name that an author may change. Were that any sandbox, names would be a way for
// sandboxes to talk that the board's mode does not govern.
func (in *Inbox) own(ctx context.Context, who Author, text string) (Name, error) {
	name, err := in.Get(ctx, who.Engagement.Key, text)
	if err == nil && who.sandbox() != "" && who.sandbox() != name.GetSandbox() {
		err = Refuse(who, status.Error(codes.PermissionDenied, "only the sandbox that minted a name may change it; mint another"))
	}
	return name, err
}

// SetResponse replaces what a name answers.
func (in *Inbox) SetResponse(ctx context.Context, who Author, text string, response *firebreakv1.CallbackResponse) (*firebreakv1.CallbackName, error) {
	encoded, err := encodeResponse(response)
	if err != nil {
		return nil, err
	}
	name, err := in.own(ctx, who, text)
	if err != nil {
		return nil, err
	}
	return name.CallbackName, in.change(ctx, who, who.nameEvent("callback.respond", name.GetId(), response), len(encoded), func(ctx context.Context, tx *sql.Tx, _ int64) error {
		_, err := tx.ExecContext(ctx, "UPDATE names SET response = ? WHERE id = ?", encoded, name.GetId())
		return err
	})
}

// Delete removes a name and frees its port. No quota refuses it: each name can be deleted only once.
func (in *Inbox) Delete(ctx context.Context, who Author, text string) error {
	name, err := in.own(ctx, who, text)
	if err != nil {
		return err
	}
	err = in.db.Change(ctx, who.Engagement.Key, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "DELETE FROM names WHERE id = ?", name.GetId())
		return err
	})
	if err != nil {
		return err
	}
	who.Engagement.AppendPaced(ctx, who.nameEvent("callback.delete", name.GetId(), nil))
	return who.Engagement.Sync(ctx)
}
