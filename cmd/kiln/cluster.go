package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

func newCluster() *cobra.Command {
	return newGroup("cluster", "See and manage the nodes of a fleet",
		newClusterLs(), newClusterCordon(), newClusterUncordon(), withStatus(newClusterDrain()), newClusterRemove(),
		withStatus(newClusterPrefetch()), withStatus(newClusterUpdate()), newClusterOutdated(), newClusterRenew(), newClusterCPUTemplate(),
	)
}

func newClusterLs() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List the nodes and their room",
		Long:    "List the nodes with the room that each last told the fleet of. AGE is how long ago it was measured.",
		Example: "  kiln cluster ls\n  kiln cluster ls --json | jq '.[] | select(.state == \"down\").id'",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			fleet, err := c.Cluster(cmd.Context())
			if err != nil {
				return err
			}
			header := []string{"ID", "STATE", "ADDRESS", "VERSION", "RUNNING", "FREE CPUS", "FREE MEMORY", "FREE DISK", "AGE", "LABELS"}
			return printList(cmd, fleet.Nodes, header, func(n api.ClusterNode) []string {
				return []string{
					n.ID, string(n.State), n.Address, n.Version, strconv.Itoa(n.Sandboxes),
					strconv.FormatInt(n.Capacity.CPU.Admissible, 10), size.Format(n.Capacity.Memory.Admissible), size.Format(n.Capacity.Disk.Admissible),
					(time.Duration(n.AgeSeconds) * time.Second).String(), labelsCell(n.Labels),
				}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newClusterCordon() *cobra.Command {
	return &cobra.Command{
		Use:     "cordon NODE...",
		Short:   "Have nodes take no new sandboxes",
		Long:    "Have nodes take no new sandboxes until they are uncordoned, even if they restart. Those that they have go on.",
		Example: "  kiln cluster cordon k3xq7a",
		Args:    nodeArgs(many),
		RunE:    callEach((*api.Client).Cordon),
	}
}

// nodeArgs takes from one to most ids. It refuses an empty one, as an unset variable
// gives, which the client would take for the node that it calls.
func nodeArgs(most int) cobra.PositionalArgs {
	return cobra.MatchAll(arity(1, most), func(_ *cobra.Command, args []string) error {
		for _, node := range args {
			if strings.TrimSpace(node) == "" {
				return usagef("a node's id is empty; `kiln cluster ls` lists them")
			}
		}
		return nil
	})
}

func newClusterUncordon() *cobra.Command {
	return &cobra.Command{
		Use:     "uncordon NODE...",
		Short:   "Have nodes take sandboxes again",
		Example: "  kiln cluster uncordon k3xq7a",
		Args:    nodeArgs(many),
		RunE:    callEach((*api.Client).Uncordon),
	}
}

func newClusterDrain() *cobra.Command {
	return &cobra.Command{
		Use:   "drain NODE",
		Short: "Cordon a node and move its sandboxes off",
		Long: `Cordon a node, move its running sandboxes to other nodes with their processes, and
wait until the store has its paused ones. A drain that was cut short can be run again.`,
		Example: "  kiln cluster drain k3xq7a",
		Args:    nodeArgs(1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return c.Drain(cmd.Context(), args[0], func(e api.DrainEvent) {
				if e.Error != nil {
					report(cmd, fmt.Errorf("%s stays: %w", e.Sandbox, e.Error))
				} else {
					_ = printLine(cmd, fmt.Sprintf("%s is %s on %s", e.Sandbox, e.State, e.Node))
				}
			})
		}),
	}
}

func newClusterRemove() *cobra.Command {
	return &cobra.Command{
		Use:     "remove NODE...",
		Short:   "Take nodes that are down out of the fleet for good",
		Long:    "Take nodes that are down out of the fleet for good. Drain and stop a node first: what only it has is given up.",
		Example: "  kiln cluster remove k3xq7a",
		Args:    nodeArgs(many),
		RunE:    callEach((*api.Client).RemoveNode),
	}
}

func newClusterPrefetch() *cobra.Command {
	var request api.PrefetchRequest
	cmd := &cobra.Command{
		Use:     "prefetch TEMPLATE",
		Short:   "Ready a template on nodes before their first create",
		Long:    "Have every ready node, or those chosen, fetch a template from the store, and print the id of each that has it.",
		Example: "  kiln cluster prefetch web:stable\n  kiln cluster prefetch base --memory 4G --node-label zone=a",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if request.Template = args[0]; request.Template == "" {
				return usagef("the template's name is empty")
			}
			nodes, err := c.Prefetch(cmd.Context(), request)
			for _, n := range nodes {
				if n.Error != nil {
					report(cmd, fmt.Errorf("node %s: %w", n.Node, n.Error))
					err = exitStatus(1)
				} else if err := printLine(cmd, n.Node); err != nil {
					return err
				}
			}
			return err
		}),
	}
	addSizeFlags(cmd.Flags(), &request.Size)
	addPlacementFlags(cmd.Flags(), &request.Placement)
	return cmd
}
