package main

import (
	"errors"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
	"github.com/kilnvm/kiln/internal/display"
)

func newHostInstall() *cobra.Command {
	var installer hostdisk.Installer
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install the appliance on a disk of this machine",
		Long: `Install the appliance, and the config that it booted with, on a disk of this
machine. A network boot runs this by itself. Without --disk it obeys [install] in
the config, or else asks. A disk that holds data is refused unless you say so.`,
		Example: "  kiln host install --disk 'transport=nvme, smallest'\n  kiln host install --disk /dev/sda --wipe",
		Args:    arity(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if installer.System, err = hostdisk.Payload(); err != nil {
				return err
			}
			switch config, err := hostconfig.Booted(); {
			case err == nil:
				if installer.System.ESP[hostconfig.ESPFile], err = os.ReadFile(hostconfig.BootFile); err != nil {
					return err
				}
				// A host that refused its config at its first boot could not be sent another.
				if _, err := hostconfig.Parse("the config", installer.System.ESP[hostconfig.ESPFile], nil); err != nil {
					return err
				}
				if err := config.CheckInstall(); err != nil {
					return err
				}
				if installer.Mirror = config.System.Mirror; installer.Disk == "" {
					installer.Disk, installer.Wipe = config.Install.Disk, installer.Wipe || config.Install.Wipe
				}
			case !errors.Is(err, fs.ErrNotExist):
				return err
			}
			if display.IsTerminal(os.Stdin) {
				installer.Answers = cmd.InOrStdin()
			}
			installer.Say = progress(cmd)
			return installer.Run(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&installer.Disk, "disk", "", "install on the disk that `RULE` picks")
	cmd.Flags().BoolVar(&installer.Wipe, "wipe", false, "erase that disk if it holds data")
	return cmd
}
