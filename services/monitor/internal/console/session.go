package console

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/token"
)

const (
	// idleTimeout ends a session that no page is open for.
	idleTimeout = time.Hour

	// A session's secret has two halves. Scripts cannot read the cookie. Every other port of the host
	// is sent it, though, so the page keeps the second half in its origin's storage, and sends it here.
	proofHeader = "Firebreak-Proof"
)

var errSignedOut = status.Error(codes.Unauthenticated, "the session has ended; sign in again")

func (c *console) secretOf(r *http.Request) string {
	cookie, err := r.Cookie(c.site.cookie("").Name)
	if err != nil {
		return ""
	}
	return cookie.Value + " " + r.Header.Get(proofHeader)
}

// presented returns the token that a sign-in has, or that its ticket stands for.
func (c *console) presented(ctx context.Context, body []byte) (token.Token, error) {
	var form struct{ Token, Ticket string }
	if err := json.Unmarshal(body, &form); err != nil {
		return token.Token{}, status.Error(codes.InvalidArgument, `a sign-in is JSON with a "token" or a "ticket"`)
	}
	if form.Ticket != "" {
		if t, ok := c.find(ctx, c.tickets, form.Ticket, true); ok {
			return t, nil
		}
		return token.Token{}, status.Error(codes.Unauthenticated, "the link has been used or has expired; `firebreak console` prints another")
	}
	if t, ok := token.Parse(strings.TrimSpace(form.Token)); ok {
		return t, nil
	}
	return token.Token{}, status.Error(codes.Unauthenticated, "that is not a token; one starts with fb_")
}

func (c *console) signIn(w http.ResponseWriter, r *http.Request, body []byte) ([]byte, error) {
	t, err := c.presented(r.Context(), body)
	if err != nil {
		return nil, err
	}
	user := &firebreakv1.GetConsoleUserResponse{}
	err = c.invoke(r.Context(), t, "", calls["GetConsoleUser"], &firebreakv1.GetConsoleUserRequest{}, user)
	if status.Code(err) == codes.PermissionDenied {
		return nil, status.Error(codes.PermissionDenied, "the console is for people: use an operator's, auditor's, admin's or platform token")
	} else if err != nil {
		return nil, err
	}
	c.endSession(r.Context(), c.secretOf(r))
	half, proof := newSecret(), newSecret()
	c.sessions.add(half+" "+proof, t)
	http.SetCookie(w, c.site.cookie(half))
	slog.Info("signed in to the console", "tenant", t.Tenant, "token", t.ID, "role", user.GetToken().GetRole(), "from", r.RemoteAddr)
	return json.Marshal(map[string]string{"proof": proof})
}

func (c *console) signOut(w http.ResponseWriter, r *http.Request, _ []byte) ([]byte, error) {
	c.endSession(r.Context(), c.secretOf(r))
	gone := c.site.cookie("")
	gone.MaxAge = -1
	http.SetCookie(w, gone)
	return []byte("{}"), nil
}
