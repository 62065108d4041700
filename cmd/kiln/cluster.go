package main

import "github.com/spf13/cobra"

func newCluster() *cobra.Command {
	return newGroup("cluster", "See and manage the nodes of a fleet",
		newClusterLs(), newClusterCordon(), newClusterUncordon(), withStatus(newClusterDrain()), newClusterRemove(),
		withStatus(newClusterPrefetch()), withStatus(newClusterUpdate()),
	)
}
