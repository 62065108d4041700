package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newRm() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "rm ID...",
		Short:   "Delete sandboxes",
		Long:    "Delete sandboxes, in any state, with their checkpoints.",
		Example: "  kiln rm $id\n  kiln rm -f $(kiln ls -q)",
		Args: func(cmd *cobra.Command, args []string) error {
			if force {
				return nil
			}
			return arity(1, many)(cmd, args)
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(id string) error {
				err := c.DeleteSandbox(cmd.Context(), id)
				if force && api.CodeOf(err) == api.CodeSandboxNotFound {
					return nil
				}
				return err
			})
		}),
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "succeed even if a sandbox has gone, or none is named")
	return cmd
}
