package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/hardware"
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
			if n.Asleep > 0 {
				facts = append(facts, []string{"Asleep", fmt.Sprint(n.Asleep)})
			}
			if n.Scope == api.ScopeOperator {
				facts = append(facts, []string{"Waiting for room", fmt.Sprint(n.Waiting)}, []string{"Refused", counts(n.Refused)}, []string{"Spare slots", fmt.Sprintf("%d of %d", n.Spares.Ready, n.Spares.Target)})
			}
			facts = append(facts, hardwareRows(n.Hardware)...)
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

func hardwareRows(h api.Hardware) (rows [][]string) {
	for _, a := range h.Arrays {
		rows = append(rows, []string{"Array " + a.Name, a.Level + ", " + hardware.DescribeArray(a)})
	}
	for _, d := range h.Drives {
		rows = append(rows, []string{"Drive " + d.Name, fmt.Sprintf("%s %s, %d%% worn, %d media errors", d.Model, d.Serial, d.PercentUsed, d.MediaErrors)})
	}
	if m := h.MemoryErrors; m != nil {
		rows = append(rows, []string{"Memory errors", fmt.Sprintf("%d corrected, %d uncorrected", m.Corrected, m.Uncorrected)})
	}
	if p := h.LastPanic; p != nil {
		rows = append(rows, []string{"Last panic", display.When(p.FoundAt) + ": " + p.Reason})
	}
	return rows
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
