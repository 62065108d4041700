package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newClusterCordon() *cobra.Command {
	return &cobra.Command{
		Use:     "cordon NODE...",
		Short:   "Have nodes take no new sandboxes",
		Long:    "Have nodes take no new sandboxes until they are uncordoned, even if they restart. Those that they have go on.",
		Example: "  kiln cluster cordon k3xq7a",
		Args:    nodeArgs(many),
		RunE:    callEach((*api.Client).Cordon),
	}
}

// nodeArgs takes from one to most ids. It refuses an empty one, as an unset variable
// gives, which the client would take for the node that it calls.
func nodeArgs(most int) cobra.PositionalArgs {
	return cobra.MatchAll(arity(1, most), func(_ *cobra.Command, args []string) error {
		for _, node := range args {
			if strings.TrimSpace(node) == "" {
				return usagef("a node's id is empty; `kiln cluster ls` lists them")
			}
		}
		return nil
	})
}
