package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newHostRollback() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "rollback",
		Short: "Return an appliance to its other release",
		Long: `Reboot into the release in the other slot, as an update does. If that slot holds an
update that has not been booted, withdraw it instead.`,
		Example: "  kiln host rollback",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			change, err := c.RollbackHost(cmd.Context(), api.ForceRequest{Force: flags.force})
			if err != nil {
				return err
			}
			return flags.finish(cmd, c, change)
		}),
	}
	flags.add(cmd)
	return cmd
}
