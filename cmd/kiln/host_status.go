package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
)

func newHostStatus() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show an appliance's releases, config and health",
		Example: "  kiln host status\n  kiln host status --json | jq -r .running.version",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			h, err := c.Host(cmd.Context())
			if err != nil {
				return err
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, h)
			}
			config := fmt.Sprintf("%s (%.12s)", h.Config.Source, h.Config.SHA256)
			if !h.Config.ConfirmBy.IsZero() {
				config += ", on trial until " + h.Config.ConfirmBy.Format(time.RFC3339)
			}
			rows := [][]string{
				{"Host", h.Hostname},
				{"Addresses", strings.Join(h.Addresses, " ")},
				{"Booted", display.When(h.BootedAt)},
				{"Running", describeSlot(h.Running)},
				{"Other", describeSlot(h.Other)},
				{"Config", config},
				{"Fingerprint", h.Config.Fingerprint},
				{"Bad config", h.Config.Fault},
				{"Reverted", h.Config.Reverted},
				{"Not ready", h.NotReady},
				{"Failed units", strings.Join(h.FailedUnits, " ")},
			}
			for _, warning := range h.Config.Warnings {
				rows = append(rows, []string{"Warning", warning})
			}
			return display.Table(cmd.OutOrStdout(), slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}

func describeSlot(s api.Slot) string {
	if s.State == api.SlotEmpty {
		return "slot " + s.Name + ", empty"
	}
	return fmt.Sprintf("slot %s, %s: %s, with Linux %s and Firecracker %s", s.Name, s.State, s.Version, s.HostKernel, s.Firecracker)
}
