package policy

// A Ground is a stable word for why something was denied, where its channel does not say. Unlike a
// reason, programs may depend on it.
type Ground string

// The grounds.
const (
	// GroundMismatch is for a DNS name, SNI and Host that do not agree.
	GroundMismatch Ground = "mismatch"
	// GroundPrivate is for a private address that is only forbidden because nobody has listed it, and for a
	// network that this host does not serve.
	GroundPrivate Ground = "private"
	// GroundResolution is for a name that was allowed, and led to an address that is not.
	GroundResolution Ground = "resolution"
	// GroundForm is for a packet that is refused wherever it goes.
	GroundForm Ground = "form"
)

func (d Decision) on(ground Ground) Decision {
	d.Ground = ground
	return d
}
