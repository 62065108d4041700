package main

import (
	"path/filepath"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/rollout"
	"github.com/kilnvm/kiln/internal/cache"
)

func newClusterUpdate() *cobra.Command {
	var (
		u      rollout.Update
		dryRun bool
	)
	cmd := &cobra.Command{
		Use:   "update BUNDLE",
		Short: "Move a fleet's appliances to another release",
		Long: `Update one host as a canary, watch it, and then update the rest a few at a time. Each
gets the bundle, is drained, reboots, and takes sandboxes again. The first failure stops
the update, and the same command goes on from where it stopped.`,
		Example: "  kiln cluster update kiln-2026.3.bundle --dry-run\n  kiln cluster update kiln-2026.3.bundle --at-once 5",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if u.AtOnce < 1 || u.Soak < 0 {
				return usagef("--at-once is at least 1, and --soak cannot be negative")
			}
			dir, err := cache.Dir()
			if err != nil {
				return err
			}
			var printing sync.Mutex
			u.Client, u.Bundle, u.MarkDir = c.OnNode(""), args[0], filepath.Join(dir, "cordoned-for-update")
			u.Say = func(line string) {
				printing.Lock()
				defer printing.Unlock()
				progress(cmd)(line)
			}
			plan, err := u.Plan(cmd.Context())
			if err == nil {
				err = printPlan(cmd, plan)
			}
			if err != nil || dryRun {
				return err
			}
			return u.Run(cmd.Context(), plan)
		}),
	}
	flags := cmd.Flags()
	flags.BoolVar(&dryRun, "dry-run", false, "only print the plan, and count the snapshots that would lose their last compatible node")
	flags.IntVar(&u.AtOnce, "at-once", 1, "after the canary, update `N` hosts at a time")
	flags.DurationVar(&u.Soak, "soak", time.Minute, "watch the canary for this long")
	flags.BoolVar(&u.NoDrain, "no-drain", false, "pause sandboxes for their host's reboot instead of moving them")
	flags.BoolVar(&u.Force, "force", false, "go on even if snapshots would lose their last compatible node")
	addPlacementFlags(flags, &u.Only)
	addJSONFlag(flags)
	return cmd
}

func printPlan(cmd *cobra.Command, plan *rollout.Plan) error {
	if isOn(cmd, "json") {
		return printJSON(cmd, plan)
	}
	err := printList(cmd, plan.Steps, []string{"NODE", "RUNS", "TO " + plan.Version}, func(s rollout.Step) []string {
		if s.Canary {
			s.Action += ", as the canary"
		}
		return []string{s.Node, s.Version, string(s.Action)}
	})
	if err != nil {
		return err
	}
	return printLine(cmd, plan.Stranded.String())
}
