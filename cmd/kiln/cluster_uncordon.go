package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newClusterUncordon() *cobra.Command {
	return &cobra.Command{
		Use:     "uncordon NODE...",
		Short:   "Have nodes take sandboxes again",
		Example: "  kiln cluster uncordon k3xq7a",
		Args:    nodeArgs(many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(node string) error { return c.Uncordon(cmd.Context(), node) })
		}),
	}
}
