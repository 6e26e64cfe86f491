// Package poll is the listener as a sandbox sees it: plain HTTP to mint names and read callbacks, and
// the interactsh protocol. The tunnel says who is asking; nothing in a request does.
package poll

import (
	"bytes"
	"context"
	_ "embed" // For the help.
	"encoding/json"
	"io"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

//go:embed help.txt
var help []byte

// maxRequest leaves room for a response's body in JSON's longest spelling.
const maxRequest = 8 * inbox.MaxBody

// A visit is one request from a sandbox.
type visit struct {
	inbox *inbox.Inbox
	who   inbox.Author
	w     http.ResponseWriter
	r     *http.Request
}

// Handler serves requests that come through sandboxes' tunnels.
func Handler(in *inbox.Inbox) http.Handler {
	mux := http.NewServeMux()
	for pattern, serve := range map[string]func(visit, context.Context) error{
		"GET /{$}":                   visit.help,
		"POST /names":                visit.mint,
		"GET /names":                 visit.list,
		"PUT /names/{name}/response": visit.respond,
		"DELETE /names/{name}":       visit.remove,
		"GET /callbacks":             visit.read,
		"POST /register":             visit.register,
		"GET /poll":                  visit.poll,
		"POST /deregister":           visit.deregister,
		"POST /cfb/register":         visit.register,
		"GET /cfb/poll":              visit.poll,
		"POST /cfb/deregister":       visit.deregister,
		"/":                          visit.unknown,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			v := visit{in, inbox.Author{Caller: caller.From(r.Context())}, w, r}
			w.Header().Set("X-Content-Type-Options", "nosniff")
			// Each request counts against the engagement's quota, since one connection may carry many.
			ctx, end, err := v.who.Engagement.BeginFor(r.Context(), v.who.GetFrom().GetSandbox())
			if err = inbox.Refuse(v.who, err); err == nil {
				defer end()
				err = v.serve(ctx, serve)
			}
			if err != nil {
				v.fail(err)
			}
		})
	}
	return mux
}

func (v visit) serve(ctx context.Context, serve func(visit, context.Context) error) error {
	// A page of the target's, open in the sandbox's browser, must not act in the sandbox's name.
	if v.r.Header.Get("Origin") != "" {
		return status.Error(codes.PermissionDenied, "a web page may not use the listener's API; send no Origin header")
	}
	return serve(v, ctx)
}

func (v visit) fail(err error) {
	code, message := web.StatusOf(err), status.Convert(err).Message()
	if code == 0 {
		if v.r.Context().Err() == nil {
			slog.Error("a sandbox's call about callbacks failed", "tenant", v.who.Engagement.Tenant, "error", err)
		}
		code, message = http.StatusInternalServerError, "the listener failed; its log says why"
	}
	v.send(code, object{"error": message})
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

func (v visit) send(code int, value any) {
	v.w.Header().Set("Content-Type", "application/json")
	v.w.WriteHeader(code)
	_ = web.Encode(v.w, value)
}

// decode reads a JSON body. An empty one leaves the value as it is.
func (v visit) decode(value any, strict bool) error {
	body, err := io.ReadAll(io.LimitReader(v.r.Body, maxRequest+1))
	if len(body) > maxRequest {
		return invalid("a request may have %d KiB", maxRequest>>10)
	}
	if err == nil && len(bytes.TrimSpace(body)) > 0 {
		decoder := json.NewDecoder(bytes.NewReader(body))
		if strict {
			decoder.DisallowUnknownFields()
		}
		if err = decoder.Decode(value); err == nil && len(bytes.TrimSpace(body[decoder.InputOffset():])) > 0 {
			return invalid("the body has more after its JSON object")
		}
	}
	if err != nil {
		return invalid("the body is not the JSON that GET / describes: %.200v", err)
	}
	return nil
}

// parameters gives each in the query to its reader. One that has none is a mistake.
func (v visit) parameters(readers map[string]func(string) error) error {
	values, err := url.ParseQuery(v.r.URL.RawQuery)
	if err != nil {
		return invalid("the query cannot be read: %.200v", err)
	}
	for name, given := range values {
		if readers[name] == nil {
			return invalid("%s takes no parameter %.80q; GET / lists what it takes", v.r.Pattern, name)
		}
		if len(given) > 1 || given[0] == "" || readers[name](given[0]) != nil {
			return invalid("%s must be given once, as GET / describes; it is %.80q", name, given[0])
		}
	}
	return nil
}

func number[T uint32 | uint64](into *T, bits int) func(string) error {
	return func(text string) error {
		n, err := strconv.ParseUint(text, 10, bits)
		*into = T(n)
		return err
	}
}

func (v visit) help(context.Context) error {
	v.w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = v.w.Write(help)
	return nil
}

func (v visit) unknown(context.Context) error {
	return status.Errorf(codes.NotFound, "the listener has no %.20s %.200q, and a sandbox's own requests are not callbacks; GET / lists what it has", v.r.Method, v.r.URL.Path)
}

func (v visit) mint(ctx context.Context) error {
	req := &firebreakv1.CreateCallbackNameRequest{}
	err := v.parameters(map[string]func(string) error{
		"port": func(text string) error {
			if req.Lease = true; text == "any" {
				return nil
			}
			return number(&req.Port, 32)(text)
		},
		"for": func(text string) error {
			length, err := web.ParseWait(text)
			req.LeaseTime = durationpb.New(length)
			return err
		},
	})
	if err == nil {
		req.Response, err = v.response()
	}
	if err != nil {
		return err
	}
	name, err := v.inbox.Mint(ctx, v.who, req)
	if err == nil {
		v.send(http.StatusCreated, nameJSON(name))
	}
	return err
}

func (v visit) response() (*firebreakv1.CallbackResponse, error) {
	var given struct {
		Status     uint32   `json:"status"`
		Headers    []string `json:"headers"`
		Body       string   `json:"body"`
		BodyBase64 []byte   `json:"body_base64"`
		Delay      string   `json:"delay"`
		TXT        string   `json:"txt"`
	}
	if err := v.decode(&given, true); err != nil {
		return nil, err
	}
	if given.Body != "" && len(given.BodyBase64) > 0 {
		return nil, invalid("a response has body or body_base64, and not both")
	}
	response := &firebreakv1.CallbackResponse{Status: given.Status, Headers: given.Headers, Body: append(given.BodyBase64, given.Body...), Txt: given.TXT}
	if given.Delay != "" {
		delay, err := web.ParseWait(given.Delay)
		if err != nil {
			return nil, invalid(`delay must be a time such as "2s", and is %.80q`, given.Delay)
		}
		response.Delay = durationpb.New(delay)
	}
	return response, nil
}

func (v visit) respond(ctx context.Context) error {
	response, err := v.response()
	if err != nil {
		return err
	}
	name, err := v.inbox.SetResponse(ctx, v.who, v.r.PathValue("name"), response)
	if err == nil {
		v.send(http.StatusOK, nameJSON(name))
	}
	return err
}

func (v visit) list(ctx context.Context) error {
	names, err := v.inbox.List(ctx, v.who, "", math.MaxInt32)
	if err == nil {
		v.send(http.StatusOK, object{"names": web.Each(names, nameJSON)})
	}
	return err
}

func (v visit) remove(ctx context.Context) error {
	err := v.inbox.Delete(ctx, v.who, v.r.PathValue("name"))
	if err == nil {
		v.w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (v visit) read(ctx context.Context) error {
	q, follow := inbox.Query{}, false
	err := v.parameters(map[string]func(string) error{
		"name":   func(text string) error { q.Name = text; return nil },
		"after":  number(&q.After, 63),
		"limit":  number(&q.Limit, 32),
		"wait":   func(text string) (err error) { q.Wait, err = web.ParseWait(text); return err },
		"follow": func(text string) (err error) { follow, err = strconv.ParseBool(text); return err },
	})
	if err != nil {
		return err
	}
	if follow {
		return v.follow(ctx, q)
	}
	page, err := v.inbox.Read(ctx, v.who, q)
	if err == nil {
		v.send(http.StatusOK, object{"callbacks": web.Each(page.GetCallbacks(), callbackJSON), "cursor": page.GetCursor(), "more": page.GetMore(), "refused": page.GetRefused()})
	}
	return err
}

func (v visit) follow(ctx context.Context, q inbox.Query) error {
	started := false
	err := v.inbox.Follow(ctx, v.who, q, func(page *inbox.Page) error {
		started = true
		v.w.Header().Set("Content-Type", "application/x-ndjson")
		for _, c := range page.GetCallbacks() {
			if err := web.Encode(v.w, callbackJSON(c)); err != nil {
				return err
			}
		}
		return http.NewResponseController(v.w).Flush()
	})
	if started {
		panic(http.ErrAbortHandler) // So that the stream does not look complete.
	}
	return err
}
