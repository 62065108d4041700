package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newHostUpdate() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "update BUNDLE",
		Short: "Move an appliance to another release",
		Long: `Send a signed bundle to the host's other slot, pause the sandboxes, and reboot. The
sandboxes resume once the new release has run a scratch sandbox. If it cannot, the
host returns to the old release by itself, and the exit status is 1.`,
		Example: "  kiln host update kiln-2026.3.bundle",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			bundle, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer bundle.Close()
			progress(cmd)("Sending " + args[0])
			change, err := c.UpdateHost(cmd.Context(), bundle, flags.force)
			if err != nil {
				return err
			}
			return flags.finish(cmd, c, change)
		}),
	}
	flags.add(cmd)
	return cmd
}
