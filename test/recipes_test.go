package test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// No host has the label that these replicas ask for, so no VM starts.
func TestAnUpdateCanKeepTemplatesWhileARegistryFails(t *testing.T) {
	t.Parallel()
	w, path := shared(t), t.TempDir()+"/e.yaml"
	registry := w.site(t, http.NotFoundHandler())
	image := "image: " + registry.addr + ":80/app"
	const file = "scope: {include: 203.0.113.0/28, exclude: [%s]}\nreplicas: [{name: a.test, %s, node_labels: {rack: none}}]"
	name := w.engagementFrom(t, file, "", "template: base")
	send := func(source string, args ...string) run {
		check(t, os.WriteFile(path, []byte(fileFrom(name, file, "203.0.113.9", source)), 0o600))
		cmd := w.access.Command(t.Context(), append(append([]string{"engagement"}, args...), "-f", path)...)
		cmd.Env = append(cmd.Env, "NO_PROXY=*")
		return w.finish(t, cmd)
	}

	contains(t, send(image, "create", "--json").stderr, `{"notice":`, "--plain-http")
	equal(t, "requests without TLS", registry.plain.Count(), 0)
	contains(t, send(image, "create", "--plain-http").stderr, "404")
	contains(t, send(image, "update", "--plain-http").stderr, "404", "--keep-images")
	asked := registry.plain.Count()
	if r := send(image, "update", "--plain-http", "--keep-images"); r.exit != 0 || strings.Contains(r.stderr, "afresh") {
		t.Errorf("keeping the templates: %+v", r)
	}
	equal(t, "requests to the registry", registry.plain.Count(), asked)
	contains(t, w.ok(t, "engagement", "show", name), "203.0.113.9", "template base")

	other := uniqueName("other")
	_, err := w.Templates.CreateTemplate(t.Context(), &firebreakv1.CreateTemplateRequest{Name: other, From: "base"})
	check(t, err)
	t.Cleanup(func() { _ = w.deleteTemplate(other) })
	contains(t, send("template: "+other, "update").stderr, "a.test starts afresh in every branch, since its template changes from base to "+other)
}
