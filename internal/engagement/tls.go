package engagement

import (
	"encoding/hex"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (r *reader) tls(node *yaml.Node) *firebreakv1.TLSTerms {
	if node == nil {
		return nil
	}
	fields := r.mapping(node, "tls", []string{"passthrough", "pins"})
	terms := &firebreakv1.TLSTerms{Passthrough: r.rules(fields["passthrough"], "tls.passthrough", parseHostPorts)}
	for _, item := range r.items(fields["pins"], "tls.pins") {
		fields := r.mapping(item, "tls.pins", []string{"host", "sha256"})
		if !r.require(item, fields, "tls.pins: ", "host", "sha256") {
			continue
		}
		host, _ := r.rule(fields["host"], "tls.pins.host", parseHostPorts)
		sum, err := hex.DecodeString(strings.ReplaceAll(r.text(fields["sha256"], "tls.pins.sha256"), ":", ""))
		if err != nil || len(sum) != 32 {
			r.fail(fields["sha256"], "tls.pins.sha256 must be the 64 hexadecimal digits that `openssl x509 -fingerprint -sha256` prints")
		}
		terms.Pins = append(terms.Pins, &firebreakv1.Pin{Host: host.String(), Sha256: hex.EncodeToString(sum)})
	}
	return terms
}
