package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

func newCheckpoint() *cobra.Command {
	var request api.CheckpointRequest
	cmd := &cobra.Command{
		Use:     "checkpoint ID [NAME]",
		Short:   "Keep a snapshot of a sandbox to go back to",
		Long:    "Keep a snapshot of a sandbox, which goes on running, and print the checkpoint's id.",
		Example: "  kiln checkpoint $id before-upgrade\n  kiln rollback $id before-upgrade",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) == 2 {
				request.Name = args[1]
			}
			checkpoint, err := c.CreateCheckpoint(cmd.Context(), args[0], request)
			if err != nil {
				return err
			}
			return printResult(cmd, checkpoint, checkpoint.ID)
		}),
	}
	addWaitFlag(cmd.Flags(), &request.Wait)
	addJSONFlag(cmd.Flags())
	cmd.AddCommand(newCheckpointLs(), newCheckpointRm())
	return cmd
}

func newCheckpointLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls ID",
		Short:   "List a sandbox's checkpoints, oldest first",
		Example: "  kiln checkpoint ls $id",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			checkpoints, err := c.ListCheckpoints(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			header := []string{"CHECKPOINT", "NAME", "HOLDS", "DURABILITY", "CREATED"}
			return printList(cmd, checkpoints, header, func(k api.Checkpoint) []string {
				name, holds := k.Name, "memory, disk"
				if k.Rolling {
					name = "(rolling)"
				}
				if k.DiskOnly {
					holds = "disk"
				}
				return []string{k.ID, name, holds, string(k.Durability), display.When(k.CreatedAt)}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newCheckpointRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm ID CHECKPOINT...",
		Short:   "Delete a sandbox's checkpoints",
		Example: "  kiln checkpoint rm $id before-upgrade",
		Args:    arity(2, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args[1:], func(checkpoint string) error {
				return c.DeleteCheckpoint(cmd.Context(), args[0], checkpoint)
			})
		}),
	}
}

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
	addWaitForRoomFlag(cmd.Flags(), &request.WaitForRoomSeconds)
	return cmd
}
