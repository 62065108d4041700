package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/uptime"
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
	say := func(line string) { fmt.Fprintln(os.Stderr, line) }
	cmd := newGroup("boot", "What the appliance's own units run",
		step("config", "Find the host's config", func(h *hostsetup.Host, ctx context.Context) error {
			return h.Find(ctx, os.Getenv("CREDENTIALS_DIRECTORY"), os.Stderr)
		}),
		step("data", "Find or make the data partition", func(h *hostsetup.Host, ctx context.Context) error { return h.OpenData(ctx, say) }),
		step("mirrors", "Keep the mirrored disks whole", func(h *hostsetup.Host, ctx context.Context) error {
			return hostsetup.Mirrors{On: h.Machine}.Keep(ctx, say)
		}),
		step("apply", "Apply it", func(h *hostsetup.Host, ctx context.Context) error {
			// On any other host a disk's scheduling is for the operator, whom `kiln doctor` tells.
			if err := cgroup.WeighIO(systemDataDir); err != nil {
				fmt.Fprintln(os.Stderr, "tenants get no fair shares of a busy disk:", err)
			}
			return h.Apply(ctx)
		}),
		step("trial", "Try the config that the node was sent", (*hostsetup.Host).Try),
		step("revert", "Take that back, unless it was confirmed", (*hostsetup.Host).Revert),
		step("check", "Run the check that the node was asked for", func(h *hostsetup.Host, ctx context.Context) error {
			checker := hostsetup.Checker{On: h.Machine}
			return checker.Run(func(request api.HostCheckRequest, progress func(api.HostCheck)) (api.HostCheck, error) {
				return checkThisHost(ctx, request, progress)
			})
		}),
		step("console", "Show the host's address and health on its consoles", func(h *hostsetup.Host, ctx context.Context) error {
			return hostsetup.Console{On: h.Machine}.Show(ctx)
		}),
	)
	cmd.Hidden = true
	return cmd
}

func newHostWaitForClock() *cobra.Command {
	// On a host that has been up for long, as when the package is installed, no answer is on its way.
	const patience, justBooted = 45 * time.Second, 10 * time.Minute
	return &cobra.Command{
		Use: "wait-for-clock", Short: "What kiln-clock.service runs", Example: "  kiln host wait-for-clock", Args: arity(0, 0), Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), patience)
			defer cancel()
			for uptime.Now() < justBooted && !uptime.Synchronised() {
				if retry.Sleep(ctx, 200*time.Millisecond) != nil {
					return fmt.Errorf("no time server has answered in %v; sandboxes get the time that the host has, and follow it once it is set", patience)
				}
			}
			return nil
		},
	}
}
