package service

import "time"

// SchedulerConfig is the scheduler's own part.
type SchedulerConfig struct {
	// BootstrapTokenFile, in Dir, holds a platform token to register if it is not known yet.
	BootstrapTokenFile string `yaml:"bootstrap_token_file,omitempty"`
	// AllowEmulation lets engagements that ask for it use hosts that emulate. With
	// AssumeEmulationAllowed, as under dev, they need not ask.
	AllowEmulation         bool `yaml:"allow_emulation,omitempty"`
	AssumeEmulationAllowed bool `yaml:"assume_emulation_allowed,omitempty"`
	// CertificateLifetime is that of the certificates that it signs. Services renew them half way.
	CertificateLifetime time.Duration `yaml:"certificate_lifetime,omitempty"`
	// CloseAfter is how long after its expiry an engagement closes.
	CloseAfter time.Duration `yaml:"close_after,omitempty"`
	OIDC       []OIDCIssuer  `yaml:"oidc,omitempty"`
}

// An OIDCIssuer is an identity provider whose ID tokens can be exchanged for tokens of ours.
type OIDCIssuer struct {
	// Issuer is its HTTPS URL, exactly as in its tokens, and Audience what they must be for.
	Issuer   string `yaml:"issuer"`
	Audience string `yaml:"audience"`
	// CAFile, in Dir, takes the place of the host's CAs for reaching it.
	CAFile string     `yaml:"ca_file,omitempty"`
	Rules  []OIDCRule `yaml:"rules"`
}

// An OIDCRule gives a role to the ID tokens that have all of its claims.
type OIDCRule struct {
	// Claims are matched exactly. A claim that is a list matches if it has the value.
	Claims     map[string]string `yaml:"claims"`
	Tenant     string            `yaml:"tenant"`
	Role       string            `yaml:"role"`
	Engagement string            `yaml:"engagement,omitempty"`
	// TTL is that of the token that it gives: by default 8 hours.
	TTL time.Duration `yaml:"ttl,omitempty"`
}
