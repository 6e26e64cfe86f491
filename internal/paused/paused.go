// Package paused marks the refusals that a resume would end, so that a client can wait them out.
package paused

import (
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const reason = "PAUSED"

// Status is such a refusal.
func Status(message string) *status.Status {
	s := status.New(codes.FailedPrecondition, message)
	if marked, err := s.WithDetails(&errdetails.ErrorInfo{Reason: reason, Domain: "firebreak"}); err == nil {
		return marked
	}
	return s
}

// Is reports whether an error is one.
func Is(err error) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, ok := detail.(*errdetails.ErrorInfo)
		return ok && info.GetReason() == reason
	})
}
