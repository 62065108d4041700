package main

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newEvents() *cobra.Command {
	var (
		cursor         string
		follow, asJSON bool
	)
	cmd := &cobra.Command{
		Use:     "events [ID...]",
		Short:   "Watch sandboxes' life-cycle events",
		Long:    "Print the events of all sandboxes, or of those named, as they happen.",
		Example: "  kiln events\n  kiln events --json --cursor $cursor --follow=false",
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			for event, err := range c.Events(cmd.Context(), cursor, follow) {
				switch {
				case err != nil:
				case len(args) > 0 && !slices.Contains(args, event.Sandbox):
				case asJSON:
					err = json.NewEncoder(cmd.OutOrStdout()).Encode(event)
				default:
					words := []string{event.Time.Format(time.RFC3339), cmp.Or(event.Sandbox, event.Node), event.Type, event.Checkpoint, event.Reason}
					err = printLine(cmd, strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), "  "))
				}
				if err != nil {
					return err
				}
			}
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&cursor, "cursor", "", "start after the event that has `CURSOR`, not from now")
	flags.BoolVarP(&follow, "follow", "f", true, "wait for more events")
	flags.BoolVar(&asJSON, "json", false, "print each event as a line of JSON, with its cursor")
	return cmd
}
