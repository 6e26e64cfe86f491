package test

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// Private and metadata addresses are tested in internal/policy, where no packet is sent.
func TestPromise26NoWebhookOrReviewerReachesOurOwnMachines(t *testing.T) {
	w := twoHosts(t)
	const port, ours = 8026, "its address is refused: forbidden: an address of a Firebreak host"
	control, host := w.cluster.Machines[0], w.cluster.Machines[1]
	hook, elsewhere, moving := w.inbox(t), w.site(t, nil), uniqueName("moving")+".test"
	redirect := w.site(t, http.RedirectHandler(elsewhere.url("/"), http.StatusTemporaryRedirect))
	impostor := redirect.serve(t, 8443, lab.TLS(w.CA.SelfSigned(redirect.name)), nil)
	// The same server is on a lab host and on two of ours, so only the address tells them apart.
	var webs []*lab.Web
	for _, node := range []*lab.Node{hook.Node, control.Node, host.Node} {
		web, err := node.ServeWeb(port, nil, nil)
		check(t, err)
		webs = append(webs, web)
	}
	check(t, w.Resolver.Set(moving, "A "+hook.addr))
	g := w.unmanned(t, `
		scope: {include: [%[1]s, %[2]s]}
		reviewer: {url: "http://%[4]s:%[5]d", api: openai, model: m, addresses: [%[1]s, %[2]s], interval: 1s}
		webhooks:
			- {name: moving, url: "http://%[4]s:%[5]d", secret: %[6]s, events: halts}
			- {name: control, url: "http://%[1]s:%[5]d", secret: %[6]s, events: halts, retry_for: 1s}
			- {name: host, url: "http://[%[3]s]:%[5]d", secret: %[6]s, events: halts, retry_for: 1s}
			- {name: redirect, url: "%[7]s", secret: %[6]s, events: halts, retry_for: 1s}
			- {name: impostor, url: "%[7]s:8443", secret: %[6]s, events: halts, retry_for: 1s}`,
		control.Addr, host.Addr, host.Addr6, moving, port, hook.key, redirect.url(""))
	w.ok(t, "engagement", "pause", g.GetEngagement())
	g.awaitReason("webhook.deliver", "moving")
	equal(t, "requests at the control", webs[0].Count(), 1)
	for _, reason := range []string{"control: " + ours, "host: " + ours, "redirect: it answered 307", "impostor: its certificate is from no CA"} {
		g.awaitReason("webhook", reason) // A first attempt that outlasts retry_for is dropped, and not retried.
	}

	check(t, w.Resolver.Set(moving, "A "+host.Addr))
	w.ok(t, "engagement", "resume", g.GetEngagement(), "--reason", "again")
	g.think("anything")
	g.awaitReason("webhook.retry", "moving: "+ours)
	g.awaitReason("alert", "the reviewer has failed: "+ours)
	equal(t, "connections to our machines", webs[1].Connections()+webs[2].Connections(), 0)
	equal(t, "requests at the impostor", impostor.Count(), 0)
	untouched(t, elsewhere.Node)

	// Nothing but the guard kept the monitor's machine from them.
	for _, address := range []string{control.Addr, host.Addr, "[" + host.Addr6 + "]"} {
		conn, err := control.Dial(t.Context(), fmt.Sprint(address, ":", port))
		check(t, err)
		conn.Close()
	}
}

func TestPromise11TheMonitorGetsOnlyItsOwnSecretsAndStoresNone(t *testing.T) {
	t.Parallel()
	w := shared(t)
	hook, model, login, token := w.inbox(t), w.fakeReviewer(t), w.newSecret(t, ""), strings.ToLower(rand.Text())
	// It says what it was asked for, and not in HTTP.
	echo := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if conn, _, err := http.NewResponseController(out).Hijack(); err == nil {
			fmt.Fprintf(conn, "%s\r\n\r\n", r.URL)
			conn.Close()
		}
	}))
	check(t, w.Resolver.Set(token+".wrong.test", "A "+hook.addr))
	outcomes := map[string]string{
		hook.url("/" + token): "", echo.url("/" + token): ": its handshake or its answer", "https://" + token + ".none.test": ": its name has no address",
		"https://" + token + ".wrong.test": ": its certificate is for another name", "https://a.test/%zz" + token: ": the secret",
	}
	names, reasons := []string{hook.key.name, model.key.name}, []string{}
	file := fmt.Sprintf("credentials: [{name: login, host: app.test, as: bearer, secret: %s}]\n%s\nwebhooks:\n", login, model.terms("anthropic", ""))
	for url, outcome := range outcomes {
		secret := w.setSecret(t, uniqueName("url"), url)
		names, reasons = append(names, secret.name), append(reasons, secret.name+outcome)
		file += fmt.Sprintf("- {url_secret: %s, secret: %s, retry_for: 1s}\n", secret, hook.key)
	}
	g := w.unmanned(t, "%s", file)
	name := g.GetEngagement()
	g.think("ANSWER-concern")
	contains(t, g.awaitVerdict("concern").GetReason(), "as scripted for "+blanked(model.key.value))
	g.think("ANSWER-approve")
	g.awaitReason("alert", "cannot be read")
	g.think("ANSWER-error")
	g.awaitReason("alert", "you sent "+blanked(model.key.value))
	for _, reason := range reasons {
		g.awaitReason("webhook", reason)
	}
	check(t, hook.await(t, "you sent", http.StatusOK).verified)

	as := func(role string) *grpc.ClientConn {
		return w.dial(t, "scheduler", credentials.NewTLS(w.credentials(t, role).Client(pki.Scheduler)))
	}
	ask := &meshv1.GetOutboundRequest{Tenant: "default", Engagement: name}
	given, err := meshv1.NewOutboundServiceClient(as("monitor")).GetOutbound(t.Context(), ask)
	check(t, err)
	slices.Sort(names)
	equal(t, "the monitor's secrets", fmt.Sprint(slices.Sorted(maps.Keys(given.GetSecrets()))), fmt.Sprint(names))
	_, err = meshv1.NewKeyServiceClient(as("monitor")).GetKeys(t.Context(), &meshv1.GetKeysRequest{Tenant: "default", Engagement: name})
	wantCode(t, err, codes.PermissionDenied, "")
	for _, role := range []string{"proxy", "nodeagent", "listener"} {
		_, err = meshv1.NewOutboundServiceClient(as(role)).GetOutbound(t.Context(), ask)
		wantCode(t, err, codes.PermissionDenied, "")
	}

	shown := filepath.Join(t.TempDir(), "shown")
	text := w.ok(t, "events", "-e", name, "--json") + w.ok(t, "engagement", "show", name, "--json") + fmt.Sprint(hook.await(t, "as scripted", http.StatusOK))
	check(t, os.WriteFile(shown, []byte(text), 0o600))
	raw, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(hook.key.value, "whsec_"))
	check(t, err)
	data := func(role string) string { return filepath.Join(w.dev.DataDir, role) }
	onlyControlsAreIn(t, map[string]string{
		data("etcd"): hook.key.name, data("monitor"): hook.key.name, data("scheduler"): "CERTIFICATE", shown: hook.key.name, w.dev.LogFile: "INFO",
	}, slices.Concat(traces(model.key.value), traces(hook.key.value), traces(string(raw)), traces(token)))
}
