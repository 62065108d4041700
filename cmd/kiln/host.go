package main

import "github.com/spf13/cobra"

func newHost() *cobra.Command {
	return newGroup("host", "Build, configure and update the host appliance",
		newHostStatus(), newHostLogs(), withStatus(newHostReboot()), withStatus(newHostUpdate()), withStatus(newHostRollback()),
		newHostNewKey(), newHostCheckConfig(), withStatus(newHostApplyConfig()), newHostConfirmConfig(),
		withStatus(newHostBuild()), newHostInstall(), newHostBoot(),
	)
}
