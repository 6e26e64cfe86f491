package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) networks() *cobra.Command {
	all := a.call("list", "List the tenant's networks", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListNetworks(ctx), "NAME RANGES DOMAINS SOURCES LABELS", func(n *firebreakv1.Network) []string {
			return []string{n.GetName(), strings.Join(n.GetRanges(), " "), strings.Join(n.GetDomains(), " "), strings.Join(n.GetSourceAddresses(), " "), pairsText(n.GetNodeLabels())}
		})
	})
	show := a.call("show NAME", "Show a network", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		n, err := client.GetNetwork(ctx, args[0])
		if err != nil {
			return err
		}
		lines := slices.Concat(details("name", n.GetName(), "tenant", n.GetTenant(), "host labels", pairsText(n.GetNodeLabels())),
			detailsOf("range", n.GetRanges()), detailsOf("source address", n.GetSourceAddresses()), detailsOf("domain", n.GetDomains()), detailsOf("resolver", n.GetResolvers()))
		if n.GetCa() != "" {
			lines = append(lines, details("CA", counted(uint64(strings.Count(n.GetCa(), "-----BEGIN")), "certificate"))...)
		}
		return a.result(n, lines...)
	})
	remove := a.call("delete NAME...", "Take networks away, and cut the flows to them", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(name string) error {
			spread, err := client.DeleteNetwork(ctx, name)
			a.noteSpread(spread)
			return err
		})
	})
	rules := a.call("rules", "Show what is forbidden to every tenant, and the platform's source addresses", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		r, err := client.GetPlatformRules(ctx)
		if err != nil {
			return err
		}
		return a.result(rulesObject(r), slices.Concat(details("version", fmt.Sprint(r.GetVersion())), detailsOf("forbidden", r.GetForbidden()), detailsOf("source address", r.GetSourceAddresses()))...)
	})
	type change = firebreakv1.UpdatePlatformRulesRequest
	return group("network", "Say where tenants may go", a.putNetwork(false), a.putNetwork(true), all, show, remove, rules,
		a.changeRules("forbid RULE...", "Close addresses, ranges, names or wildcards to every tenant", func(args []string) *change { return &change{Forbid: args} }),
		a.changeRules("unforbid RULE...", "Remove entries of that list", func(args []string) *change { return &change{Unforbid: args} }),
		a.changeRules("add-source RANGE...", "Tell tenants of an address that traffic outside their networks comes from", func(args []string) *change { return &change{AddSourceAddresses: args} }),
		a.changeRules("remove-source RANGE...", "Remove entries of that list", func(args []string) *change { return &change{RemoveSourceAddresses: args} }))
}

func (a *app) putNetwork(update bool) *cobra.Command {
	use, short := "create NAME --range RANGE...", "Give the tenant a network"
	if update {
		use, short = "update NAME", "Replace the parts of a network that are given; an empty value clears one"
	}
	given, caFile := &firebreakv1.Network{}, ""
	var labels []string
	var cmd *cobra.Command
	cmd = a.call(use, short, 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		n := &firebreakv1.Network{Name: args[0]}
		if update {
			stored, err := client.GetNetwork(ctx, args[0])
			if n = stored; err != nil {
				return err
			}
		}
		if err := fillNetwork(n, given, labels, caFile, cmd.Flags().Changed); err != nil {
			return err
		}
		var reply interface {
			GetNetwork() *firebreakv1.Network
			GetSpread() *firebreakv1.Spread
		}
		var err error
		if update {
			reply, err = client.UpdateNetwork(ctx, n)
		} else {
			reply, err = client.CreateNetwork(ctx, n)
		}
		if err != nil {
			return err
		}
		a.noteSpread(reply.GetSpread())
		return a.result(reply.GetNetwork(), n.GetName())
	})
	flags := cmd.Flags()
	flags.StringSliceVar(&given.Ranges, "range", nil, "an address or a range, private or public; repeatable")
	flags.StringArrayVar(&labels, "label", nil, "`KEY=VALUE`, a label of the hosts that reach it; repeatable")
	flags.StringSliceVar(&given.SourceAddresses, "source", nil, "an address of those hosts that its traffic leaves from; repeatable")
	flags.StringSliceVar(&given.Domains, "domain", nil, "a name that leads into it, with all below it; repeatable")
	flags.StringSliceVar(&given.Resolvers, "resolver", nil, "the address of a DNS server for those names, with an optional port; repeatable")
	flags.StringVar(&caFile, "ca", "", "a PEM `FILE` with the CAs of its servers")
	if !update {
		required(cmd, "range")
	}
	return cmd
}

// fillNetwork replaces the parts whose flags were given.
func fillNetwork(n, given *firebreakv1.Network, labels []string, caFile string, changed func(flag string) bool) error {
	for flag, lists := range map[string][2]*[]string{
		"range": {&n.Ranges, &given.Ranges}, "source": {&n.SourceAddresses, &given.SourceAddresses},
		"domain": {&n.Domains, &given.Domains}, "resolver": {&n.Resolvers, &given.Resolvers},
	} {
		if changed(flag) {
			*lists[0] = *lists[1]
		}
	}
	if changed("label") {
		n.NodeLabels = map[string]string{}
	}
	for _, label := range labels {
		if err := pairsFlag(n.GetNodeLabels()).Set(label); err != nil && label != "" {
			return fmt.Errorf("--label %.80q: %w", label, err)
		}
	}
	if changed("ca") {
		n.Ca = ""
	}
	if caFile == "" {
		return nil
	}
	text, err := readInput(caFile)
	if err == nil && (!strings.Contains(string(text), "-----BEGIN CERTIFICATE") || strings.Contains(string(text), "PRIVATE KEY")) {
		err = fmt.Errorf("--ca: %s must hold certificates in PEM, and no key", caFile)
	}
	n.Ca = string(text)
	return err
}

func (a *app) changeRules(use, short string, request func(args []string) *firebreakv1.UpdatePlatformRulesRequest) *cobra.Command {
	return a.call(use, short, 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		reply, err := client.Networks.UpdatePlatformRules(ctx, request(args))
		if err != nil {
			return err
		}
		a.noteSpread(reply.GetSpread())
		return a.result(rulesObject(reply.GetRules()))
	})
}

func rulesObject(rules *firebreakv1.PlatformRules) object {
	return append(object{{"id", "platform"}}, describe(rules)...)
}

func (a *app) noteSpread(spread *firebreakv1.Spread) {
	if n := spread.GetUnconfirmed(); n > 0 {
		a.note(fmt.Sprintf("for %s, not every host has confirmed the change; one that cannot reach etcd stalls its traffic by itself", counted(uint64(n), "engagement")))
	}
}
