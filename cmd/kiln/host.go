package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

func newHost() *cobra.Command {
	return newGroup("host", "Build, configure and update the host appliance",
		newHostStatus(), newHostLogs(), withStatus(newHostCheck()), withStatus(newHostReboot()), withStatus(newHostUpdate()), withStatus(newHostRollback()),
		newHostNewKey(), newHostNewRecoveryKey(), newHostUnlock(), newHostCheckConfig(), withStatus(newHostApplyConfig()), newHostConfirmConfig(),
		withStatus(newHostBuild()), newHostInstall(), newHostBoot(), newHostWaitForClock(),
	)
}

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
			if e := h.Encryption; e != nil {
				opener := map[bool]string{false: "the TPM, whatever boots", true: "the TPM, under these Secure Boot settings"}[e.SecureBoot]
				rows = append(rows, []string{"Data disk", "opened by " + opener}, []string{"Recovery", strings.Join(e.RecoveryRecipients, " ")})
			}
			rows = append(rows, hardwareRows(h.Hardware)...)
			for _, warning := range h.Warnings {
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
