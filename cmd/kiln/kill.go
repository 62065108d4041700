package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newKill() *cobra.Command {
	var request api.SignalRequest
	cmd := &cobra.Command{
		Use:     "kill ID PROCESS...",
		Short:   "Signal commands in a sandbox",
		Long:    `Signal commands, and all that they started. PROCESS is an id from "kiln ps".`,
		Example: "  kiln kill $id $process\n  kiln kill -s HUP --group=false $id $process",
		Args:    arity(2, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args[1:], func(process string) error {
				return c.Signal(cmd.Context(), args[0], process, request)
			})
		}),
	}
	cmd.Flags().StringVarP(&request.Signal, "signal", "s", "KILL", "send `SIGNAL`, a name or a number")
	cmd.Flags().BoolVar(&request.Group, "group", true, "also signal all that the command started")
	return cmd
}
