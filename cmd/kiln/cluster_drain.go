package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newClusterDrain() *cobra.Command {
	return &cobra.Command{
		Use:   "drain NODE",
		Short: "Cordon a node and move its sandboxes off",
		Long: `Cordon a node, move its running sandboxes to other nodes with their processes, and
wait until the store has its paused ones. A drain that was cut short can be run again.`,
		Example: "  kiln cluster drain k3xq7a",
		Args:    nodeArgs(1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return c.Drain(cmd.Context(), args[0], func(e api.DrainEvent) {
				if e.Error != nil {
					report(cmd, fmt.Errorf("%s stays: %w", e.Sandbox, e.Error))
				} else {
					_ = printLine(cmd, fmt.Sprintf("%s is %s on %s", e.Sandbox, e.State, e.Node))
				}
			})
		}),
	}
}
