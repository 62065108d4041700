package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newTenantRewrap() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rewrap NAME",
		Short:   "Wrap a tenant's data keys by the latest version of its key in Vault",
		Example: "  vault write -f transit/keys/kiln/rotate\n  kiln tenant rewrap acme",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			r, err := c.AsTenant("").RewrapTenant(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return printResult(cmd, r, fmt.Sprintf("Version %d of the transit key opens all the tenant's data; data keys: %d", r.KeyVersion, r.DataKeys))
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}
