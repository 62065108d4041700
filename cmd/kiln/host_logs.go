package main

import (
	"encoding/json"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newHostLogs() *cobra.Command {
	var (
		options api.HostLogOptions
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "logs",
		Short:   "Print an appliance's journal",
		Example: "  kiln host logs -f --unit kiln\n  kiln host logs --previous -n 1000",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			for entry, err := range c.HostLogs(cmd.Context(), options) {
				if err == nil && asJSON {
					err = json.NewEncoder(cmd.OutOrStdout()).Encode(entry)
				} else if err == nil {
					err = printLine(cmd, entry.Time.Format(time.RFC3339)+"  "+entry.Source+": "+entry.Message)
				}
				if err != nil {
					return err
				}
			}
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVarP(&options.Unit, "unit", "u", "", "only those of systemd's `UNIT`")
	flags.StringVar(&options.Sandbox, "sandbox", "", "only the node's about the sandbox `ID`")
	flags.IntVarP(&options.Lines, "lines", "n", 200, "start `N` entries from the end")
	flags.BoolVar(&options.Previous, "previous", false, "those of the boot before this one")
	flags.BoolVarP(&options.Follow, "follow", "f", false, "wait for more")
	flags.BoolVar(&asJSON, "json", false, "print each entry as a line of JSON")
	return cmd
}
