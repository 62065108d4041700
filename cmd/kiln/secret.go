package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func addSecretFlag(flags *pflag.FlagSet, to *[]api.SecretBinding) {}

func newSecret() *cobra.Command { return &cobra.Command{Use: "secret"} }
