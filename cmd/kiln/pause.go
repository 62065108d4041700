package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newPause() *cobra.Command {
	var request api.PauseRequest
	cmd := &cobra.Command{
		Use:     "pause ID...",
		Short:   "Save sandboxes to disk and free their memory",
		Example: "  kiln pause $id\n  kiln pause --wait stored $id",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(id string) error {
				_, err := c.Pause(cmd.Context(), id, request)
				return err
			})
		}),
	}
	cmd.Flags().BoolVar(&request.DiskOnly, "disk-only", false, "keep the files but not the processes")
	addWaitFlag(cmd.Flags(), &request.Wait)
	return cmd
}
