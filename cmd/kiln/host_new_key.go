package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/node"
)

func newHostNewKey() *cobra.Command {
	return &cobra.Command{
		Use:     "new-key",
		Short:   "Make an operator's key for a host config",
		Long:    "Print a new key, and on standard error the line of config that makes it the operator's.",
		Example: "  (umask 077; kiln host new-key >operator.key 2>rack1.toml)",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			key, hash := node.NewKey()
			fmt.Fprintf(cmd.ErrOrStderr(), "operator_key_sha256 = %q\n", hash)
			return printLine(cmd, key)
		},
	}
}
