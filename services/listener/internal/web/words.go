package web

import (
	"net/http"
	"regexp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var statuses = map[codes.Code]int{
	codes.InvalidArgument: http.StatusBadRequest, codes.OutOfRange: http.StatusBadRequest, codes.PermissionDenied: http.StatusForbidden,
	codes.FailedPrecondition: http.StatusForbidden, codes.NotFound: http.StatusNotFound, codes.AlreadyExists: http.StatusConflict,
	codes.ResourceExhausted: http.StatusTooManyRequests, codes.Unavailable: http.StatusServiceUnavailable,
}

// StatusOf returns the HTTP status of a refusal. It is 0 for any other error, whose text is not for a guest.
func StatusOf(err error) int { return statuses[status.Code(err)] }

var bareSeconds = regexp.MustCompile(`^[0-9.]+$`)

// ParseWait reads a time such as "30s", or a number of seconds.
func ParseWait(text string) (time.Duration, error) {
	return time.ParseDuration(bareSeconds.ReplaceAllString(text, "${0}s"))
}
