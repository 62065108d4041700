package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func addEgressFlags(flags *pflag.FlagSet, to **api.EgressPolicy) {}

func newEgress() *cobra.Command { return &cobra.Command{Use: "egress"} }
