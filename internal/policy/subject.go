package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A Doubt stands where a held request's method would. No method can be spelt like one.
type Doubt string

// The doubts.
const (
	DoubtRaw       Doubt = "(raw)"
	DoubtOpaque    Doubt = "(opaque)"
	DoubtMismatch  Doubt = "(mismatch)"
	DoubtOverride  Doubt = "(override)"
	DoubtExclusion Doubt = "(exclusion)"
)

var doubts = []Doubt{DoubtRaw, DoubtOpaque, DoubtMismatch, DoubtOverride, DoubtExclusion}

// A Subject is what a hold asks about, and what a grant is matched against.
type Subject struct {
	Channel Channel
	Method  string
	TLS     bool
	// Host is a name that the proxy resolved, or else the address. It is never one that is only claimed.
	Host string
	Port uint16
	// Path is empty for what is not a request.
	Path  string
	paths []scope.Path
	// FromTarget is as in a Decision.
	FromTarget bool
	// verb is a request's own method, where a doubt stands in Method.
	verb string
}

// SubjectOf describes a flow that was held.
func SubjectOf(f Flow, d Decision) Subject {
	s := Subject{Channel: d.Channel, Method: string(d.Doubt), TLS: f.TLS, Host: f.Peer(), Port: f.Port, FromTarget: d.FromTarget}
	switch {
	case guestnet.Virtual.Contains(f.Addr) && len(f.Names) > 0: // Whatever it was called.
		s.Host = string(f.Names[0])
	case s.Host != "":
	case f.Via != "":
		s.Host = string(f.Via)
	case len(f.Names) == 1 && (f.Content != HTTP || d.Doubt != "" || !f.Addr.IsValid()):
		s.Host = string(f.Names[0])
	default:
		s.Host = f.Addr.String()
	}
	if f.Content == HTTP {
		s.Path, _ = f.Request.PathAndQuery()
		if s.paths = pathsOf(f.Request); d.Doubt != "" {
			s.verb = f.Request.Method
		}
	}
	switch {
	case s.Method != "":
	case f.Content == HTTP:
		s.Method = f.Request.Method
	case f.Content == Opaque || f.Content == Passthrough:
		s.Method = string(DoubtOpaque)
	default:
		s.Method = string(DoubtRaw)
	}
	return s
}

// Scheme is "http" or "https".
func (s Subject) Scheme() string {
	if s.TLS {
		return "https"
	}
	return "http"
}

// URL spells where it goes. For what is not HTTP at all, that is a host and a port.
func (s Subject) URL() string {
	host := net.JoinHostPort(s.Host, strconv.Itoa(int(s.Port)))
	if s.Method == string(DoubtOpaque) {
		return host
	}
	if (s.TLS && s.Port == 443) || (!s.TLS && s.Port == 80) {
		host = host[:strings.LastIndexByte(host, ':')]
	}
	return s.Scheme() + "://" + host + s.Path
}

// Group is the same for like requests.
func (s Subject) Group() string {
	text := fmt.Sprint(s.Channel, " ", s.Method, s.verb, " ", s.URL())
	if len(s.paths) > 1 {
		text += fmt.Sprint(" ", s.paths) // One that names another path in a header is not like one that does not.
	}
	if s.FromTarget {
		text = "from the target " + text // The listener's channel has both, and one's approval is not the other's.
	}
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}

// A Pattern is the requests that a grant releases.
type Pattern struct {
	// method is empty for any, which takes in no Doubt.
	method string
	rule   scope.Rule
}

// ParsePattern reads a scope rule, perhaps after a method, a Doubt or "*".
func ParsePattern(text string) (p Pattern, err error) {
	words := strings.Fields(text)
	if len(words) == 0 || len(words) > 2 {
		return p, errors.New(`write a method and a URL, as in "POST https://app.shop.test/search*"`)
	}
	if len(words) == 2 && words[0] != "*" {
		if p.method = strings.ToLower(words[0]); !slices.Contains(doubts, Doubt(p.method)) {
			if p.method = strings.ToUpper(p.method); !httpguts.ValidHeaderFieldName(p.method) || strings.ContainsAny(p.method, "*|") {
				return p, fmt.Errorf("%.40q is not one method, or one of %v", words[0], doubts)
			}
		}
	}
	p.rule, err = scope.ParseInclude(words[len(words)-1])
	return p, err
}

// String returns the canonical spelling.
func (p Pattern) String() string {
	if p.method == "" {
		return "* " + p.rule.String()
	}
	return p.method + " " + p.rule.String()
}

// Matches reports whether it covers a subject, however a server reads the path.
func (p Pattern) Matches(s Subject) bool {
	if p.method != s.Method && (p.method != "" || slices.Contains(doubts, Doubt(s.Method))) {
		return false
	}
	if addr, err := netip.ParseAddr(s.Host); err == nil {
		if !p.rule.Addresses().Contains(addr) {
			return false
		}
	} else if !p.rule.MatchesName(scope.Name(s.Host)) {
		return false
	}
	paths := s.paths
	if paths == nil {
		if paths = []scope.Path{{}}; s.Path != "" {
			paths[0] = scope.ReadPath(s.Path)
		}
	}
	return p.rule.CoversTCP(s.Port) && p.rule.AllowsScheme(s.TLS) && coversAll(p.rule, paths)
}
