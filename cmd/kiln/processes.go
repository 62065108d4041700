package main

import (
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/attach"
	"github.com/kilnvm/kiln/internal/display"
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

func newLogs() *cobra.Command {
	var follow bool
	var of service
	cmd := &cobra.Command{
		Use:     "logs ID [PROCESS]",
		Short:   "Print a command's or a service's output, or a sandbox's console",
		Example: "  kiln logs $id\n  kiln logs -f $id $(kiln exec -d $id -- make)",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if of != "" && len(args) == 2 {
				return usagef("name a command or a service, not both")
			} else if of != "" {
				status, err := attach.Run(cmd.Context(), c, args[0], of.request("logs", fmt.Sprintf("--follow=%t", follow)), streams(cmd))
				if err == nil && status != 0 {
					return exitStatus(1)
				}
				return of.explain(err)
			}
			if len(args) == 2 {
				return attach.Logs(cmd.Context(), c, args[0], args[1], follow, streams(cmd))
			}
			return attach.Console(cmd.Context(), c, args[0], follow, func(text string) error {
				_, err := io.WriteString(cmd.OutOrStdout(), display.Text(text))
				return err
			})
		}),
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the command ends, or the sandbox stops running")
	of.addFlag(cmd.Flags(), "print the log of")
	return cmd
}
