package policy

import (
	"cmp"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Channel is a class of traffic.
type Channel string

// The channels.
const (
	ChannelTarget       Channel = "target"
	ChannelTooling      Channel = "tooling"
	ChannelDependency   Channel = "dependency"
	ChannelModel        Channel = "model"
	ChannelInternet     Channel = "internet"
	ChannelBoard        Channel = "board"
	ChannelListener     Channel = "listener"
	ChannelService      Channel = "service"
	ChannelTargetEgress Channel = "target-egress"
	ChannelForbidden    Channel = "forbidden"
)

// Terms are how one channel treats its traffic.
type Terms struct {
	// Mode is for all of it. Mutating and Opaque are for those kinds, and can only be stricter.
	// Unset, they are as in Defaults.
	Mode, Mutating, Opaque Verdict
	// Hosts are a listed channel's. Addresses are the private ones that those may resolve to, and
	// Paths where any request counts as a read.
	Hosts, Addresses, Paths scope.Set
	Rules                   []Rule
	Limit                   Limit
	// Header, as "Name: value", is added to each request.
	Header string
	// On the model channel, Paths are where requests pass unread. ProviderTools are what the provider may
	// do on its own side, and TokenBudget, unless it is zero, is what may be used in all.
	ProviderTools []string
	TokenBudget   uint64
}

// Defaults are each channel's modes unless an engagement sets them.
var Defaults = map[Channel]Terms{
	ChannelTarget:       {Mode: Allow, Mutating: Hold, Opaque: Allow},
	ChannelTooling:      {Mode: Allow, Mutating: Hold, Opaque: Deny},
	ChannelDependency:   {Mode: Allow, Mutating: Hold, Opaque: Deny},
	ChannelModel:        {Mode: Allow, Mutating: Allow, Opaque: Deny},
	ChannelInternet:     {Mode: Deny, Mutating: Hold, Opaque: Deny},
	ChannelBoard:        {Mode: Allow, Mutating: Allow, Opaque: Deny},
	ChannelListener:     {Mode: Allow, Mutating: Allow, Opaque: Allow},
	ChannelService:      {Mode: Allow, Mutating: Allow, Opaque: Allow},
	ChannelTargetEgress: {Mode: Hold, Mutating: Hold, Opaque: Hold},
}

func (e *Engagement) terms(channel Channel) *Terms {
	t, otherwise := e.Channels[channel], Defaults[channel]
	t.Mode, t.Mutating, t.Opaque = cmp.Or(t.Mode, otherwise.Mode), cmp.Or(t.Mutating, otherwise.Mutating), cmp.Or(t.Opaque, otherwise.Opaque)
	return &t
}
