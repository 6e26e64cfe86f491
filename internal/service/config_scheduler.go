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
}
