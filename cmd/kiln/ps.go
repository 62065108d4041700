package main

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
)

func newPs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ps ID",
		Short:   "List the commands run in a sandbox",
		Long:    "List the commands that run in a sandbox, and the ended ones that it remembers.",
		Example: "  kiln ps $id",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			processes, err := c.ListProcesses(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			header := []string{"PROCESS", "PID", "USER", "STATE", "STARTED", "COMMAND"}
			return printList(cmd, processes, header, func(p api.Process) []string {
				return []string{
					p.ID, strconv.Itoa(p.PID), display.Shorten(p.User, 32), processState(p.Exit),
					display.When(p.StartedAt), display.Shorten(display.Command(p.Command), 80),
				}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func processState(exit *api.Exit) string {
	switch {
	case exit == nil:
		return "running"
	case exit.TimedOut:
		return "timed out"
	case exit.OutOfMemory:
		return "out of memory"
	}
	return fmt.Sprintf("exited %d", exit.Code)
}
