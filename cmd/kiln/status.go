package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newStatus() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show the node and its room for more sandboxes",
		Example: "  kiln status\n  kiln status --json | jq .capacity.memory.admissible",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			n, err := c.Node(cmd.Context())
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, n)
			}
			facts := [][]string{
				{"Node", n.ID},
				{"Version", n.Version},
				{"VMM", n.Platform.VMM + " " + n.Platform.Version},
				{"Network", n.Platform.Network},
				{"Key", fmt.Sprintf("%s, acting as %s", n.Scope, n.Tenant)},
				{"Sandboxes", counts(n.Sandboxes)},
			}
			if n.Scope == api.ScopeOperator {
				facts = append(facts, []string{"Waiting for room", fmt.Sprint(n.Waiting)}, []string{"Refused", counts(n.Refused)}, []string{"Spare slots", fmt.Sprintf("%d of %d", n.Spares.Ready, n.Spares.Target)})
			}
			for _, warning := range n.Warnings {
				facts = append(facts, []string{"Warning", warning})
			}
			out := cmd.OutOrStdout()
			if err := display.Table(out, facts); err != nil || n.Scope != api.ScopeOperator {
				return err
			}
			fmt.Fprintln(out)
			return display.Table(out, [][]string{
				{"", "TOTAL", "RESERVED", "USED", "ADMISSIBLE"},
				resourceRow("CPUs", n.Capacity.CPU, func(n int64) string { return strconv.FormatInt(n, 10) }),
				resourceRow("Memory", n.Capacity.Memory, size.Format),
				resourceRow("Disk", n.Capacity.Disk, size.Format),
			})
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}

func resourceRow(name string, r api.Resource, format func(int64) string) []string {
	return []string{name, format(r.Total), format(r.Reserved), format(r.Used), format(r.Admissible)}
}

func counts[K ~string](byKind map[K]int) string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		if byKind[kind] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", byKind[kind], kind))
		}
	}
	if parts == nil {
		return "none"
	}
	return strings.Join(parts, ", ")
}
