package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
)

func newCreate() *cobra.Command {
	var (
		request api.CreateRequest
		env     envFlags
	)
	cmd := &cobra.Command{
		Use:   "create [TEMPLATE | --checkpoint ID:CHECKPOINT]",
		Short: "Create a sandbox and print its id",
		Long: `Create a sandbox and print its id. TEMPLATE is NAME, NAME:TAG or a build id, and
by default "base". A size outside the template's range waits for a bake, the first time.`,
		Example: `  id=$(kiln create base)
  kiln create base --label task=42 --idle 10m --auto-resume
  kiln create web:stable --cpus 2 --memory 4G
  kiln create base --volume work:/work --volume data:/data:ro
  kiln create --checkpoint $id:latest`,
		Args: arity(0, 1),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if len(args) == 1 {
				if request.Template = args[0]; request.Template == "" {
					return usagef("the template's name is empty")
				}
				if request.Checkpoint != nil {
					return usagef("give a template or --checkpoint, not both")
				}
			}
			request.Env, err = env.read()
			return err
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			sandbox, err := c.CreateSandbox(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printResult(cmd, sandbox, sandbox.ID)
		}),
	}
	flags := cmd.Flags()
	flags.Var(checkpointFlag{&request.Checkpoint}, "checkpoint", "start from a sandbox's checkpoint")
	flags.VarP(labelsFlag(&request.Labels), "label", "l", "label the sandbox")
	flags.BoolVar(&request.Boot, "boot", false, "boot the disk instead of restoring the memory")
	flags.BoolVar(&request.NoPool, "no-pool", false, "restore the snapshot even if a warm pool has a guest")
	flags.StringVar(&request.IdempotencyKey, "idempotency-key", "", "a repeat with the same `KEY` returns the same sandbox")
	flags.BoolVar(&request.NoWait, "no-wait", false, "if the template must be baked first, start that and fail")
	addWaitForRoomFlag(flags, &request.WaitForRoomSeconds)
	addSizeFlags(flags, &request.Size)
	addPlacementFlags(flags, &request.Placement)
	env.add(flags)
	addLifecycleFlags(flags, &request.Lifecycle)
	flags.BoolVar(&request.Recover, "recover", false, "in a fleet, go on from its last checkpoint if its node dies")
	addAccessFlags(flags, &request.Access)
	addTokenFlag(flags, &request.Access)
	addSecretFlag(flags, &request.Secrets)
	addVolumeFlag(flags, &request.Volumes)
	addJSONFlag(flags)
	return cmd
}

func addSizeFlags(flags *pflag.FlagSet, size *api.Size) {
	addSizeFlagsOver(flags, size, "the template's")
}

func addSizeFlagsOver(flags *pflag.FlagSet, size *api.Size, usual string) {
	flags.IntVar(&size.CPUs, "cpus", 0, "virtual CPUs, if not "+usual)
	flags.Var(bytesFlag(&size.MemoryBytes), "memory", "memory, such as 512MiB or 2G, if not "+usual)
	flags.Var(bytesFlag(&size.DiskBytes), "disk", "room for what it writes, if not "+usual)
}

func addPlacementFlags(flags *pflag.FlagSet, placement *api.Placement) {
	flags.StringVar(&placement.Node, "node", "", "in a fleet, only the node with this `ID`, or \"this\"")
	flags.Var(labelsFlag(&placement.Labels), "node-label", "in a fleet, only a node with this label")
}
