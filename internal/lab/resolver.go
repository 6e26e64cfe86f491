package lab

import (
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

// A Resolver is a DNS server that answers from its records, and remembers every name that it is asked.
type Resolver struct {
	*Node

	mu      sync.Mutex
	records map[string][]dns.RR
	asked   []string
}

// AddResolver adds a node that serves DNS over UDP and TCP.
func (l *Lab) AddResolver(addresses ...string) (*Resolver, error) {
	node, err := l.AddNode(addresses...)
	if err != nil {
		return nil, err
	}
	r := &Resolver{Node: node, records: map[string][]dns.RR{}}
	udp, err := node.ListenUDP(53)
	if err != nil {
		return nil, err
	}
	tcp, err := node.Listen(":53")
	if err != nil {
		return nil, err
	}
	// Whatever a message is, its names are noted.
	anything := func(dns.Header) dns.MsgAcceptAction { return dns.MsgAccept }
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: tcp}} {
		server.Handler, server.MsgAcceptFunc = r, anything
		go server.ActivateAndServe() //nolint:errcheck // It ends when the lab does.
	}
	return r, nil
}

// Set replaces a name's records with ones such as "A 198.51.100.1".
func (r *Resolver) Set(name string, records ...string) error {
	var parsed []dns.RR
	for _, text := range records {
		record, err := dns.NewRR(dns.Fqdn(name) + " 1 " + text)
		if err != nil {
			return err
		}
		parsed = append(parsed, record)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records[dns.Fqdn(name)] = parsed
	return nil
}

// Asked returns the names in every query so far, as they were written.
func (r *Resolver) Asked() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.asked)
}

// ServeDNS implements dns.Handler.
func (r *Resolver) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	for _, question := range query.Question {
		r.asked = append(r.asked, question.Name)
		name := strings.ToLower(question.Name)
		if r.records[name] == nil {
			reply.Rcode = dns.RcodeNameError
		}
		reply.Answer = append(reply.Answer, r.answers(name, question.Qtype, 8)...)
	}
	if _, isUDP := w.LocalAddr().(*net.UDPAddr); isUDP {
		reply.Truncate(1232)
	}
	_ = w.WriteMsg(reply)
}

func (r *Resolver) answers(name string, kind uint16, aliases int) []dns.RR {
	var found []dns.RR
	for _, record := range r.records[name] {
		if alias, ok := record.(*dns.CNAME); ok && aliases > 0 {
			found = append(append(found, record), r.answers(alias.Target, kind, aliases-1)...)
		} else if record.Header().Rrtype == kind {
			found = append(found, record)
		}
	}
	return found
}
