package main

import "github.com/spf13/cobra"

func newCluster() *cobra.Command {
	return newGroup("cluster", "See and manage the nodes of a fleet",
		newClusterLs(), newClusterCordon(), newClusterUncordon(), slow(newClusterDrain()), newClusterRemove(),
		slow(newClusterPrefetch()), slow(newClusterUpdate()),
	)
}
