package main

import "github.com/spf13/cobra"

func newHost() *cobra.Command {
	return newGroup("host", "Build, configure and update the host appliance",
		newHostStatus(), newHostLogs(), slow(newHostReboot()), slow(newHostUpdate()), slow(newHostRollback()),
		newHostNewKey(), newHostCheckConfig(), slow(newHostApplyConfig()), newHostConfirmConfig(),
		slow(newHostBuild()), newHostInstall(), newHostBoot(),
	)
}
