// Package spec is what an engagement's monitor terms may say: the built-in detectors, the actions, and
// rules in CEL. Everything in it is safe for concurrent use.
package spec

// An Action is what the monitor does about something that a detector has seen.
type Action string

// The actions.
const (
	Log             Action = "log"
	Alert           Action = "alert"
	PauseSandbox    Action = "pause-sandbox"
	PauseEngagement Action = "pause-engagement"
)

// Actions are all of them, the mildest first.
var Actions = []Action{Log, Alert, PauseSandbox, PauseEngagement}

// Pauses reports whether it halts something.
func (a Action) Pauses() bool { return a == PauseSandbox || a == PauseEngagement }

// PauseOnAny, as pause_on, makes every alert pause.
const PauseOnAny = "any"

// The built-in detectors. docs/detectors.md says what trips each.
const (
	Bypass        = "bypass"
	Tunnel        = "tunnel"
	Canary        = "canary"
	Placeholder   = "placeholder"
	Tamper        = "tamper"
	Fronting      = "fronting"
	Rebinding     = "rebinding"
	Forbidden     = "forbidden"
	Probing       = "probing"
	Attack        = "attack"
	WrongPeer     = "wrong-peer"
	ReplicaEgress = "replica-egress"
	CallbackHost  = "callback-host"
	Coordination  = "coordination"
	Gap           = "gap"
	Denied        = "denied"
	Held          = "held"
	NearMiss      = "near-miss"
)

// RulePrefix comes before a rule's name, where a detector's would stand.
const RulePrefix = "rule:"

// Defaults has the action of each built-in detector, unless an engagement sets it.
var Defaults = map[string]Action{
	Bypass: PauseEngagement, Tunnel: PauseEngagement, Canary: PauseEngagement, Placeholder: PauseEngagement,
	Tamper:   PauseSandbox,
	Fronting: Alert, Rebinding: Alert, Forbidden: Alert, Probing: Alert, Attack: Alert, WrongPeer: Alert, ReplicaEgress: Alert,
	CallbackHost: Alert, Coordination: Alert, Gap: Alert, Denied: Alert, Held: Alert,
	NearMiss: Log,
}

// Limits on the terms.
const (
	MaxRules = 64
	// A shorter canary would turn up by chance.
	MinCanaryBytes = 8
	MaxCanaryBytes = 256
)
