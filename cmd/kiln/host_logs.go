package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newHostLogs() *cobra.Command {
	var options api.HostLogOptions
	cmd := &cobra.Command{
		Use:     "logs",
		Short:   "Print an appliance's journal",
		Example: "  kiln host logs -f --unit kiln\n  kiln host logs --previous -n 1000",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			return printStream(cmd, c.HostLogs(cmd.Context(), options), func(e api.HostLogEntry) []string {
				return []string{e.Time.Format(time.RFC3339), e.Source + ": " + e.Message}
			})
		}),
	}
	flags := cmd.Flags()
	flags.StringVarP(&options.Unit, "unit", "u", "", "only those of systemd's `UNIT`")
	flags.StringVar(&options.Sandbox, "sandbox", "", "only the node's about the sandbox `ID`")
	flags.IntVarP(&options.Lines, "lines", "n", 200, "start `N` entries from the end")
	flags.BoolVar(&options.Previous, "previous", false, "those of the boot before this one")
	flags.BoolVarP(&options.Follow, "follow", "f", false, "wait for more")
	addJSONLinesFlag(flags)
	return cmd
}
