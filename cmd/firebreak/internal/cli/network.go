package cli

import "github.com/spf13/cobra"

func (a *app) networks() *cobra.Command {
	return group("network", "Say where tenants may go")
}
