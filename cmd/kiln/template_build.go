package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
)

// buildFlags are shared by the verbs that bake a template.
type buildFlags struct {
	request api.BuildRequest
}

func (b *buildFlags) add(flags *pflag.FlagSet) {
	flags.IntVar(&b.request.CPUs, "cpus", 0, "virtual CPUs of each sandbox")
	flags.Var(bytesFlag(&b.request.MemoryBytes), "memory", "memory of each sandbox, such as 512MiB or 2G")
	flags.Var(bytesFlag(&b.request.DiskBytes), "disk", "room for what each sandbox writes")
	flags.BoolVar(&b.request.Publish, "publish", false, "make it available to all tenants")
	flags.BoolVar(&b.request.NoCache, "no-cache", false, "run every step and bake anew, even if nothing has changed")
	addWaitForRoomFlag(flags, &b.request.WaitForRoomSeconds)
	addSecretFlag(flags, &b.request.Secrets)
	addJSONFlag(flags)
}

func (b *buildFlags) bake(cmd *cobra.Command, c *api.Client) error {
	built, err := transfer.Bake(cmd.Context(), c, b.request, progress(cmd))
	if err != nil {
		return err
	}
	return printResult(cmd, built, built.Name)
}

func newTemplateBuild() *cobra.Command {
	var b buildFlags
	d := newDockerfileFlags(&b.request.Builder)
	cmd := &cobra.Command{
		Use:   "build NAME[:TAG] (DIR | --image IMAGE | --checkpoint ID:CHECKPOINT)",
		Short: "Build a template from a Dockerfile, an image or a checkpoint",
		Long: `Build a template: follow the Dockerfile in DIR or convert the image, boot the result,
run --start, wait for --ready, and take a snapshot. The build gets its name only once
it has succeeded, and interrupting the command cancels it.

` + imageHelp,
		Example: `  kiln template build web . --autostart --build-arg VERSION=2
  kiln template build py --image python:3.13-slim --memory 1G
  kiln template build web --image oci:./out --start 'npm start' --ready 'curl -f localhost:3000'`,
		Args: arity(1, 2),
		PreRunE: func(_ *cobra.Command, args []string) error {
			dir, image, checkpoint := len(args) > 1, b.request.Image != "", b.request.Checkpoint != nil
			if dir == (image || checkpoint) || image && checkpoint {
				return usagef("give one of a folder with a Dockerfile, --image or --checkpoint")
			}
			if flag := d.given(); flag != "" && !dir {
				return usagef("--%s is for a build from a Dockerfile", flag)
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if b.request.Name = args[0]; len(args) == 1 {
				return b.bake(cmd, c)
			}
			if err := d.readSecrets(cmd.InOrStdin()); err != nil {
				return err
			}
			b.request.Dockerfile, d.context.Dir = &d.file, args[1]
			d.file.NoCache, b.request.NoCache = b.request.NoCache, false // where every release looks for it
			built, err := transfer.Build(cmd.Context(), c, b.request, d.context, cmd.InOrStdin(), progress(cmd))
			if err != nil {
				return err
			}
			return printResult(cmd, built, args[0])
		}),
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&b.request.Tags, "tag", "t", nil, "give the build this `TAG` too")
	flags.StringVar(&b.request.Image, "image", "", "start from `IMAGE`")
	flags.Var(checkpointFlag{&b.request.Checkpoint}, "checkpoint", "start from a sandbox's checkpoint")
	flags.StringVar(&b.request.Start, "start", "", "leave `CMD` running in the snapshot: a script, or a JSON array")
	flags.StringVar(&b.request.Ready, "ready", "", "take the snapshot once `CMD` succeeds")
	flags.Var(secondsFlag(&b.request.ReadyTimeoutSeconds), "ready-timeout", "how long to wait for that (default 5m)")
	flags.BoolVar(&b.request.Autostart, "autostart", false, "start the image's ENTRYPOINT and CMD, and wait for its HEALTHCHECK")
	flags.Var(secondsFlag(&b.request.TimeoutSeconds), "timeout", "give up on the whole build after this long")
	flags.AddFlagSet(d.set)
	addEgressFlags(flags, &b.request.Egress)
	b.add(flags)
	return cmd
}
