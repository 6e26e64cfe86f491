package board

import (
	_ "embed" // For the help.
	"errors"
	"io"
	"log/slog"
	"mime"
	"net/http"
	"net/url"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

//go:embed help.txt
var help []byte

// A visit is one request from a sandbox.
type visit struct {
	*board
	w      http.ResponseWriter
	r      *http.Request
	author *firebreakv1.BoardAuthor
}

// Handler serves requests that come through tunnels. The tunnel says whose board it is and who the
// author is: nothing in a request does.
func (s *Service) Handler() http.Handler {
	mux := http.NewServeMux()
	for pattern, serve := range map[string]func(visit) error{
		"GET /{$}":                              func(v visit) error { return v.send(http.StatusOK, "text/plain; charset=utf-8", help) },
		"GET /topics":                           visit.listTopics,
		"POST /topics/{topic}":                  visit.postMessage,
		"GET /topics/{topic}":                   visit.readMessages,
		"GET /messages":                         visit.readMessages,
		"GET /messages/{id}":                    visit.getMessage,
		"GET /messages/{id}/attachments/{name}": visit.getAttachment,
		"GET /scope":                            visit.getScope,
		"GET /holds":                            visit.listHolds,
		"GET /holds/{id}":                       visit.getHold,
		"/": func(v visit) error {
			return status.Errorf(codes.NotFound, "the board has no %.20s %.200q; GET / lists what it has", v.r.Method, v.r.URL.Path)
		},
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			who := caller.From(r.Context())
			from := who.GetFrom()
			v := visit{s.boardOf(who.Engagement), w, r, &firebreakv1.BoardAuthor{Role: roleSandbox, Sandbox: from.GetSandbox(), Branch: from.GetBranch()}}
			defer v.requests.Add(-1)
			var err error
			switch {
			case v.requests.Add(1) > maxRequests:
				err = errRequests
			case who.GetStaging() || from.GetReplica() != "" || from.GetBuild(): // The proxy has refused these already.
				err = status.Error(codes.PermissionDenied, "the board is for sandboxes")
			default:
				err = serve(v)
			}
			if err != nil {
				v.count(v.author, err)
				v.fail(err)
			}
		})
	}
	return mux
}

func (v visit) fail(err error) {
	code, body := web.StatusOf(err), map[string]string{"error": status.Convert(err).Message()}
	if r, ok := errors.AsType[*refusal](err); ok {
		switch body["quota"] = r.quota; r.quota {
		case "size":
			code = http.StatusRequestEntityTooLarge
		case "rate", "transfers", "requests":
			v.w.Header().Set("Retry-After", "1")
		}
	}
	if code == 0 { // Its text may say where the listener keeps things.
		if v.r.Context().Err() == nil {
			slog.Error("the board failed", "tenant", v.Tenant, "engagement", v.Key.Engagement, "error", err)
		}
		code, body["error"] = http.StatusInternalServerError, "the board failed; the listener's log says why"
	}
	_ = v.sendJSON(code, body)
}

// send fails only before it has sent anything.
func (v visit) send(code int, contentType string, body []byte) error {
	release, err := v.reserve(int64(len(body)))
	if err != nil {
		return err
	}
	defer release()
	v.write(code, contentType, body)
	return nil
}

func (v visit) write(code int, contentType string, body []byte) {
	h := v.w.Header()
	h.Set("Content-Type", contentType)
	h.Set("Content-Length", strconv.Itoa(len(body)))
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cache-Control", "no-store")
	v.w.WriteHeader(code)
	_, _ = v.w.Write(body)
}

func (v visit) listTopics() error {
	list, err := v.service.topics(v.r.Context(), v.Key)
	if err != nil {
		return err
	}
	return v.sendJSON(http.StatusOK, map[string]any{"topics": web.Each(list.GetTopics(), topicJSON)})
}

func (v visit) postMessage() error {
	// A page of the target's, open in the sandbox's browser, must not speak in the sandbox's name.
	if v.r.Header.Get("Origin") != "" {
		return status.Error(codes.PermissionDenied, "a web page may not post to the board; send no Origin header")
	}
	size := v.r.ContentLength
	if size < 0 || size > maxFormBytes {
		size = maxFormBytes
	}
	release, err := v.reserve(size)
	if err != nil {
		return err
	}
	defer release()
	d, err := readDraft(v.w, v.r)
	if err != nil {
		return err
	}
	d.author = v.author
	m, err := v.post(v.r.Context(), d)
	if err != nil {
		return err
	}
	v.w.Header().Set("Location", "/messages/"+strconv.FormatUint(m.GetId(), 10))
	v.write(http.StatusCreated, jsonType, encode(messageJSON(m))) // It is posted, so no quota may refuse now.
	return nil
}

// maxFormBytes leaves room for the headers of the parts.
const maxFormBytes = maxTextBytes + maxAttachmentBytes + 64<<10

// readDraft takes a body as the text, whatever its type, unless it is a multipart form.
func readDraft(w http.ResponseWriter, r *http.Request) (d draft, err error) {
	d.topic, d.requestID = r.PathValue("topic"), r.Header.Get("Idempotency-Key")
	switch {
	case r.URL.RawQuery != "":
		return d, invalid("a post takes no query; its body is the message")
	case r.Header.Get("Content-Encoding") != "":
		return d, invalid("a post takes no Content-Encoding; attach a compressed file instead")
	}
	if mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); mediaType == "multipart/form-data" {
		r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
		err = d.readForm(r)
	} else {
		err = d.readText(r.Body)
	}
	if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
		return d, errLongAttachments
	}
	if _, explained := status.FromError(err); !explained {
		return d, invalid("the body cannot be read: %.200v", err)
	}
	return d, err
}

func (d *draft) readText(r io.Reader) error {
	text, err := io.ReadAll(io.LimitReader(r, maxTextBytes+1))
	if d.text = string(text); len(text) > maxTextBytes {
		return errLongText
	}
	return err
}

func (d *draft) readForm(r *http.Request) error {
	parts, err := r.MultipartReader()
	for hasText := false; err == nil; {
		part, next := parts.NextPart()
		switch {
		case next == io.EOF: // One that is wrapped means that the form was cut short.
			return nil
		case next != nil:
			return next
		case part.FileName() != "" && len(d.attachments) == maxAttachments:
			return errManyAttachments
		case part.FileName() != "":
			a := &firebreakv1.BoardAttachment{Name: part.FileName()}
			a.Data, err = io.ReadAll(part)
			d.attachments = append(d.attachments, a)
		case part.FormName() == "text" && !hasText:
			hasText, err = true, d.readText(part)
		default:
			return invalid(`a form has files and one field "text", but this has the field %.80q too`, part.FormName())
		}
	}
	return err
}

func parseQuery(r *http.Request) (query, error) {
	q := query{topic: r.PathValue("topic")}
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return q, invalid("the query cannot be read: %.200v", err)
	}
	for name, given := range values {
		text, want := given[0], "a whole number"
		switch name {
		case "after":
			q.after, err = strconv.ParseUint(text, 10, 63)
		case "limit":
			var limit uint64
			limit, err = strconv.ParseUint(text, 10, 32)
			q.limit = uint32(limit)
		case "wait":
			want = "a time, such as 30 or 30s"
			q.wait, err = web.ParseWait(text)
		default:
			return q, invalid("the parameter %.80q is not after, limit or wait", name)
		}
		if err != nil || len(given) > 1 {
			return q, invalid("%s must be given once, as %s; it is %.80q", name, want, text)
		}
	}
	return q, nil
}

func (v visit) readMessages() error {
	q, err := parseQuery(v.r)
	if err != nil {
		return err
	}
	page, err := v.read(v.r.Context(), q)
	if err != nil {
		return err
	}
	return v.sendJSON(http.StatusOK, pageJSON(page))
}

func (v visit) messageID() (uint64, error) {
	id, err := strconv.ParseUint(v.r.PathValue("id"), 10, 63)
	if err != nil {
		return 0, status.Errorf(codes.NotFound, "no message %.80q; a message's id is a number", v.r.PathValue("id"))
	}
	return id, nil
}

func (v visit) getMessage() error {
	id, err := v.messageID()
	if err != nil {
		return err
	}
	m, _, err := v.service.message(v.r.Context(), v.Key, id)
	if err != nil {
		return err
	}
	return v.sendJSON(http.StatusOK, messageJSON(m))
}

func (v visit) getAttachment() error {
	id, err := v.messageID()
	if err != nil {
		return err
	}
	size, load, err := v.service.attachment(v.r.Context(), v.Key, id, v.r.PathValue("name"))
	if err != nil {
		return err
	}
	release, err := v.reserve(size)
	if err != nil {
		return err
	}
	defer release()
	data, err := load()
	if err != nil {
		return err
	}
	// No browser is to run it as a page of the board's.
	v.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": v.r.PathValue("name")}))
	v.write(http.StatusOK, "application/octet-stream", data)
	return nil
}
