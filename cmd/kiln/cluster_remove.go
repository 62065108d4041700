package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newClusterRemove() *cobra.Command {
	return &cobra.Command{
		Use:     "remove NODE...",
		Short:   "Take nodes that are down out of the fleet for good",
		Long:    "Take nodes that are down out of the fleet for good. Drain and stop a node first: what only it has is given up.",
		Example: "  kiln cluster remove k3xq7a",
		Args:    nodeArgs(many),
		RunE:    callEach((*api.Client).RemoveNode),
	}
}
