package gateway

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// An attempt is what a guest tried, as the evidence describes it.
type attempt struct {
	protocol       string
	addr           netip.Addr
	port           uint16
	names, aliases []scope.Name
	// via is the name that addr stands for, if it is synthetic.
	via scope.Name
	// serving are the exchanges that a replica was serving when it tried.
	serving []string
}

// asked is the attempt as policy is asked about it now.
func (a attempt) asked(protocol policy.Protocol) policy.Flow {
	if a.via != "" {
		return policy.Flow{Time: time.Now(), Protocol: protocol, Port: a.port, Via: a.via}
	}
	return policy.Flow{Time: time.Now(), Protocol: protocol, Addr: a.addr, Port: a.port, Names: a.names, Aliases: a.aliases}
}

func (a attempt) judge(current *policy.Engagement, protocol policy.Protocol) policy.Decision {
	return policy.Decide(current, a.asked(protocol))
}

func attemptOf(p packet.IP) attempt {
	_, port := p.Ports()
	return attempt{protocol: protocolName(p), addr: p.Dst, port: port}
}

func protocolName(p packet.IP) string {
	switch {
	case p.Protocol == packet.TCP:
		return "tcp"
	case p.Protocol == packet.UDP:
		return "udp"
	case p.IsICMP():
		return "icmp"
	}
	return fmt.Sprint("ip/", p.Protocol)
}

func (a attempt) host() string {
	if a.via != "" {
		return string(a.via)
	}
	if !a.addr.IsValid() {
		return a.protocol
	}
	if guestnet.Virtual.Contains(a.addr) && len(a.names) > 0 {
		return string(a.names[0])
	}
	return a.addr.String()
}

func (a attempt) destination() string {
	if a.port == 0 {
		return a.host()
	}
	return net.JoinHostPort(a.host(), strconv.Itoa(int(a.port)))
}

func (a attempt) event(kind string) *firebreakv1.Event {
	detail := &firebreakv1.FlowDetail{Protocol: a.protocol}
	for _, name := range a.names {
		detail.Names = append(detail.Names, string(name))
	}
	return &firebreakv1.Event{Kind: kind, Destination: a.destination(), Serving: a.serving, Detail: &firebreakv1.Event_Flow{Flow: detail}}
}
