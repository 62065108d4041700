package main

import (
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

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
