package main

import (
	"cmp"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newEvents() *cobra.Command {
	var (
		cursor string
		follow bool
	)
	cmd := &cobra.Command{
		Use:     "events [ID...]",
		Short:   "Watch sandboxes' life-cycle events",
		Long:    "Print the events of all sandboxes, or of those named, as they happen.",
		Example: "  kiln events\n  kiln events --json --cursor $cursor --follow=false",
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			selected := func(yield func(api.Event, error) bool) {
				for e, err := range c.Events(cmd.Context(), cursor, follow) {
					wanted := err != nil || len(args) == 0 || slices.Contains(args, e.Sandbox)
					if wanted && !yield(e, err) {
						return
					}
				}
			}
			return printStream(cmd, selected, func(e api.Event) []string {
				return []string{e.Time.Format(time.RFC3339), cmp.Or(e.Sandbox, e.Node), e.Type, e.Checkpoint, e.Reason}
			})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&cursor, "cursor", "", "start after the event that has `CURSOR`, not from now")
	flags.BoolVarP(&follow, "follow", "f", true, "wait for more events")
	flags.Bool("json", false, "print each event as a line of JSON, with its cursor")
	return cmd
}
