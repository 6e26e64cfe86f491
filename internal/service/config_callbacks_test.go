package service

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheListenersConfigurationIsChecked(t *testing.T) {
	const facing = "network: {domain: OAST.test., addresses: [192.0.2.1], "
	for text, want := range map[string]string{
		facing + "lease_ports: 20000-20099}":                              "oast.test [80 443] [25] 53 {20000 20099} true",
		facing + "http_ports: [8080], smtp_ports: [], dns_port: 5353}":    "oast.test [8080] [] 5353 {0 0} false",
		"callbacks: {total: 5}":                                           " [] [] 0 {0 0} false",
		"callbacks: {total: -1}":                                          "each quota in listener.callbacks",
		"network: {addresses: [192.0.2.1]}":                               "needs a domain",
		"network: {domain: oast.test}":                                    "addresses must list",
		"network: {domain: oast.test, addresses: [0.0.0.0]}":              "addresses must list",
		"network: {domain: 'a b.test', addresses: [192.0.2.1]}":           "listener.network.domain",
		"network: {domain: a.firebreak.internal, addresses: [192.0.2.1]}": "delegated",
		facing + "bind: '192.0.2.1:80'}":                                  "no port",
		facing + "smtp_ports: [80]}":                                      "two purposes",
		facing + "dns_port: 5353, lease_ports: 5000-5400}":                "two purposes",
		facing + "lease_ports: 2000-4000}":                                "at most 1024 ports",
		facing + "lease_ports: 20000}":                                    "a range such as",
		facing + "http_ports: [70000]}":                                   "70000",
	} {
		path := filepath.Join(t.TempDir(), "listener.yaml")
		if err := os.WriteFile(path, []byte("dir: /listener\nlisten: 192.0.2.1:7448\nlistener: {"+text+"}"), 0o600); err != nil {
			t.Fatal(err)
		}
		config, err := LoadConfig(path)
		n := config.Listener.Network
		got := fmt.Sprintf("%s %v %v %d %v %t", n.Domain, n.HTTPPorts, n.SMTPPorts, n.DNSPort, n.LeasePorts, n.NeedsLowPorts())
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
