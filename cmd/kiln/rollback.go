package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newRollback() *cobra.Command {
	request := api.RollbackRequest{Checkpoint: api.LatestCheckpoint}
	cmd := &cobra.Command{
		Use:   "rollback ID [CHECKPOINT]",
		Short: "Take a sandbox back to a checkpoint",
		Long: `Take a sandbox back to a checkpoint, by default its latest, and leave it running.
What it has done since is lost, unless a later checkpoint holds it.`,
		Example: "  kiln rollback $id\n  kiln rollback $id before-upgrade",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 2 {
				if request.Checkpoint = args[1]; request.Checkpoint == "" {
					return usagef("the checkpoint's name is empty")
				}
			}
			_, err := c.Rollback(cmd.Context(), args[0], request)
			return err
		}),
	}
	cmd.Flags().BoolVar(&request.Boot, "boot", false, "boot from the checkpoint's disk, with no processes")
	return cmd
}
