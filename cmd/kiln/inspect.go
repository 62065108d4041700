package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newInspect() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "inspect ID...",
		Short:   "Describe sandboxes in JSON",
		Example: "  kiln inspect $id | jq -r .state",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(id string) error {
				sandbox, err := c.GetSandbox(cmd.Context(), id)
				if err != nil {
					return err
				}
				return printJSON(cmd, sandbox)
			})
		}),
	}
	acceptJSONFlag(cmd.Flags())
	return cmd
}
