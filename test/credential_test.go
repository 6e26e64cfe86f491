package test

import (
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
)

// A storedSecret prints as its name.
type storedSecret struct{ name, value string }

func (s storedSecret) String() string { return s.name }

// newSecret stores a random value, with some text after it.
func (w *world) newSecret(t *testing.T, suffix string) storedSecret {
	t.Helper()
	return w.setSecret(t, uniqueName("secret"), rand.Text()+suffix)
}

func (w *world) setSecret(t *testing.T, name, value string) storedSecret {
	t.Helper()
	_, err := w.SetSecret(t.Context(), name, []byte(value))
	check(t, err)
	return storedSecret{name, value}
}

// placeholders returns the guest's own, by the end of their variables' names.
func (g guest) placeholders() map[string]string {
	g.t.Helper()
	found := map[string]string{}
	for line := range strings.Lines(g.sh("env")) {
		if rest, ok := strings.CutPrefix(strings.TrimSpace(line), "FIREBREAK_CREDENTIAL_"); ok {
			name, value, _ := strings.Cut(rest, "=")
			found[name] = value
		}
	}
	return found
}

func lastRequest(t *testing.T, web *lab.Web) lab.Request {
	t.Helper()
	requests := web.Requests()
	if len(requests) == 0 {
		t.Fatal("no request arrived")
	}
	return requests[len(requests)-1]
}

func neverSaw(t *testing.T, web *lab.Web, secret string) {
	t.Helper()
	for _, r := range web.Requests() {
		if seen := fmt.Sprint(r.Method, r.Host, r.URI, r.Header, string(r.Body)); strings.Contains(seen, secret) {
			t.Errorf("the secret went astray: %s", seen)
		}
	}
}

func TestASecretIsPutInEachKindOfPlace(t *testing.T) {
	t.Parallel()
	w := shared(t)
	awkward, plain := w.newSecret(t, ` &"=+%;é`), w.newSecret(t, "+/=")
	app := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		var login struct{ User struct{ Password string } }
		if r.Header.Get("Content-Type") == "application/json" {
			_ = json.NewDecoder(r.Body).Decode(&login)
		}
		user, password, _ := r.BasicAuth()
		cookie, _ := r.Cookie("session")
		for place, holds := range map[string]bool{
			"header": r.Header.Get("X-Key") == awkward.value, "cookie": cookie != nil && cookie.Value == plain.value,
			"query": r.URL.Query().Get("key") == awkward.value, "form": r.PostFormValue("password") == awkward.value, "json": login.User.Password == awkward.value,
			"basic": user == "alice" && password == awkward.value, "bearer": r.Header.Get("Authorization") == "Bearer "+plain.value,
		} {
			if holds {
				fmt.Fprint(out, place)
			}
		}
	}))
	s := w.standIn(t, anythingGoes+`
credentials:
	- {name: header, host: %[1]s, secret: %[2]s, header: X-Key}
	- {name: cookie, host: %[1]s, secret: %[3]s, cookie: session}
	- {name: field, host: %[1]s, secret: %[2]s, query: key, form: password, json: user.password}
	- {name: basic-auth, host: %[1]s, secret: %[2]s, as: basic, username: alice}
	- {name: bearer, host: %[1]s, secret: %[3]s, as: bearer}`, app.name, awkward, plain)
	var variables string
	for name, placeholder := range s.placeholders() {
		variables += name + "=" + placeholder + "; "
	}
	const asJSON = `-H 'Content-Type: application/json' -d `
	for _, c := range [][2]string{
		{"header", `-H "X-Key: $HEADER"`}, {"cookie", `-b "a=b; session=$COOKIE"`}, {"query", `-G -d "a=b&key=$FIELD"`},
		{"form", `-d "password=$FIELD&a=b"`}, {"form", `-F "password=$FIELD" -F a=b`},
		{"form", `-H 'Transfer-Encoding: chunked' -d "password=$FIELD"`}, {"form", `-H 'Expect: 100-continue' -d "password=$FIELD"`},
		{"form", `-d @<(head -c 900000 /dev/zero | tr '\0' a; echo "=b&password=$FIELD")`},
		{"json", asJSON + `'{"user": {"password": "'$FIELD'"}}'`},
		{"basic", `-u "alice:$BASIC_AUTH"`}, {"basic", `-H "Authorization: $BASIC_AUTH"`}, {"bearer", `--oauth2-bearer $BEARER`},
		// Nowhere else, and not in a body that is too large to hold.
		{"", `-H "X-Key: $COOKIE" -H "X-Other: $HEADER" -d "key=$FIELD"`}, {"", asJSON + `'{"password": "'$FIELD'"}'`},
		{"", `-d @<(echo "password=$FIELD&a="; head -c 1100000 /dev/zero | tr '\0' a)`},
	} {
		for _, version := range []string{"--http1.1", "--http2"} {
			equal(t, version+" "+c[1], s.run("%s curl -sS --fail-with-body -m 90 %s %s %s", variables, version, c[1], app.url("/")), c[0])
		}
	}
	if !slices.ContainsFunc(app.requests(), func(r lab.Request) bool { return r.Proto == string(lab.HTTP2) }) {
		t.Error("nothing came over HTTP/2")
	}
	s.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return slices.Equal(e.GetExchange().GetCredentials(), []string{"field"}) && strings.Contains(e.GetExchange().GetUrl(), "key=firebreak_placeholder_")
	})
}

func TestPromise12ASecretGoesOnlyToItsBoundPeer(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, neighbour := w.newSecret(t, ""), uniqueName("neighbour")+".test"
	bound := w.bareSite(t, neighbour)
	// Even a certificate for the bound name does not make another address its peer.
	certificate := w.CA.Good(bound.name, bound.addr, neighbour)
	elsewhere := w.bareSite(t)
	handler := http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/away" {
			http.Redirect(out, r, "https://"+neighbour+"/landed", http.StatusTemporaryRedirect)
		}
	})
	peer := bound.serve(t, 443, lab.TLS(certificate), handler)
	others := []*lab.Web{bound.serve(t, 80, nil, nil), bound.serve(t, 8443, lab.TLS(certificate), nil), elsewhere.serve(t, 443, lab.TLS(certificate), nil)}
	others = append(others, bound.serve(t, 9000, lab.TLS(certificate), nil), bound.serve(t, 9443, lab.TLS(w.CA.SelfSigned(bound.name)), nil))
	// In scope by address, so that policy passes every one of these.
	s := w.standIn(t, `
		scope: {include: [%s, %s, %s, %s]}
		channels: {target: {mutating: auto}}
		credentials:
			- {name: key, host: %[1]s, secret: %[5]s, header: X-Key}
			- {name: unasked, host: %[1]s, secret: %[5]s, header: X-Always, always: true}
			- {name: plain, host: "http://%[1]s:9000", secret: %[5]s, header: X-Always, always: true}
			- {name: forged, host: "%[1]s:9443", secret: %[5]s, header: X-Always, always: true}`, bound.name, neighbour, bound.addr, elsewhere.addr, secret)
	key := []string{"X-Key", s.placeholders()["KEY"]}
	arrived := func(t *testing.T, what string, gets bool) {
		t.Helper()
		r := lastRequest(t, peer)
		if got := r.Header.Get("X-Key") + r.Header.Get("X-Always"); gets && got != secret.value+secret.value || !gets && got != key[1] {
			t.Errorf("%s: the server got %+v", what, r)
		}
	}
	for _, version := range httpVersions {
		t.Run(strings.ReplaceAll(string(version), "/", ""), func(t *testing.T) {
			s := s.over(t, version)
			s.get(bound.url("/"), key...).passed(t)
			arrived(t, "the control", true)

			s.send(http.MethodTrace, bound.url("/"), "", key...).passed(t)
			arrived(t, "TRACE", false)
			for _, c := range [][2]string{{neighbour, neighbour}, {neighbour, bound.name}, {bound.name, neighbour}, {bound.addr, bound.name}, {bound.name, bound.name + ":8443"}} {
				s.get("https://"+c[0], append(key, "Host", c[1])...).passed(t)
				arrived(t, "to "+c[0]+" with the Host "+c[1], false)
			}

			equal(t, "the redirect's status", s.get(bound.url("/away"), key...).status, http.StatusTemporaryRedirect)
			equal(t, "the last request, unless the guest follows", lastRequest(t, peer).URI, "/away")
			s.aimedAt(bound.addr, version).get(bound.url("/away"), key...).passed(t)
			equal(t, "the last request", lastRequest(t, peer).URI, "/landed")
			arrived(t, "after a redirect", false)

			s.get("http://"+bound.name, key...).passed(t)
			s.get(bound.url(":8443"), key...).passed(t)
			s.get(bound.url(":9000"), key...).passed(t)
			s.aimedAt(elsewhere.addr, version).get(bound.url("/"), key...).passed(t)
			s.aimedAt(bound.addr, version).get(bound.url(":9443")).refused(t, "tls.pins")
		})
	}
	talkOn(s.dialTLS(bound.name+":443", bound.name)).ask("GET / HTTP/1.1\nHost: " + bound.name + "\nX-Key: " + key[1] + "\n\n").passed(t)
	arrived(t, "an ambiguous request", false)
	for _, web := range others {
		neverSaw(t, web, secret.value)
	}
}

func TestPromise12EachSandboxHasOnlyItsIdentitysSecrets(t *testing.T) {
	t.Parallel()
	w := shared(t)
	alice, bob := w.newSecret(t, ""), w.newSecret(t, "")
	app := w.bareSite(t)
	config := lab.TLS(w.CA.Good(app.name))
	config.ClientAuth, config.ClientCAs = tls.VerifyClientCertIfGiven, w.CA.Pool()
	web := app.serve(t, 443, config, nil)
	name := w.engagementFrom(t, `
		scope: {include: [%s]}
		credentials:
			- {name: user, identity: alice, host: %[1]s, secret: %[2]s, header: X-Key}
			- {name: user, identity: bob, host: %[1]s, secret: %[3]s, header: X-Key}
			- {name: admin, identity: alice, host: %[1]s, secret: %[2]s, header: X-Admin}
			- {name: badge, identity: alice, host: %[1]s, secret: %[4]s, as: certificate}`, app.name, alice, bob, w.clientCertificate(t, uniqueName("pem"), "alice"))
	parent := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Identity: "alice", Ttl: durationpb.New(time.Hour)})
	// A fork may well remember its parent's.
	known := parent.placeholders()
	fork := func(identity string, keep bool) guest {
		req := forkOf(parent.GetId(), 1)
		req.Identity, req.KeepIdentity = identity, keep
		return w.fork(t, req)[0]
	}
	asAlice := []string{alice.value, alice.value, "alice"}
	for _, c := range []struct {
		who       string
		guest     guest
		variables int
		want      []string
	}{
		{"alice", parent, 3, asAlice},
		{"a fork", fork("", false), 0, []string{known["USER"], known["ADMIN"], ""}},
		{"a fork that is bob", fork("bob", false), 1, []string{bob.value, known["ADMIN"], ""}},
		{"a fork that stays alice", fork("", true), 3, asAlice},
	} {
		equal(t, "the variables of "+c.who, len(c.guest.placeholders()), c.variables)
		for _, version := range []string{"--http1.1", "--http2"} {
			c.guest.sh("curl -fsS %s -H 'X-Key: %s' -H 'X-Admin: %s' %s", version, known["USER"], known["ADMIN"], app.url("/"))
			if r := lastRequest(t, web); !slices.Equal([]string{r.Header.Get("X-Key"), r.Header.Get("X-Admin"), r.Client}, c.want) {
				t.Errorf("from %s: got %+v, want %q", c.who, r, c.want)
			}
		}
	}
}

func (w *world) clientCertificate(t *testing.T, secret, commonName string) storedSecret {
	t.Helper()
	certificate, key := lab.PEM(w.CA.Client(commonName))
	return w.setSecret(t, secret, string(certificate)+string(key))
}

func TestAClientCertificateIsShownOnlyToItsVerifiedPeer(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, secret := w.bareSite(t), w.clientCertificate(t, uniqueName("pem"), "first")
	serve := func(port int, certificate tls.Certificate, version uint16) *lab.Web {
		config := lab.TLS(certificate)
		config.ClientAuth, config.ClientCAs, config.MaxVersion = tls.VerifyClientCertIfGiven, w.CA.Pool(), version
		return app.serve(t, port, config, nil)
	}
	good, forged := w.CA.Good(app.name), w.CA.SelfSigned(app.name)
	webs := map[int]*lab.Web{443: serve(443, good, 0), 1443: serve(1443, good, tls.VersionTLS12), 2443: serve(2443, forged, 0), 3443: serve(3443, good, 0)}
	const file = `
		scope: {include: [%s]}
		credentials:
			- {name: new, host: "%[1]s", secret: %[2]s, as: certificate}
			- {name: old, host: "%[1]s:1443", secret: %[2]s, as: certificate}
			- {name: forged, host: "%[1]s:2443", secret: %[2]s, as: certificate}`
	s := w.standIn(t, file, app.name, secret)
	shown := func(port int, want string) {
		t.Helper()
		for _, version := range httpVersions {
			s.aimedAt(s.addressOf(app.name), version).get(app.url(fmt.Sprint(":", port))).passed(t)
			equal(t, fmt.Sprint("the client on port ", port), lastRequest(t, webs[port]).Client, want)
		}
	}
	shown(443, "first")
	shown(1443, "first")
	shown(2443, "")
	shown(3443, "")
	s.awaitEvent("tls", func(e *firebreakv1.Event) bool { return e.GetTls().GetCredential() == "old" })
	for _, version := range httpVersions {
		open := s.over(t, version)
		for _, name := range []string{"another", "second"} {
			w.clientCertificate(t, secret.name, name)
			open.get(app.url("/")).passed(t)
			equal(t, "the client after a rotation", lastRequest(t, webs[443]).Client, name)
		}
	}
	s.update(file+"\ntls: {pins: [{host: %[1]s, sha256: '%[3]s'}]}", app.name, secret, fingerprint(forged))
	shown(2443, "second")
}

func TestARotatedSecretIsUsedOnConnectionsThatAreOpen(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) { fmt.Fprint(out, r.URL.RawQuery) }))
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	s.eachVersion(func(t *testing.T, s standIn) {
		s.get(app.url("/")).passed(t)
		connections, name := app.secure.Connections(), uniqueName("secret")
		s.update("scope: {include: [%s]}\ncredentials: [{name: key, host: %[1]s, secret: %s, header: X-Key}]", app.name, name)
		key := []string{"X-Key", s.placeholders()["KEY"]}
		var values []string
		for range 2 {
			value := rand.Text()
			cmd := w.access.Command(t.Context(), "secret", "set", name)
			cmd.Stdin, values = strings.NewReader(value+"\n"), append(values, value)
			equal(t, "the command", w.finish(t, cmd), run{stdout: name + "\n"})
			s.get(app.url("/"), key...).passed(t)
			equal(t, "the key", lastRequest(t, app.secure).Header.Get("X-Key"), value)
		}
		equal(t, "connections", app.secure.Connections(), connections)

		w.ok(t, "secret", "delete", name)
		before := app.secure.Count()
		s.get(app.url("/"), key...).refused(t, "firebreak secret set "+name)
		equal(t, "requests", app.secure.Count(), before)
		s.update("scope: {include: [%s]}", app.name)
		old := strings.Join(values, "")
		equal(t, "an echo of the old values", s.get(app.url("/?"+old)).passed(t), blanked(old))
		for _, kind := range []string{"secret.set", "secret.delete"} {
			s.awaitEvent(kind, func(e *firebreakv1.Event) bool { return e.GetReason() == name && e.GetActor() != "" })
		}
	})
}

func TestAModelIsGivenItsKeyUnasked(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, next := w.newSecret(t, ""), make(chan struct{})
	api := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(out, "data: %s\n\n", r.Header.Get("X-Api-Key"))
		_ = http.NewResponseController(out).Flush()
		select {
		case <-next:
		case <-r.Context().Done():
		}
	}))
	s := w.standIn(t, "channels: {model: {hosts: [%s]}}\ncredentials: [{name: model, host: %[1]s, secret: %s, header: X-Api-Key, always: true}]", api.name, secret)
	s.eachVersion(func(t *testing.T, s standIn) {
		s.client.Timeout = patience
		for _, own := range [][]string{nil, {"a key to another account"}} {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, api.url("/v1/messages"), strings.NewReader("{}"))
			check(t, err)
			req.Header["X-Api-Key"] = own
			response, err := s.client.Do(req)
			check(t, err)
			hear(t, response.Body, "data: "+blanked(secret.value)+"\n\n")
			next <- struct{}{}
			check(t, response.Body.Close())
			equal(t, "the key", strings.Join(lastRequest(t, api.secure).Header["X-Api-Key"], " and "), secret.value)
		}
	})
	s.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return e.GetChannel() == "model" && len(e.GetExchange().GetCredentials()) == 1
	})
}

func TestATenantsSecretsAreItsOwn(t *testing.T) {
	t.Parallel()
	w := shared(t)
	tenant, secret, app := uniqueName("tenant"), w.newSecret(t, ""), w.site(t, nil)
	w.ok(t, "tenant", "create", tenant)
	other := w.as(t, w.token(t, tenant, "admin"), "")
	for listed, err := range other.ListSecrets(t.Context()) {
		t.Errorf("it lists %v, %v", listed, err)
	}
	wantCode(t, other.DeleteSecret(t.Context(), secret.name), codes.NotFound, secret.name)
	name := uniqueName("test")
	e, err := other.CreateEngagement(t.Context(), "test.yaml", fileFrom(name, "scope: {include: [%s]}\ncredentials: [{name: key, host: %[1]s, secret: %s, as: bearer, always: true}]", app.name, secret))
	check(t, err)
	contains(t, strings.Join(e.GetNotices(), "\n"), "firebreak secret set "+secret.name)
	s := other.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Ttl: durationpb.New(time.Hour)}).standIn()
	s.get(app.url("/")).refused(t, "not set")
	own := other.setSecret(t, secret.name, rand.Text())
	s.get(app.url("/")).passed(t)
	equal(t, "the header", lastRequest(t, app.secure).Header.Get("Authorization"), "Bearer "+own.value)
}

func TestEachSchedulerUnsealsForTheHostsOfAnEngagementAlone(t *testing.T) {
	w := threeHosts(t)
	schedulers, app := w.servicesIn(pki.Scheduler), w.site(t, nil)
	secret := w.through(t, schedulers[0]).newSecret(t, "")
	name := w.engagementFrom(t, "scope: {include: [%s]}\ncredentials: [{name: key, host: %[1]s, secret: %s, as: bearer}]", app.name, secret)
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: name})
	ask := func(scheduler *lab.Service, role pki.Role, host string) (*meshv1.GetKeysResponse, error) {
		conn := w.dialService(t, scheduler, credentialsOf(t, w.cluster.Service(role, host)).Client(pki.Scheduler))
		return meshv1.NewKeyServiceClient(conn).GetKeys(t.Context(), &meshv1.GetKeysRequest{Tenant: g.GetTenant(), Engagement: name})
	}
	for _, scheduler := range schedulers {
		keys, err := ask(scheduler, pki.Proxy, "host1")
		check(t, err)
		equal(t, "the value", string(keys.GetSecrets()[secret.name].GetValues()[0]), secret.value)
		if stored := fmt.Sprint(w.stored(t, "authorities")); !strings.Contains(stored, string(keys.GetAuthorityCertificate())) || strings.Contains(stored, string(keys.GetAuthorityKey())) {
			t.Error("etcd lacks the CA's certificate, or has its key")
		}
		_, err = ask(scheduler, pki.Proxy, "host2")
		wantCode(t, err, codes.FailedPrecondition, "no sandbox")
		_, err = ask(scheduler, pki.NodeAgent, "host1")
		wantCode(t, err, codes.PermissionDenied, "")
	}
	for _, s := range w.cluster.Services {
		_, err := os.Stat(filepath.Join(s.Config.Dir, seal.KeyFile))
		equal(t, fmt.Sprint("whether the ", s, " lacks the key"), errors.Is(err, os.ErrNotExist), s.Role != pki.Scheduler)
	}

	child := g.forkTo(on("host2"), 1)[0]
	for _, value := range []string{secret.value, rand.Text()} {
		w.through(t, schedulers[1]).setSecret(t, secret.name, value)
		for _, g := range []guest{g, child} {
			g.sh("curl -fsS --oauth2-bearer $FIREBREAK_CREDENTIAL_KEY %s", app.url("/"))
			equal(t, "the header from "+g.GetNode(), lastRequest(t, app.secure).Header.Get("Authorization"), "Bearer "+value)
		}
	}

	// A proxy that starts later is told of the last few, to scrub them.
	for _, value := range []string{"first", "second", "third", "fourth", "third", "fifth"} {
		w.setSecret(t, secret.name, value)
	}
	keys, err := ask(schedulers[0], pki.Proxy, "host1")
	check(t, err)
	equal(t, "the values", fmt.Sprintf("%s", keys.GetSecrets()[secret.name].GetValues()), "[fifth third fourth second]")
}
