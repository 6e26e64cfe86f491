package web

import (
	"encoding/json"
	"io"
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

// Encode writes a value as one line of JSON. It leaves HTML's characters as they are.
func Encode(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// Each returns what show makes of each item. In JSON that is a list, and never null.
func Each[T, U any](items []T, show func(T) U) []U {
	shown := make([]U, len(items))
	for i, item := range items {
		shown[i] = show(item)
	}
	return shown
}
