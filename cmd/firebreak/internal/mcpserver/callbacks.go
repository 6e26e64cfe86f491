package mcpserver

import (
	"context"
	"fmt"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (s *Server) addCallbackTools() {
	add(s, "create_callback", adds, "Make an unguessable host name at which Firebreak records the HTTP, DNS, SMTP and TCP that the target sends, "+
		"to prove a blind flaw such as SSRF. Have the target call it, then use poll_callbacks. What a sandbox sends there is not recorded.", s.createCallback)
	add(s, "poll_callbacks", reads, "Return the callbacks that have arrived, in order, waiting up to wait_seconds if there is none yet. "+
		"Pass the cursor of the last result as after, to get only new ones.", s.pollCallbacks)
	add(s, "read_callback", reads, "Read on in the request of a callback that poll_callbacks has cut, or get its exact bytes. The first 64 KiB are kept.", s.readCallback)
}

// pollSize is that of a page of callbacks or messages.
const pollSize = 20

type mintInput struct {
	Status  uint32   `json:"status,omitempty" min:"200" max:"599" jsonschema:"What it answers to HTTP; 200 by default."`
	Headers []string `json:"headers,omitempty" jsonschema:"Headers of that answer, each as Name: value."`
	Body    string   `json:"body,omitempty" jsonschema:"Its body. With none of these three, it is the name's id backwards."`
}

type callbackName struct {
	ID         string `json:"id"`
	Host       string `json:"host" jsonschema:"For a replica to call. Any name under it works too."`
	PublicHost string `json:"public_host,omitempty" jsonschema:"For any other target. Without it, only replicas and staging targets can call."`
}

func (s *Server) createCallback(ctx context.Context, in mintInput) (callbackName, error) {
	req := &firebreakv1.CreateCallbackNameRequest{Engagement: s.engagement}
	if in.Status != 0 || len(in.Headers) > 0 || in.Body != "" {
		req.Response = &firebreakv1.CallbackResponse{Status: in.Status, Headers: in.Headers, Body: []byte(in.Body)}
	}
	name, err := s.client.MintCallbackName(ctx, req)
	return callbackName{name.GetId(), name.GetHost(), name.GetPublicHost()}, err
}

type cursorInput struct {
	After uint64 `json:"after,omitempty" jsonschema:"The cursor of the last result; 0 starts at the first."`
}

type cursor struct {
	Cursor uint64 `json:"cursor"`
	More   bool   `json:"more,omitempty" jsonschema:"There are more after the cursor."`
}

type pollInput struct {
	Name string `json:"name,omitempty" jsonschema:"Only those for this id or host, from create_callback."`
	cursorInput
	waitInput
}

type callback struct {
	ID       uint64 `json:"id"`
	Time     string `json:"time"`
	Protocol string `json:"protocol"`
	Host     string `json:"host"`
	Source   string `json:"source"`
	Branch   string `json:"branch,omitempty"`
	Summary  string `json:"summary"`
	Request  piece  `json:"request"`
}

type callbacks struct {
	Callbacks []callback `json:"callbacks"`
	cursor
	Refused uint64 `json:"refused,omitempty" jsonschema:"How many a quota has kept from being recorded."`
}

func (s *Server) pollCallbacks(ctx context.Context, in pollInput) (callbacks, error) {
	page, err := s.client.ReadCallbacks(ctx, &firebreakv1.ReadCallbacksRequest{
		Engagement: s.engagement, Name: in.Name, AfterId: in.After, PageSize: pollSize, Wait: seconds(in.WaitSeconds),
	})
	return callbacks{each(page.GetCallbacks(), func(c *firebreakv1.Callback) callback {
		return callback{c.GetId(), when(c.GetTime()), c.GetProtocol(), line(c.GetHost()), line(c.GetSource()), c.GetBranch(), line(c.GetSummary()), preview(c.GetRequest())}
	}), cursor{page.GetCursor(), page.GetMore()}, page.GetRefused()}, err
}

type callbackInput struct {
	ID uint64 `json:"id" min:"1" max:"1e15" jsonschema:"The callback's id, from poll_callbacks."`
	offsetInput
}

func (s *Server) readCallback(ctx context.Context, in callbackInput) (piece, error) {
	page, err := s.client.ReadCallbacks(ctx, &firebreakv1.ReadCallbacksRequest{Engagement: s.engagement, AfterId: in.ID - 1, PageSize: 1})
	if err != nil {
		return piece{}, err
	}
	if len(page.GetCallbacks()) == 0 {
		return piece{}, fmt.Errorf("there is no callback %d", in.ID)
	}
	return in.of(page.GetCallbacks()[0].GetRequest(), in.Offset)
}
