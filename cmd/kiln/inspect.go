package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newInspect() *cobra.Command {
	return inspecting((*api.Client).GetSandbox, &cobra.Command{
		Use:     "inspect ID...",
		Short:   "Describe sandboxes in JSON",
		Example: "  kiln inspect $id | jq -r .state",
	})
}
