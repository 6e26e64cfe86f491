// Package otlp receives spans by OTLP/HTTP, in protobuf or JSON, and by OTLP/gRPC inside the same server.
package otlp

import (
	"cmp"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"mime"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/oneconn"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
)

const (
	// Path is where OTLP/HTTP posts spans, and Method is OTLP/gRPC's.
	Path   = "/v1/traces"
	Method = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"

	patience = 2 * time.Minute
)

// A Handler admits a request and then calls read for its spans. Errors are gRPC statuses.
type Handler func(r *http.Request, read func() ([]trajectory.Span, error)) error

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	media, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	isGRPC, isJSON := strings.HasPrefix(media, "application/grpc"), media == "application/json"
	var err error
	switch {
	case r.Method != http.MethodPost || (r.URL.Path != Path && !isGRPC) || (r.URL.Path != Method && isGRPC):
		err = status.Error(codes.Unimplemented, "only spans are taken, by POST to "+Path)
	case !isGRPC && !isJSON && media != "application/x-protobuf":
		err = status.Error(codes.InvalidArgument, "the Content-Type must be application/x-protobuf or application/json")
	default:
		err = h(r, func() ([]trajectory.Span, error) {
			data, err := content(r, isGRPC)
			if err != nil {
				return nil, unreadable(err)
			}
			return Read(data, isJSON)
		})
	}
	// A client that is still sending would see a reset, and not the reason.
	_, _ = io.CopyN(io.Discard, r.Body, trajectory.MaxBytes)
	if isGRPC {
		answerGRPC(w, status.Convert(err))
	} else {
		answer(w, status.Convert(err), isJSON)
	}
}

// Read is trajectory.ReadExport, with an error that is fit for the sender.
func Read(data []byte, isJSON bool) ([]trajectory.Span, error) {
	spans, err := trajectory.ReadExport(data, isJSON)
	if err != nil {
		return nil, unreadable(err)
	}
	return spans, nil
}

func unreadable(err error) error {
	return status.Errorf(codes.InvalidArgument, "the export cannot be read: %.300s", strings.ToValidUTF8(err.Error(), "?"))
}

// content returns one byte more than the limit if there is that much.
func content(r *http.Request, isGRPC bool) (_ []byte, err error) {
	body, coding := io.Reader(r.Body), r.Header.Get("Content-Encoding")
	if isGRPC {
		var prefix [5]byte
		if _, err := io.ReadFull(body, prefix[:]); err != nil {
			return nil, err
		}
		if body, coding = io.LimitReader(body, int64(binary.BigEndian.Uint32(prefix[1:]))), ""; prefix[0] != 0 {
			coding = r.Header.Get("Grpc-Encoding")
		}
	}
	switch strings.ToLower(coding) {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(io.LimitReader(body, trajectory.MaxBytes)); err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("its encoding %.40q is not gzip", coding)
	}
	return io.ReadAll(io.LimitReader(body, trajectory.MaxBytes+1))
}

// statuses are HTTP's. An exporter tries again after 429 and 503.
var statuses = map[codes.Code]int{
	codes.OK: http.StatusOK, codes.InvalidArgument: http.StatusBadRequest, codes.Unauthenticated: http.StatusUnauthorized,
	codes.PermissionDenied: http.StatusForbidden, codes.NotFound: http.StatusNotFound, codes.Unimplemented: http.StatusNotFound,
	codes.FailedPrecondition: http.StatusConflict, codes.ResourceExhausted: http.StatusTooManyRequests,
}

// answer writes a status, whose encoding for success is that of an empty response too.
func answer(w http.ResponseWriter, s *status.Status, isJSON bool) {
	media, marshal := "application/x-protobuf", proto.Marshal
	if isJSON {
		media, marshal = "application/json", protojson.Marshal
	}
	body, _ := marshal(s.Proto())
	w.Header().Set("Content-Type", media)
	w.WriteHeader(cmp.Or(statuses[s.Code()], http.StatusServiceUnavailable))
	_, _ = w.Write(body)
}

func answerGRPC(w http.ResponseWriter, s *status.Status) {
	w.Header().Set("Content-Type", "application/grpc")
	if s.Code() == codes.OK {
		_, _ = w.Write(make([]byte, 5)) // An empty message.
	}
	_ = http.NewResponseController(w).Flush()
	w.Header().Set(http.TrailerPrefix+"Grpc-Status", strconv.Itoa(int(s.Code())))
	w.Header().Set(http.TrailerPrefix+"Grpc-Message", url.PathEscape(s.Message()))
}

// ServeConn answers on one connection, and returns once that has been closed.
func (h Handler) ServeConn(conn net.Conn) {
	server := &http.Server{
		Handler: h, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0),
		ReadTimeout: patience, WriteTimeout: 2 * patience, IdleTimeout: patience, MaxHeaderBytes: 64 << 10,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	oneconn.Serve(server, conn)
}
