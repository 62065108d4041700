package main

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/node"
)

func newHostBoot() *cobra.Command {
	step := func(name, short string, run func(*hostsetup.Host, context.Context) error) *cobra.Command {
		return &cobra.Command{
			Use: name, Short: short, Example: "  kiln host boot " + name, Args: arity(0, 0),
			RunE: func(cmd *cobra.Command, _ []string) error {
				// These would replace the network and the name of any other host.
				if _, err := os.Stat(hostsetup.DefaultsFile); err != nil {
					return bootslot.ErrNotAppliance
				}
				return run(hostsetup.This(node.CheckConfig), cmd.Context())
			},
		}
	}
	cmd := newGroup("boot", "What the appliance's own units run",
		step("config", "Find the host's config", func(h *hostsetup.Host, ctx context.Context) error {
			return h.Find(ctx, os.Getenv("CREDENTIALS_DIRECTORY"), os.Stderr)
		}),
		newHostBootData(),
		step("apply", "Apply it", func(h *hostsetup.Host, ctx context.Context) error {
			// On any other host a disk's scheduling is for the operator, whom `kiln doctor` tells.
			if err := cgroup.WeighIO(systemDataDir); err != nil {
				fmt.Fprintln(os.Stderr, "tenants get no fair shares of a busy disk:", err)
			}
			return h.Apply(ctx)
		}),
		step("trial", "Try the config that the node was sent", (*hostsetup.Host).Try),
		step("revert", "Take that back, unless it was confirmed", (*hostsetup.Host).Revert),
		step("console", "Show the host's address and health on its consoles", (*hostsetup.Host).Console),
	)
	cmd.Hidden = true
	return cmd
}
