package main

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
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
		Use:   "events [ID...]",
		Short: "Show sandboxes' life-cycle events",
		Long: `Print the events of all sandboxes as they happen.

Given ids, print those sandboxes' history, and then their events until all are
deleted. A sandbox that has been deleted needs its whole id.`,
		Example: "  kiln events\n  kiln events $id --follow=false\n  kiln events --json --cursor $cursor --follow=false",
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if len(args) > 0 && cursor == "" {
				return printHistory(cmd, c, args, follow)
			}
			return printEvents(cmd, func(yield func(api.Event, error) bool) {
				for e, err := range c.Events(cmd.Context(), cursor, follow) {
					wanted := err != nil || len(args) == 0 || slices.Contains(args, e.Sandbox)
					if wanted && !yield(e, err) {
						return
					}
				}
			})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&cursor, "cursor", "", "start after the event that has `CURSOR`")
	flags.BoolVarP(&follow, "follow", "f", true, "wait for more events")
	flags.Bool("json", false, "print each event as a line of JSON")
	return cmd
}

func printEvents(cmd *cobra.Command, events iter.Seq2[api.Event, error]) error {
	return printStream(cmd, events, func(e api.Event) []string {
		return []string{e.Time.Format(time.RFC3339), cmp.Or(e.Sandbox, e.Volume, e.Node), e.Type, e.Checkpoint, e.Reason}
	})
}

// printHistory takes its cursor before the histories, so that no event falls between the two.
// One that is in both is printed once.
func printHistory(cmd *cobra.Command, c *api.Client, ids []string, follow bool) error {
	ctx, cursor := cmd.Context(), ""
	if follow {
		page, err := c.ListSandboxes(ctx, api.ListOptions{Limit: 1})
		if err != nil {
			return err
		}
		cursor = page.Cursor
	}
	return printEvents(cmd, func(yield func(api.Event, error) bool) {
		printed, living := map[string]bool{}, map[string]bool{}
		for _, id := range ids {
			history, err := c.History(ctx, id)
			if err != nil {
				yield(api.Event{}, err)
				return
			}
			if history.Unanswered != nil {
				progress(cmd)("kiln: the history lacks what happened on these nodes, which did not answer: " + strings.Join(history.Unanswered, ", "))
			}
			for _, e := range history.Events {
				if printed[eventKey(e)] = true; !yield(e, nil) {
					return
				}
			}
			if history.Deletion() == nil {
				living[id] = true
			}
		}
		if !follow || len(living) == 0 {
			return
		}
		for e, err := range c.Events(ctx, cursor, true) {
			wanted := err != nil || living[e.Sandbox] && !printed[eventKey(e)]
			if e.Type == api.EventDeleted {
				delete(living, e.Sandbox)
			}
			if wanted && !yield(e, err) || len(living) == 0 {
				return
			}
		}
	})
}

// eventKey is the same for an event in a history and in the stream.
func eventKey(e api.Event) string {
	return fmt.Sprintln(e.Sandbox, e.Node, e.Time.UnixNano(), e.Type, e.Checkpoint)
}
