package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newFork() *cobra.Command {
	var request api.ForkRequest
	cmd := &cobra.Command{
		Use:     "fork ID",
		Short:   "Copy a sandbox, with its running processes",
		Long:    "Copy a running or paused sandbox, and print the id of each copy on a line.",
		Example: "  for copy in $(kiln fork -n 3 $id); do kiln exec $copy -- hostname; done",
		Args:    arity(1, 1),
		PreRunE: func(*cobra.Command, []string) error {
			if request.Count < 1 {
				return usagef("-n must be at least 1")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			copies, err := c.Fork(cmd.Context(), args[0], request)
			if err != nil {
				return err
			}
			return printList(cmd, copies, nil, sandboxRow)
		}),
	}
	flags := cmd.Flags()
	flags.IntVarP(&request.Count, "count", "n", 1, "how many copies, up to 100")
	flags.VarP(labelsFlag(&request.Labels), "label", "l", "label the copies, over the labels that they inherit")
	flags.BoolVar(&request.Boot, "boot", false, "boot the copies from the disk, with no processes")
	flags.StringVar(&request.IdempotencyKey, "idempotency-key", "", "a repeat with the same `KEY` returns the same copies")
	addWaitForRoomFlag(flags, &request.WaitForRoomSeconds)
	addSizeFlagsOver(flags, &request.Size, "the parent's")
	addJSONFlag(flags)
	return cmd
}
