package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/oneshot"
)

func newRun() *cobra.Command {
	var (
		f       commandFlags
		create  api.CreateRequest
		verbose bool
	)
	cmd := &cobra.Command{
		Use:   "run [flags] TEMPLATE [--] [CMD...]",
		Short: "Run a command in a new sandbox, and delete it",
		Long: `Create a sandbox, run a command or else a shell in it, and delete it.

` + statusHelp,
		Example: `  kiln run base -- python -c 'print(6 * 7)'
  kiln run -i base -- python < script.py
  kiln run base`,
		Args:    arity(1, many),
		PreRunE: f.parse,
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			create.Template = args[0]
			began, created := time.Now(), showStatus(cmd)
			defer created()
			return oneshot.With(cmd.Context(), c, create, func(sandbox *api.Sandbox) error {
				if created(); verbose {
					progress(cmd)(fmt.Sprintf("kiln: created %s in %s (%s, %s)", sandbox.ID,
						time.Since(began).Round(100*time.Microsecond), sandbox.StartedFrom, sandbox.Platform.VMM))
				}
				return f.run(cmd, c, sandbox.ID)
			})
		}),
	}
	f.add(cmd)
	f.addStreams(cmd)
	flags := cmd.Flags()
	flags.VarP(labelsFlag(&create.Labels), "label", "l", "label the sandbox")
	flags.BoolVar(&create.Boot, "boot", false, "boot the template's disk instead of restoring its memory")
	addWaitForRoomFlag(flags, &create.WaitForRoomSeconds)
	addSizeFlags(flags, &create.Size)
	addVolumeFlag(flags, &create.Volumes)
	addAccessFlags(flags, &create.Access)
	addTokenFlag(flags, &create.Access)
	addSecretFlag(flags, &create.Secrets)
	flags.BoolVarP(&verbose, "verbose", "v", false, "say on standard error how long the sandbox took to create")
	return cmd
}
