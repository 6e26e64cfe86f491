package service

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
	"time"
)

// ConsoleConfig is for the monitor's web console. Without Listen there is none.
type ConsoleConfig struct {
	Listen string `yaml:"listen,omitempty"`
	// URL is where browsers reach it, if that is not Listen.
	URL string `yaml:"url,omitempty"`
	// Certificate, in Dir, has a certificate and its key in PEM. Only loopback can do without.
	Certificate string `yaml:"certificate,omitempty"`
	// SessionLifetime is how long a sign-in lasts. 0 means 12 hours.
	SessionLifetime time.Duration `yaml:"session_lifetime,omitempty"`
}

// Check refuses a console that would take tokens in the clear, or that has no name to answer to.
func (c ConsoleConfig) Check() error {
	if c == (ConsoleConfig{}) {
		return nil
	}
	listen, err := netip.ParseAddrPort(c.Listen)
	switch {
	case err != nil:
		return fmt.Errorf("console.listen must be an address and a port, such as 127.0.0.1:7480, not %q", c.Listen)
	case !listen.Addr().IsLoopback() && c.Certificate == "":
		return errors.New("console.certificate is required unless console.listen is on loopback, since people send their tokens to it")
	case c.SessionLifetime != 0 && (c.SessionLifetime < time.Minute || c.SessionLifetime > 7*24*time.Hour):
		return errors.New("console.session_lifetime must be from 1m to 168h")
	case c.URL == "" && listen.Addr().IsUnspecified():
		return errors.New("console.url is required when console.listen is every address, since it answers to one name alone")
	case c.URL == "":
		return nil
	}
	u, err := url.Parse(c.URL)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || strings.TrimSuffix(c.URL, "/") != "https://"+u.Host {
		return fmt.Errorf("console.url must be https:// and a host, with no path, not %q", c.URL)
	}
	return nil
}
