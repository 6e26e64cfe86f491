package engagement

import (
	"cmp"
	"regexp"
	"slices"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	maxWebhooks     = 16
	defaultRetryFor = 24 * time.Hour
	maxRetryFor     = 7 * 24 * time.Hour
)

var (
	webhookEvents = []string{"holds", "alerts", "halts"}
	// A host's name or address, or a secret's name, is one.
	webhookName = regexp.MustCompile(`^[A-Za-z0-9_.:-]{1,253}$`)
)

// WebhookNamed returns nil if there is none.
func WebhookNamed(webhooks []*firebreakv1.Webhook, name string) *firebreakv1.Webhook {
	if i := slices.IndexFunc(webhooks, func(w *firebreakv1.Webhook) bool { return w.GetName() == name }); i >= 0 {
		return webhooks[i]
	}
	return nil
}

func (r *reader) readWebhooks(node *yaml.Node, e *firebreakv1.Engagement) {
	const path = "webhooks"
	items := []*yaml.Node{node}
	if node == nil || node.Kind != yaml.MappingNode {
		items = r.list(node, path)
	}
	if len(items) > maxWebhooks {
		r.fail(node, "%s has %d items, and the limit is %d", path, len(items), maxWebhooks)
		return
	}
	for _, item := range items {
		fields := r.mapping(item, path, []string{"name", "url", "url_secret", "secret", "format", "events", "addresses", "retry_for"})
		if fields == nil {
			continue
		}
		url, addresses := r.endpoint(fields, path)
		w := &firebreakv1.Webhook{
			Name: r.text(fields["name"], path+".name"), Addresses: addresses,
			UrlSecret: r.secretName(fields["url_secret"], path+".url_secret"), Secret: r.secretName(fields["secret"], path+".secret"),
			Format: cmp.Or(r.oneOf(fields["format"], path+".format", "standard", "slack"), "standard"), Events: r.webhookEvents(fields["events"]),
			RetryFor: durationpb.New(cmp.Or(r.duration(fields["retry_for"], path+".retry_for", maxRetryFor), defaultRetryFor)),
		}
		if w.Name = cmp.Or(w.GetName(), w.GetUrlSecret()); url != nil {
			w.Url, w.Name = url.String(), cmp.Or(w.GetName(), url.Hostname())
		}
		switch {
		case (fields["url"] == nil) == (fields["url_secret"] == nil):
			r.fail(item, "%s: each needs either url or url_secret", path)
		case url != nil && url.Hostname() == "hooks.slack.com":
			r.fail(fields["url"], "%s.url: a Slack URL is a secret, and this file goes into the evidence; store it with `firebreak secret set NAME`, and write url_secret: NAME", path)
		case fields["secret"] == nil && w.GetFormat() == "standard":
			r.fail(item, "%s: \"secret\" is required, to sign with, unless the format is slack", path)
		case w.GetName() == "": // It has been said why.
		case !webhookName.MatchString(w.GetName()):
			r.fail(item, "%s: the name %.80q must be 1 to 253 letters, digits, dots, colons, hyphens and underscores", path, w.GetName())
		case WebhookNamed(e.GetWebhooks(), w.GetName()) != nil:
			r.fail(item, "%s: two are called %s; give each a name of its own", path, w.GetName())
		}
		e.Webhooks = append(e.Webhooks, w)
	}
}

func (r *reader) webhookEvents(node *yaml.Node) []string {
	const path = "webhooks.events"
	var chosen []string
	for _, item := range r.items(node, path) {
		chosen = append(chosen, r.oneOf(item, path, webhookEvents...))
	}
	if node != nil && node.Kind == yaml.SequenceNode && len(node.Content) == 0 {
		r.fail(node, "%s is empty; for all of them, leave it out", path)
	}
	return slices.DeleteFunc(slices.Clone(webhookEvents), func(word string) bool { return node != nil && !slices.Contains(chosen, word) })
}
