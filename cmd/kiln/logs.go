package main

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/attach"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
)

func newLogs() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:     "logs ID [PROCESS]",
		Short:   "Print a command's output, or a sandbox's console",
		Example: "  kiln logs $id\n  kiln logs -f $id $(kiln exec -d $id -- make)",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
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
	return cmd
}
