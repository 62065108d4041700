package main

import "github.com/spf13/cobra"

func newHost() *cobra.Command {
	return newGroup("host", "Build, configure and update the host appliance",
		newHostStatus(), newHostLogs(), newHostReboot(), newHostUpdate(), newHostRollback(),
		newHostNewKey(), newHostCheckConfig(), newHostApplyConfig(), newHostConfirmConfig(),
		newHostBuild(), newHostInstall(), newHostBoot(),
	)
}
