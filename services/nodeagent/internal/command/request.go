package command

import (
	"bytes"
	"context"
	"crypto/sha256"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A request lets a retry find the command that its first try started.
type request struct {
	id     string
	digest []byte
}

func requestOf(req *firebreakv1.StartCommandRequest) request {
	if req.GetRequestId() == "" {
		return request{}
	}
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(req) // It was decoded.
	digest := sha256.Sum256(encoded)
	return request{req.GetRequestId(), digest[:]}
}

// claim returns the command that a request has already started. If there is none, it keeps other tries
// of the request waiting until release is called.
func (t *Table) claim(ctx context.Context, r request) (earlier *Command, release func(), err error) {
	if r.id == "" {
		return nil, func() {}, nil
	}
	err = t.claimed.Until(ctx, func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.claims[r.id] {
			return false
		}
		t.claims[r.id] = true
		if i := slices.IndexFunc(t.commands, func(c *Command) bool { return c.request.id == r.id && !c.refused.Load() }); i >= 0 {
			earlier = t.commands[i]
		}
		return true
	})
	if err != nil {
		return nil, nil, err
	}
	release = func() {
		t.mu.Lock()
		delete(t.claims, r.id)
		t.mu.Unlock()
		t.claimed.Notify()
	}
	if earlier != nil && !bytes.Equal(earlier.request.digest, r.digest) {
		release()
		return nil, nil, status.Errorf(codes.InvalidArgument, "the request id %q was used for another command", r.id)
	}
	return earlier, release, nil
}

// abridged returns the start of a command's arguments, as a Command has them.
func abridged(argv []string) (start []string) {
	left := 1 << 10
	for _, arg := range argv[:min(len(argv), 64)] {
		start = append(start, strings.ToValidUTF8(strings.Clone(arg[:min(len(arg), left)]), ""))
		if left -= len(arg); left <= 0 {
			break
		}
	}
	return start
}
