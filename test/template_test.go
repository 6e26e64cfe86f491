package test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// replicasTemplate gives the base image a name such as `engagement create` gives, which spares a build.
func (w *world) replicasTemplate(t *testing.T) string {
	t.Helper()
	name := fmt.Sprintf("img-%032x", names.Add(1))
	_, err := w.Templates.CreateTemplate(t.Context(), &firebreakv1.CreateTemplateRequest{Name: name})
	check(t, err)
	t.Cleanup(func() { _ = w.deleteTemplate(name) })
	return name
}

func TestNoAgentSeesOrStartsWhatWasBuiltForReplicas(t *testing.T) {
	w := shared(t)
	own, hidden, plain := w.engagement(t), w.replicasTemplate(t), uniqueName("img")
	w.ok(t, "template", "create", plain)
	t.Cleanup(func() { _ = w.deleteTemplate(plain) })
	agent := w.as(t, w.token(t, "default", "agent", "-e", own), "")
	auditor := w.as(t, w.token(t, "default", "auditor"), "")

	_, err := agent.GetTemplate(t.Context(), hidden)
	wantCode(t, err, codes.NotFound, fmt.Sprintf("no template %q", hidden))
	_, err = agent.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: own, Template: hidden})
	wantCode(t, err, codes.NotFound, fmt.Sprintf("no template %q", hidden))
	for who, sees := range map[*world]bool{agent: false, auditor: true} {
		list, err := who.Templates.ListTemplates(t.Context(), &firebreakv1.ListTemplatesRequest{PageSize: 1000})
		check(t, err)
		contains(t, list.String(), plain)
		equal(t, "listed", strings.Contains(list.String(), hidden), sees)
	}
}

func TestWhatWasBuiltForReplicasGoesWithItsLastEngagement(t *testing.T) {
	w := shared(t)
	old, both, next, kept := w.replicasTemplate(t), w.replicasTemplate(t), w.replicasTemplate(t), uniqueName("kept")
	w.ok(t, "template", "create", kept)
	t.Cleanup(func() { _ = w.deleteTemplate(kept) })
	left := func() (found []bool) {
		for _, name := range []string{old, both, next, kept} {
			_, err := w.GetTemplate(t.Context(), name)
			found = append(found, err == nil)
		}
		return found
	}
	// No host has that label, so no VM starts.
	const file = `
		replicas:
			- {name: a.test, template: %s, node_labels: {name: none}}
			- {name: b.test, template: %s, node_labels: {name: none}}`
	one, two := w.declareReplicas(t, file, old, both).engagement, w.declareReplicas(t, file, kept, both).engagement

	_, err := w.UpdateEngagement(t.Context(), "test.yaml", fileFrom(one, file, next, both))
	check(t, err)
	equal(t, "after an update", fmt.Sprint(left()), "[false true true true]")
	w.ok(t, "engagement", "close", one)
	equal(t, "after one has closed", fmt.Sprint(left()), "[false true false true]")
	w.ok(t, "engagement", "close", two)
	equal(t, "after both have", fmt.Sprint(left()), "[false false false true]")
}
