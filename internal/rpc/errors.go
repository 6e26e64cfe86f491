package rpc

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"syscall"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// toStatus is the one mapping from errors to status codes. A handler that knows better returns a
// status itself.
func toStatus(ctx context.Context, method string, err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	code := codes.Internal
	switch coded, hasCode := errors.AsType[codedError](err); {
	case errors.Is(err, context.Canceled):
		code = codes.Canceled
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT), errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.EMFILE):
		code = codes.ResourceExhausted
	case hasCode:
		code = coded.Code()
	default:
		slog.ErrorContext(ctx, "call failed", "method", method, "error", err)
	}
	return status.Error(code, strings.ToValidUTF8(err.Error(), "?"))
}

const finalReason = "FINAL"

// Final marks a handler's error as its considered answer. Unmarked, a code such as UNAVAILABLE
// could as well come from the network, after the handler has done its work.
func Final(ctx context.Context, err error) error {
	method, _ := grpc.Method(ctx)
	s := status.Convert(toStatus(ctx, method, err))
	if marked, err := s.WithDetails(&errdetails.ErrorInfo{Reason: finalReason, Domain: "firebreak"}); err == nil {
		s = marked
	}
	return s.Err()
}

// InDoubt reports whether a call that failed may still have taken effect, and is worth repeating.
func InDoubt(err error) bool {
	s := status.Convert(err)
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetReason() == finalReason {
			return false
		}
	}
	return s.Code() == codes.Unavailable || s.Code() == codes.Canceled || s.Code() == codes.DeadlineExceeded ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// A codedError knows its status code, as etcd's errors do.
type codedError interface {
	error
	Code() codes.Code
}
