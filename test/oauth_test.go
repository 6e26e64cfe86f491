package test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// A tokenIssuer serves OAuth at /token. Any other path wants the latest token, and echoes them all.
type tokenIssuer struct {
	secret storedSecret

	mu      sync.Mutex
	life    int
	tokens  []string
	revoked bool
}

func (i *tokenIssuer) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	i.mu.Lock()
	defer i.mu.Unlock()
	id, escaped, _ := r.BasicAuth()
	secret, _ := url.QueryUnescape(escaped)
	out.Header().Set("Content-Type", "application/json")
	switch {
	case r.URL.Path != "/token":
		if i.revoked || len(i.tokens) == 0 || r.Header.Get("Authorization") != "Bearer "+i.tokens[len(i.tokens)-1] {
			out.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(out, strings.Join(i.tokens, ""))
	case id != "scanner" || secret != i.secret.value || r.PostFormValue("grant_type") != "client_credentials":
		out.WriteHeader(http.StatusUnauthorized)
		fmt.Fprintf(out, `{"error": "invalid_client", "error_description": "%s"}`, strings.ToLower(escaped+r.PostFormValue("client_secret")))
	default:
		i.tokens, i.revoked = append(i.tokens, rand.Text()), false
		fmt.Fprintf(out, `{"access_token": %q, "token_type": "bearer", "expires_in": %d}`, i.tokens[len(i.tokens)-1], i.life)
	}
}

// issued returns the tokens so far, after any change.
func (i *tokenIssuer) issued(changes ...func()) []string {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, change := range changes {
		change()
	}
	return slices.Clone(i.tokens)
}

const oauthFile = `
	scope: {include: [%s]}
	channels: {dependency: {hosts: [%s]}}
	credentials:
		- name: api
		  host: %[1]s
		  secret: %[3]s
		  always: true
		  oauth: {token_url: "%[4]s", client_id: scanner, scopes: [read, write], audience: shop}`

func TestTheProxyGetsAndRefreshesOAuthTokens(t *testing.T) {
	t.Parallel()
	w := shared(t)
	issuer := &tokenIssuer{secret: w.newSecret(t, "+/ &"), life: 3600}
	api, login := w.site(t, issuer), w.site(t, issuer)
	s := w.standIn(t, oauthFile, api.name, login.name, issuer.secret, login.url("/token"))
	var answers []<-chan answer
	for i := range 16 {
		answers = append(answers, s.over(t, httpVersions[i%2]).begin(http.MethodGet, api.url("/"), ""))
	}
	for _, a := range answers {
		equal(t, "the echo", (<-a).passed(t), blanked(issuer.issued()[0]))
	}
	equal(t, "requests for a token", login.secure.Count(), 1)
	contains(t, string(lastRequest(t, login.secure).Body), "scope=read+write", "audience=shop")
	equal(t, "an echo from the issuer", s.get(login.url("/")).body, blanked(issuer.issued()[0]))
	s.awaitEvent("credential.token", func(e *firebreakv1.Event) bool {
		return e.GetVerdict() == "allow" && e.GetChannel() == "dependency" && e.GetDestination() == login.addr+":443" && e.GetExchange().GetStatus() == http.StatusOK
	})

	s.eachVersion(func(t *testing.T, s standIn) {
		before := issuer.issued(func() { issuer.revoked = true })
		equal(t, "the status with a revoked token", s.get(api.url("/")).status, http.StatusUnauthorized)
		equal(t, "the echo", strings.Trim(s.get(api.url("/")).passed(t), "*"), "")
		equal(t, "tokens", len(issuer.issued()), len(before)+1)
	})

	// A scan's many refusals do not each cost a token.
	const refusals = 40
	for range refusals {
		issuer.issued(func() { issuer.revoked = true })
		s.get(api.url("/"))
	}
	if n := len(issuer.issued()); n > refusals/2 {
		t.Errorf("%d tokens were fetched", n)
	}

	// A new secret means a new token, and that one soon ends. No 401 prompts the next.
	rotated := w.setSecret(t, issuer.secret.name, rand.Text())
	before := issuer.issued(func() { issuer.secret, issuer.life = rotated, 1 })
	eventually(t, func() error {
		if s.get(api.url("/")).passed(t); len(issuer.issued()) < len(before)+2 {
			return errors.New("the token was not refreshed")
		}
		return nil
	})
	neverSaw(t, api.secure, rotated.value)

	wrong := w.setSecret(t, rotated.name, rand.Text())
	a := s.get(api.url("/"))
	if a.refused(t, "401, invalid_client"); strings.Contains(strings.ToUpper(a.String()+a.body), wrong.value) {
		t.Errorf("the refusal has the secret: %v", a)
	}
}

func TestPromise12AClientSecretGoesOnlyToItsVerifiedTokenEndpoint(t *testing.T) {
	t.Parallel()
	w := shared(t)
	issuer := &tokenIssuer{secret: w.newSecret(t, ""), life: 3600}
	api, login, decoy := w.site(t, issuer), w.bareSite(t), w.site(t, issuer)
	forged := w.CA.SelfSigned(login.name)
	impostor := login.serve(t, 443, lab.TLS(forged), issuer)
	s := w.standIn(t, oauthFile, api.name, login.name, issuer.secret, login.url("/token"))
	s.get(api.url("/")).refused(t, "tls.pins")
	equal(t, "requests behind a bad certificate", impostor.Count(), 0)

	s.update(oauthFile, api.name, login.name, issuer.secret, decoy.url("/token"))
	s.get(api.url("/")).refused(t, "not in scope")
	if slices.Contains(w.Resolver.Asked(), decoy.name+".") {
		t.Error("a name outside scope was resolved")
	}
	excluding := strings.Replace(oauthFile, "[%s]}", "[%s], exclude: ["+decoy.addr+"]}", 1)
	s.update(excluding, api.name, decoy.name, issuer.secret, decoy.url("/token?again"))
	s.get(api.url("/")).refused(t, "excluded")
	untouched(t, decoy.Node)

	mover := w.site(t, http.RedirectHandler(decoy.url("/token"), http.StatusTemporaryRedirect))
	s.update(oauthFile, api.name, mover.name+", "+decoy.name, issuer.secret, mover.url("/token"))
	s.get(api.url("/")).refused(t, "307")
	untouched(t, decoy.Node)
	for _, r := range mover.requests() {
		equal(t, "the host asked for", r.Host, mover.name)
	}
	equal(t, "requests to the API", api.secure.Count(), 0)

	s.update(oauthFile, api.name, decoy.name, issuer.secret, decoy.url("/token"))
	s.get(api.url("/")).passed(t)
	s.update(oauthFile+"\ntls: {pins: [{host: %[2]s, sha256: '%[5]s'}]}", api.name, login.name, issuer.secret, login.url("/token"), fingerprint(forged))
	s.get(api.url("/")).passed(t)
	equal(t, "requests once it is pinned", impostor.Count(), 1)
}
