package rpc

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// toStatus is the one mapping from errors to status codes. A handler that knows better returns a
// status itself.
func toStatus(method string, err error) error {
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
		slog.Error("call failed", "method", method, "error", err)
	}
	return status.Error(code, strings.ToValidUTF8(err.Error(), "?"))
}

// A codedError knows its status code, as etcd's errors do.
type codedError interface {
	error
	Code() codes.Code
}
