package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/hostwait"
)

func newHostReboot() *cobra.Command {
	var r rebootFlags
	cmd := &cobra.Command{
		Use:     "reboot",
		Short:   "Pause an appliance's sandboxes, reboot it, and resume them",
		Example: "  kiln host reboot",
		Args:    arity(0, 0),
		RunE:    withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error { return r.reboot(cmd, c) }),
	}
	r.add(cmd)
	return cmd
}

type rebootFlags struct{ force, noWait bool }

func (r *rebootFlags) add(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&r.force, "force", false, "go on even if sandboxes would lose their processes")
	cmd.Flags().BoolVar(&r.noWait, "no-wait", false, "return once the reboot has begun")
}

func (r *rebootFlags) reboot(cmd *cobra.Command, c *api.Client) error {
	progress(cmd)("Pausing the sandboxes and rebooting")
	before, err := c.RebootHost(cmd.Context(), api.ForceRequest{Force: r.force})
	if err != nil || r.noWait {
		return err
	}
	after, err := hostwait.Rebooted(cmd.Context(), c, before, progress(cmd))
	if err != nil {
		return err
	}
	return printLine(cmd, after.Running.Version)
}

// changeFlags are those of a change of release.
type changeFlags struct {
	rebootFlags
	noReboot bool
}

func (f *changeFlags) add(cmd *cobra.Command) {
	f.rebootFlags.add(cmd)
	cmd.Flags().BoolVar(&f.noReboot, "no-reboot", false, "only prepare the next boot")
}

func (f *changeFlags) finish(cmd *cobra.Command, c *api.Client, change *api.HostChange) error {
	for _, warning := range change.Warnings {
		progress(cmd)("Warning: " + warning)
	}
	progress(cmd)("The next boot runs " + change.Next.Version + " from slot " + change.Next.Name)
	if f.noReboot || change.Next.State != api.SlotNext {
		return nil
	}
	return f.reboot(cmd, c)
}
