package inbox

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The bounds of a response.
const (
	MaxBody        = 64 << 10
	maxHeaders     = 32
	maxHeaderBytes = 8 << 10
	maxDelay       = 30 * time.Second
	maxTXT         = 255
)

var framingHeaders = []string{"connection", "content-length", "keep-alive", "trailer", "transfer-encoding", "upgrade"}

func encodeResponse(r *firebreakv1.CallbackResponse) ([]byte, error) {
	switch delay := r.GetDelay().AsDuration(); {
	case r.GetStatus() != 0 && (r.GetStatus() < 200 || r.GetStatus() > 599):
		return nil, invalid("a response's status must be from 200 to 599, and is %d", r.GetStatus())
	case len(r.GetBody()) > MaxBody:
		return nil, invalid("a response's body may have %d KiB", MaxBody>>10)
	case len(r.GetBody()) > 0 && (r.GetStatus() == http.StatusNoContent || r.GetStatus() == http.StatusNotModified):
		return nil, invalid("a response with the status %d has no body", r.GetStatus())
	case len(r.GetHeaders()) > maxHeaders || len(strings.Join(r.GetHeaders(), "")) > maxHeaderBytes:
		return nil, invalid("a response may have %d headers, of %d KiB together", maxHeaders, maxHeaderBytes>>10)
	case delay < 0 || delay > maxDelay:
		return nil, invalid("a response's delay must be from 0 to %s, and is %s", maxDelay, delay)
	case len(r.GetTxt()) > maxTXT || !utf8.ValidString(r.GetTxt()):
		return nil, invalid("a response's txt may have %d bytes of UTF-8", maxTXT)
	}
	for _, header := range r.GetHeaders() {
		name, value, found := strings.Cut(header, ":")
		if !found || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) || !utf8.ValidString(value) {
			return nil, invalid(`the header %.80q must be one line, such as "Location: /next"`, header)
		}
		if name = strings.ToLower(name); slices.Contains(framingHeaders, name) || strings.HasPrefix(name, "firebreak-") {
			return nil, invalid("the header %.80q is the listener's to set", name)
		}
	}
	return proto.Marshal(r)
}

// describe gives all of a response but its body, for evidence.
func describe(r *firebreakv1.CallbackResponse) []byte {
	lines := append([]string{fmt.Sprint(cmp.Or(r.GetStatus(), http.StatusOK))}, r.GetHeaders()...)
	if delay := r.GetDelay().AsDuration(); delay > 0 {
		lines = append(lines, "delay "+delay.String())
	}
	if r.GetTxt() != "" {
		lines = append(lines, fmt.Sprintf("txt %q", r.GetTxt()))
	}
	return []byte(strings.Join(lines, "\n") + "\n")
}
