package main

import "github.com/spf13/cobra"

func newHost() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "host",
		Short:   "Build, configure and update the host appliance",
		Example: "  kiln host --help",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usagef("%s has no command %q", cmd.CommandPath(), args[0])
			}
			return cmd.Help()
		},
	}
	cmd.AddCommand()
	return cmd
}
