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
		RunE:    callEach((*api.Client).Uncordon),
	}
}
