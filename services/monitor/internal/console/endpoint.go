package console

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const maxBodyBytes = 512 << 10

var httpStatuses = map[codes.Code]int{
	codes.InvalidArgument: http.StatusBadRequest, codes.OutOfRange: http.StatusBadRequest, codes.Unauthenticated: http.StatusUnauthorized,
	codes.PermissionDenied: http.StatusForbidden, codes.NotFound: http.StatusNotFound, codes.FailedPrecondition: http.StatusConflict,
	codes.AlreadyExists: http.StatusConflict, codes.Aborted: http.StatusConflict, codes.ResourceExhausted: http.StatusTooManyRequests,
	codes.Unavailable: http.StatusServiceUnavailable, codes.DeadlineExceeded: http.StatusGatewayTimeout,
}

// An endpoint answers JSON with JSON. Its errors are gRPC statuses.
type endpoint func(w http.ResponseWriter, r *http.Request, body []byte) ([]byte, error)

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	reply, err := e.answer(w, r)
	if err != nil {
		s := status.Convert(err)
		w.WriteHeader(cmp.Or(httpStatuses[s.Code()], http.StatusInternalServerError))
		reply, _ = json.Marshal(map[string]string{"code": s.Code().String(), "error": s.Message()})
	}
	_, _ = w.Write(reply)
}

func (e endpoint) answer(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	// No form can send this type, and no other site's script can without a preflight.
	if r.Header.Get("Content-Type") != "application/json" {
		return nil, status.Error(codes.InvalidArgument, "the Content-Type must be application/json")
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "reading the request, which may have %d KiB: %v", maxBodyBytes>>10, err)
	}
	return e(w, r, body)
}
