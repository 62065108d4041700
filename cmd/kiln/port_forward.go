package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func addIngressFlags(flags *pflag.FlagSet, to **api.Ingress) {}

func addLimitFlags(flags *pflag.FlagSet, to **api.Limits) {}

func newPortForward() *cobra.Command { return &cobra.Command{Use: "port-forward"} }
