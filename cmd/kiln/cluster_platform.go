package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/platforms"
)

func newClusterCPUTemplate() *cobra.Command {
	var labels map[string]string
	cmd := &cobra.Command{
		Use:   "cpu-template",
		Short: "Compute the CPU template that lets snapshots move among all nodes",
		Long: `Print the template that gives guests only those features of the CPU that every node has.
Name its file in each node's cpu_template. Sandboxes that start from then on can move
among them all, and those from before keep the CPU that they have.`,
		Example: "  kiln cluster cpu-template >cpu.json\n  kiln cluster cpu-template --node-label cpu=amd >amd.json",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			template, warnings, err := platforms.CPUTemplate(cmd.Context(), c, labels)
			if err != nil {
				return err
			}
			for _, warning := range warnings {
				fmt.Fprintln(cmd.ErrOrStderr(), "Warning:", warning)
			}
			return printJSON(cmd, template)
		}),
	}
	cmd.Flags().StringToStringVar(&labels, "node-label", nil, "only for the nodes with the label `NAME=VALUE`; may be repeated")
	return cmd
}

func newClusterOutdated() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "outdated",
		Short: "List the sandboxes that are on an earlier Firecracker than their nodes",
		Long: `List the sandboxes of all tenants that run, or would resume, on an earlier Firecracker than
their nodes have, and so lack its fixes. RENEWAL says what kiln cluster renew takes.`,
		Example: "  kiln cluster outdated",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			outdated, err := platforms.Outdated(cmd.Context(), c)
			if err != nil {
				return err
			}
			return printList(cmd, outdated, []string{"ID", "TENANT", "NODE", "STATE", "VMM", "NODE'S VMM", "RENEWAL"}, func(s platforms.Sandbox) []string {
				renewal := map[bool]string{false: "a pause", true: "a boot"}[s.NeedsBoot]
				return []string{s.ID, s.Tenant, s.Node, string(s.State), s.Platform.Version, s.NodeVMM, renewal}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newClusterRenew() *cobra.Command {
	var boot bool
	cmd := &cobra.Command{
		Use:   "renew [SANDBOX...]",
		Short: "Move outdated sandboxes on to their nodes' Firecracker",
		Long: `Move the named sandboxes, or all that are outdated, on to their nodes' Firecracker, and print
the id of each. Within one snapshot format that takes a pause and a resume, and processes
go on. No memory passes from one format to another: with --boot such a sandbox is booted
from its disk, and its processes end.`,
		Example: "  kiln cluster renew\n  kiln cluster renew --boot $(kiln cluster outdated -q)",
		Args:    arity(0, many),
		RunE:    withClient(func(cmd *cobra.Command, c *api.Client, ids []string) error { return renew(cmd, c, ids, boot) }),
	}
	cmd.Flags().BoolVar(&boot, "boot", false, "also those that lose their processes by it")
	return cmd
}

func renew(cmd *cobra.Command, c *api.Client, ids []string, boot bool) error {
	outdated, err := platforms.Outdated(cmd.Context(), c)
	if err != nil {
		return err
	}
	byID, all := map[string]platforms.Sandbox{}, len(ids) == 0
	for _, s := range outdated {
		if byID[s.ID] = s; all {
			ids = append(ids, s.ID)
		}
	}
	return forEach(cmd, ids, func(id string) error {
		switch s, ok := byID[id]; {
		case !ok:
			return fmt.Errorf("%s is not among `kiln cluster outdated`", id)
		case s.NeedsBoot && !boot:
			return fmt.Errorf("%s has the snapshot format %s, which it can leave only by a boot; give --boot to end its processes", id, s.Platform.Format)
		default:
			if err := s.Renew(cmd.Context(), c); err != nil {
				return fmt.Errorf("%s: %w", id, err)
			}
			return printLine(cmd, id)
		}
	})
}
