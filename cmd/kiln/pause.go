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

func newResume() *cobra.Command {
	var request api.ResumeRequest
	cmd := &cobra.Command{
		Use:     "resume ID...",
		Short:   "Start paused sandboxes where they left off",
		Example: "  kiln resume $id\n  kiln resume --boot $id",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(id string) error {
				_, err := c.Resume(cmd.Context(), id, request)
				return err
			})
		}),
	}
	cmd.Flags().BoolVar(&request.Boot, "boot", false, "boot from the disk, giving up the processes; also revives a failed sandbox")
	addSizeFlagsOver(cmd.Flags(), &request.Size, "as before")
	addWaitForRoomFlag(cmd.Flags(), &request.WaitForRoomSeconds)
	return cmd
}
