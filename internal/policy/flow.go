package policy

import (
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Protocol is the kind of thing that a guest attempts.
type Protocol uint8

// The protocols. Any other is Other, which never passes.
const (
	Other Protocol = iota
	TCP
	UDP
	ICMP
	// Lookup asks whether a name may be resolved. With an address too, it asks whether the guest
	// may be given that answer; with an address alone, whether its reverse name may be resolved.
	Lookup
)

// Content is what the proxy has seen inside a flow. A connection is judged again for each.
type Content uint8

// The contents.
const (
	// Unseen asks only about the address and port.
	Unseen Content = iota
	// Handshake asks whether the proxy may greet the server in TLS of its own, under the guest's SNI.
	Handshake
	// Hello asks whether the guest's own ClientHello may pass.
	Hello
	// HTTP is a request that has one reading.
	HTTP
	// Raw is bytes that may hold any request. Sealed is the same, encrypted.
	Raw
	Sealed
	// Opaque is neither TLS nor HTTP by any reading.
	Opaque
	// Passthrough is TLS to an endpoint that is listed for that.
	Passthrough
	// QUIC is a datagram that opens a QUIC connection.
	QUIC
)

// A Flow is one attempt.
type Flow struct {
	Time     time.Time
	Protocol Protocol
	// Addr is where the packets would go. It is unset when only a name is being asked about.
	Addr netip.Addr
	Port uint16
	// Names are those that the proxy itself resolved to Addr, never ones that a guest claims.
	Names []scope.Name
	// Aliases are those that Names led through. They can exclude a flow, but never include one.
	Aliases []scope.Name
	// Via, instead of Names, is the name whose synthetic address the guest used. Addr is then unset
	// until the proxy has resolved it.
	Via scope.Name

	Content Content
	TLS     bool
	// SNI is as the guest wrote it. ECH means that the hello may hide another.
	SNI     string
	ECH     bool
	Request *http1.Request
	// Bytes are a request's body if Whole, or else its start; or what is Raw.
	Bytes []byte
	Whole bool
	// Midway means that what is Raw may have begun in bytes that have been sent, as opaque.
	Midway bool
	// Why says what is wrong with Raw or Sealed content.
	Why string
	// Call is from the body of a request to a model, once that has been read.
	Call Call
}

func (f Flow) hasPort() bool { return f.Protocol == TCP || f.Protocol == UDP }

// FlowTo returns the flow that a person means by a destination: a GET of its URL, TCP to its port, or
// without a port, the whole host.
func FlowTo(d scope.Destination, now time.Time) Flow {
	f := Flow{Time: now, Protocol: TCP, Addr: d.Addr, Port: d.Port}
	if d.Port == 0 {
		f.Protocol = ICMP
	}
	host := d.Addr.String()
	if d.Name != "" {
		f.Names, host = []scope.Name{d.Name}, string(d.Name)
	}
	if d.Path != "" {
		f.Content, f.Whole = HTTP, true
		f.Request = &http1.Request{Method: http.MethodGet, Target: d.Path, Fields: http1.Fields{{Name: "Host", Value: net.JoinHostPort(host, strconv.Itoa(int(d.Port)))}}}
		if f.TLS = d.TLS; f.TLS {
			f.SNI = string(d.Name)
		}
	}
	return f
}

// A claim is a host that the guest named, in SNI or in a request. With neither part it could not be read.
type claim struct {
	name scope.Name
	addr netip.Addr
	text string
}

func (f Flow) claims() (claims []claim) {
	if f.SNI != "" {
		claims = append(claims, f.readClaim(f.SNI))
	}
	if f.Request != nil {
		for _, text := range f.Request.Hosts() {
			host, port, err := net.SplitHostPort(text)
			if _, notNumber := strconv.ParseUint(port, 10, 16); err != nil || notNumber != nil {
				if host = text; strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
					host = text[1 : len(text)-1]
				}
			}
			if strings.HasPrefix(text, "[") != strings.Contains(host, ":") {
				// To a server, a name in brackets is some other name.
				claims = append(claims, claim{text: text})
			} else {
				claims = append(claims, f.readClaim(host))
			}
		}
	}
	return claims
}

func (f Flow) readClaim(host string) claim {
	for _, name := range f.Names {
		if string(name) == host {
			return claim{name: name}
		}
	}
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		return claim{addr: addr.Unmap()}
	}
	// A name that only IDNA makes the same is not the same to a server.
	if name, err := scope.ParseName(host); err == nil && strings.ToLower(strings.TrimSuffix(host, ".")) == string(name) && len(host) <= len(name)+1 {
		return claim{name: name}
	}
	return claim{text: host}
}

// agreed returns the one host that the guest has named wherever it must, if that is also where the
// flow goes. Otherwise it returns the zero claim.
func (f Flow) agreed(claims []claim) claim {
	if len(claims) == 0 || (f.Request != nil && f.Request.Fields.Get("Host") == "") {
		return claim{}
	}
	first := claims[0]
	for _, c := range claims {
		if c != first {
			return claim{}
		}
	}
	if first.addr.IsValid() && first.addr == f.Addr && f.Via == "" {
		return first
	}
	for _, name := range f.Names {
		if name == first.name && (!f.TLS || f.SNI != "") {
			return first
		}
	}
	return claim{}
}

// Peer returns the host that a flow is sure to be for: a name that the proxy resolved and on which
// SNI and Host agree, or the address if they name that. Otherwise it returns "".
func (f Flow) Peer() string {
	if f.Via != "" {
		f.Names = []scope.Name{f.Via}
	}
	c := f.agreed(f.claims())
	if c.addr.IsValid() {
		return c.addr.String()
	}
	return string(c.name)
}
