package engagement

import (
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// Event returns an event that holds this version of an engagement whole, so that the log alone
// says what any flow was judged by.
func Event(kind string, e *firebreakv1.Engagement) (*firebreakv1.Event, error) {
	if e.GetApproval() != nil { // It changes while the version stays.
		e = proto.CloneOf(e)
		e.Approval = nil
	}
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(e)
	if err != nil {
		return nil, err
	}
	return &firebreakv1.Event{Kind: kind, PolicyVersion: e.GetPolicyVersion(), Bodies: []*firebreakv1.Body{spool.BodyOf("engagement", text, len(text))}}, nil
}
