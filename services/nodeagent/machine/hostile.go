package machine

import (
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// GuestError turns an error from a guest's agent into one for a client. The guest chose its code
// and text, so the text is bounded and labelled, and only codes about the guest's own files pass.
func GuestError(err error) error {
	if err == nil {
		return nil
	}
	s := status.Convert(err)
	text := strings.ToValidUTF8(fmt.Sprintf("%.500s", s.Message()), "?")
	switch s.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.PermissionDenied, codes.FailedPrecondition, codes.ResourceExhausted:
		return status.Error(s.Code(), "in the sandbox: "+text)
	case codes.Unimplemented:
		return status.Error(codes.FailedPrecondition, "the sandbox was started by an earlier release, whose agent cannot do this; make a new one")
	default:
		return status.Error(codes.Unavailable, "the sandbox's agent is not answering: "+text)
	}
}
