package main

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newLs() *cobra.Command {
	options := api.ListOptions{Limit: 1000}
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List sandboxes",
		Example: "  kiln ls\n  kiln rm $(kiln ls -q --state failed --label task=42)",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			var sandboxes []api.Sandbox
			for sandbox, err := range c.Sandboxes(cmd.Context(), options) {
				if api.CodeOf(err) == api.CodeNodeUnreachable && os.Getenv("KILN_NODE") == "" {
					report(cmd, err) // the other nodes' sandboxes are still worth showing
					break
				} else if err != nil {
					return err
				}
				sandboxes = append(sandboxes, sandbox)
			}
			header := []string{"ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "CREATED", "EXPIRES", "LABELS"}
			return printList(cmd, sandboxes, header, sandboxRow)
		}),
	}
	flags := cmd.Flags()
	flags.Var(choice(&options.State, api.StateRunning, api.StatePaused, api.StateFailed, api.StateUnavailable), "state", "only those in this state")
	flags.StringVar(&options.Template, "template", "", "only those of the template `NAME`")
	flags.VarP(labelsFlag(&options.Labels), "label", "l", "only those with this label")
	addListFlags(flags)
	return cmd
}

func sandboxRow(s api.Sandbox) []string {
	state := string(s.State)
	if s.Durability != "" {
		state += " (" + string(s.Durability) + ")"
	}
	return []string{
		s.ID, s.Template, state, strconv.Itoa(s.CPUs), size.Format(s.MemoryBytes),
		display.When(s.CreatedAt), display.When(s.ExpiresAt), labelsCell(s.Labels),
	}
}

func labelsCell(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return display.Shorten(strings.Join(pairs, ","), 80)
}
