package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newHostConfirmConfig() *cobra.Command {
	return &cobra.Command{
		Use:     "confirm-config",
		Short:   "Keep the config that an appliance is trying",
		Example: "  kiln host apply-config --no-confirm --within 10m rack1.toml\n  KILN_URL=https://192.0.2.11:7070 kiln host confirm-config",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			return c.ConfirmHostConfig(cmd.Context(), api.ConfirmConfigRequest{})
		}),
	}
}
