package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newShell() *cobra.Command {
	var f commandFlags
	cmd := &cobra.Command{
		Use:     "shell [flags] ID",
		Short:   "Open a shell in a sandbox",
		Long:    "Open bash, or else sh, in a sandbox. It gets a terminal if you have one.",
		Example: "  kiln shell $id\n  kiln shell -u root $id < setup.sh",
		Args:    arity(1, 1),
		PreRunE: f.parse,
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return f.run(cmd, c, args[0])
		}),
	}
	f.add(cmd)
	return cmd
}
