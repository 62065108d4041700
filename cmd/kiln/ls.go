package main

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newLs() *cobra.Command {
	var (
		options = api.ListOptions{Limit: 1000}
		form    listFlags
	)
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List sandboxes",
		Example: "  kiln ls\n  kiln rm $(kiln ls -q --state failed --label task=42)",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			var sandboxes []api.Sandbox
			for sandbox, err := range c.Sandboxes(cmd.Context(), options) {
				if err != nil {
					return err
				}
				sandboxes = append(sandboxes, sandbox)
			}
			header := []string{"ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "CREATED", "EXPIRES", "LABELS"}
			return printList(cmd, form, sandboxes, header, sandboxRow)
		}),
	}
	flags := cmd.Flags()
	flags.Var(choice(&options.State, api.StateRunning, api.StatePaused, api.StateFailed), "state", "only those in this state")
	flags.StringVar(&options.Template, "template", "", "only those of the template `NAME`")
	flags.VarP(labelsFlag{&options.Labels}, "label", "l", "only those with this label")
	form.add(flags)
	return cmd
}

func sandboxRow(s api.Sandbox) []string {
	state := string(s.State)
	if s.Durability != "" {
		state += " (" + string(s.Durability) + ")"
	}
	var labels []string
	for _, key := range slices.Sorted(maps.Keys(s.Labels)) {
		labels = append(labels, key+"="+s.Labels[key])
	}
	return []string{
		s.ID, s.Template, state, strconv.Itoa(s.CPUs), size.Format(s.MemoryBytes),
		display.When(s.CreatedAt), display.When(s.ExpiresAt), display.Shorten(strings.Join(labels, ","), 80),
	}
}
