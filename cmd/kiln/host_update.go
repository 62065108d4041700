package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/hostwait"
)

func newHostUpdate() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "update BUNDLE",
		Short: "Move an appliance to another release",
		Long: `Send a signed bundle to the host's other boot slot, pause the sandboxes, and reboot. The
sandboxes resume once the new release has run a scratch sandbox. If it cannot, the
host returns to the old release by itself, and the exit status is 1.`,
		Example: "  kiln host update kiln-2026.3.bundle",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			bundle, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer bundle.Close()
			progress(cmd)("Sending " + args[0])
			change, err := c.UpdateHost(cmd.Context(), bundle, flags.force)
			if err != nil {
				return err
			}
			return flags.finish(cmd, c, change)
		}),
	}
	flags.add(cmd)
	return cmd
}

func newHostRollback() *cobra.Command {
	var flags changeFlags
	cmd := &cobra.Command{
		Use:   "rollback",
		Short: "Return an appliance to its other release",
		Long: `Reboot into the release in the other boot slot, as an update does. If that slot holds an
update that has not been booted, withdraw it instead.`,
		Example: "  kiln host rollback",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			change, err := c.RollbackHost(cmd.Context(), api.ForceRequest{Force: flags.force})
			if err != nil {
				return err
			}
			return flags.finish(cmd, c, change)
		}),
	}
	flags.add(cmd)
	return cmd
}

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
