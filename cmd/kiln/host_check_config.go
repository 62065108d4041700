package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/node"
)

func newHostCheckConfig() *cobra.Command {
	return &cobra.Command{
		Use:     "check-config FILE...",
		Short:   "Check a host config, with no host",
		Long:    "Check a host config as every machine that it could serve would read it.",
		Example: "  kiln host check-config rack1.toml",
		Args:    arity(1, many),
		RunE: func(cmd *cobra.Command, args []string) error {
			return forEach(cmd, args, func(file string) error {
				text, err := os.ReadFile(file)
				if err != nil {
					return err
				}
				rack, err := hostconfig.Parse(file, text, node.CheckConfig)
				if err != nil {
					return err
				}
				return printLine(cmd, fmt.Sprintf("%s is valid; machines with settings of their own: %d", file, rack.Machines()))
			})
		},
	}
}
