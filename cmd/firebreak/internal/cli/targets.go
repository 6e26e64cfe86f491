package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// targetsOf describes an engagement's replicas and its staging target.
func targetsOf(e *firebreakv1.Engagement) (lines []string) {
	for _, r := range e.GetReplicas() {
		var ports []string
		for _, port := range r.GetPorts() {
			ports = append(ports, engagement.SpellPort(port))
		}
		lines = append(lines, details("replica", r.GetName()+": "+inWords("address", r.GetAddress(), "template", r.GetTemplate()),
			"  aliases", strings.Join(r.GetAliases(), " "), "  ports", strings.Join(ports, " "),
			"  peers", strings.Join(r.GetPeers(), " "), "  depends on", strings.Join(r.GetDependsOn(), " "))...)
	}
	staging := e.GetStaging()
	return append(lines, details("staging", inWords("sources", strings.Join(staging.GetSources(), " "), "proxy secret", staging.GetProxySecret()))...)
}

func (a *app) authority() *cobra.Command {
	return a.call("ca NAME", "Print the certificate of its CA, for a staging target to trust", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		certificate, err := client.GetAuthority(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"certificate", certificate}}, strings.Split(strings.TrimSpace(certificate), "\n")...)
	})
}
