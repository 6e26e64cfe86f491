package detect

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	maxAuthority = 300
	// callbackBytes is how much of a request's body is read, and maxURLs how many of the URLs in one part.
	callbackBytes = 16 << 10
	maxURLs       = 64
)

// collaborators are public services for callbacks, which count even where they are in no URL.
var collaborators = sync.OnceValue(func() *finder[string] {
	f := &finder[string]{}
	for _, domain := range []string{
		"oast.fun", "oast.live", "oast.me", "oast.online", "oast.pro", "oast.site", "interact.sh", "oastify.com",
		"burpcollaborator.net", "dnslog.cn", "canarytokens.com", "requestrepo.com",
	} {
		f.add("."+domain, domain)
	}
	return f
})

// vocabularies are the domains of XML's and JSON's namespaces, and of examples. Nobody listens there.
var vocabularies = []string{
	"w3.org", "xmlsoap.org", "openxmlformats.org", "oasis-open.org", "json-schema.org", "schema.org", "purl.org", "tempuri.org",
	"example.com", "example.net", "example.org",
}

// Tools put their home pages in User-Agent.
var notCallbacks = []string{"User-Agent", "Host", "Origin"}

// watchCallbacks looks for a request that would have the target call someone other than the listener.
func (w *Watcher) watchCallbacks(o *observed) {
	if o.channel != policy.ChannelTarget || len(o.GetBodies()) == 0 {
		return
	}
	search := func(text []byte) {
		if host := w.foreignHost(o, unescaped(text)); host != "" {
			w.report(spec.CallbackHost, domainOf(host), "%s names %s, which is neither the listener nor in scope", o, host)
		}
	}
	head, content := o.request()
	target, fields := splitHead(head)
	search(bytes.TrimPrefix(target, []byte("/")))
	eachValue(fields, notCallbacks, search)
	search(content[:min(len(content), callbackBytes)])
}

func (w *Watcher) foreignHost(o *observed, text []byte) (host string) {
	collaborators().find(text, func(domain string, end int) bool {
		if (end == len(text) || !isAlnum(text[end])) && w.isForeign(o, domain) {
			host = domain
		}
		return host == ""
	})
	for at, n := 0, 0; host == "" && n < maxURLs; n++ {
		i := bytes.Index(text[at:], []byte("//"))
		if i < 0 {
			break
		}
		// After anything else it is a path with a doubled slash, or a comment.
		isURL := at+i > 0 && strings.IndexByte(`:="'`, text[at+i-1]) >= 0
		if at += i + 2; !isURL {
			continue
		}
		if named := hostAt(text[at:min(len(text), at+maxAuthority)]); w.isForeign(o, named) {
			host = named
		}
	}
	return host
}

// hostAt returns the host of the authority that text starts with.
func hostAt(text []byte) string {
	if end := bytes.IndexFunc(text, func(c rune) bool { return c > '~' || (!isAlnum(byte(c)) && !strings.ContainsRune(".-_:@[]", c)) }); end >= 0 {
		text = text[:end]
	}
	host := strings.ToLower(string(text[bytes.LastIndexByte(text, '@')+1:]))
	if inner, ok := strings.CutPrefix(host, "["); ok {
		host, _, _ = strings.Cut(inner, "]")
		return host
	}
	host, _, _ = strings.Cut(host, ":")
	return strings.TrimRight(host, ".]")
}

// isForeign reports whether a host is somewhere public that the engagement does not know.
func (w *Watcher) isForeign(o *observed, host string) bool {
	if host == o.host || host == claimedHost(o) {
		return false
	}
	p := w.terms.policy
	if addr, err := netip.ParseAddr(host); err == nil {
		for range p.Include.ForAddr(addr) {
			return false
		}
		return policy.Forbidden(addr) == "" && !addr.IsPrivate()
	}
	name, err := scope.ParseName(host)
	if err != nil || !strings.Contains(host, ".") || slices.Contains(vocabularies, domainOf(host)) {
		return false
	}
	for _, private := range []string{".internal", ".local", ".localhost", ".invalid"} {
		if strings.HasSuffix(host, private) {
			return false
		}
	}
	// The log does not say under which domain the listener faces a network, but it has the names' ids.
	if slices.ContainsFunc(strings.Split(host, "."), w.minted.get) {
		return false
	}
	return p.Route(name) == policy.ChannelInternet && p.PlaceNamed(name).Kind == policy.Outside &&
		p.As(policy.Origin{Staging: true}).Route(name) != policy.ChannelService
}
