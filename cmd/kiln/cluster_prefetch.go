package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newClusterPrefetch() *cobra.Command {
	var request api.PrefetchRequest
	cmd := &cobra.Command{
		Use:     "prefetch TEMPLATE",
		Short:   "Ready a template on nodes before their first create",
		Long:    "Have every ready node, or those chosen, fetch a template from the store, and print the id of each that has it.",
		Example: "  kiln cluster prefetch web:stable\n  kiln cluster prefetch base --memory 4G --node-label zone=a",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if request.Template = args[0]; request.Template == "" {
				return usagef("the template's name is empty")
			}
			nodes, err := c.Prefetch(cmd.Context(), request)
			for _, n := range nodes {
				if n.Error != nil {
					report(cmd, fmt.Errorf("node %s: %w", n.Node, n.Error))
					err = exitStatus(1)
				} else if err := printLine(cmd, n.Node); err != nil {
					return err
				}
			}
			return err
		}),
	}
	addSizeFlags(cmd.Flags(), &request.Size)
	addPlacementFlags(cmd.Flags(), &request.Placement)
	return cmd
}
