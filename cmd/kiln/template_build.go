package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/project"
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
	flags.IntVar(&b.request.MaxCPUs, "max-cpus", 0, "the most CPUs that a sandbox can grow to")
	flags.Var(bytesFlag(&b.request.MaxMemoryBytes), "max-memory", "the most memory that a sandbox can grow to")
	flags.BoolVar(&b.request.Publish, "publish", false, "make it available to all tenants")
	flags.BoolVar(&b.request.NoCache, "no-cache", false, "run every step and bake anew, even if nothing has changed")
	flags.VarP(labelsFlag(&b.request.Labels), "label", "l", "count what the build uses under this label")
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

func (b *buildFlags) buildCompose(cmd *cobra.Command, c *api.Client, dir string, files []string, args map[string]string) error {
	p, err := project.Load(cmd.Context(), dir, files)
	if err != nil {
		return err
	}
	for _, note := range p.Notes {
		progress(cmd)(note)
	}
	built, err := transfer.Compose(cmd.Context(), c, b.request, p, args, progress(cmd))
	if err != nil {
		return err
	}
	return printResult(cmd, built, b.request.Name)
}

func newTemplateBuild() *cobra.Command {
	var b buildFlags
	var composeFiles []string
	d := newDockerfileFlags(&b.request.Builder)
	cmd := &cobra.Command{
		Use:   "build NAME[:TAG] (DIR | --compose FILE | --image IMAGE | --checkpoint ID:CHECKPOINT)",
		Short: "Build a template from a Dockerfile, a Compose project, an image or a checkpoint",
		Long: `Build a template: follow the Dockerfile in DIR or convert the image, boot the result,
run --start, wait for --ready, and take a snapshot. The build gets its name only once
it has succeeded, and interrupting the command cancels it.

With --compose, the services come up under Docker in one sandbox, and DIR, if given, is
the project's folder. That needs "kiln template docker" first.

` + imageHelp,
		Example: `  kiln template build web . --autostart --build-arg VERSION=2
  kiln template build shop --compose compose.yaml --memory 4G
  kiln template build py --image python:3.13-slim --memory 1G
  kiln template build web --image oci:./out --start 'npm start' --ready 'curl -f localhost:3000'`,
		Args: arity(1, 2),
		PreRunE: func(_ *cobra.Command, args []string) error {
			dir, image, checkpoint := len(args) > 1 || len(composeFiles) > 0, b.request.Image != "", b.request.Checkpoint != nil
			if dir == (image || checkpoint) || image && checkpoint {
				return usagef("give one of a folder with a Dockerfile, --compose, --image or --checkpoint")
			}
			for _, name := range []string{"file", "target", "platform", "build-secret"} {
				if len(composeFiles) > 0 && d.set.Changed(name) {
					return usagef("--%s is for one Dockerfile; with --compose, say that in the service's build", name)
				}
			}
			if flag := d.given(); flag != "" && !dir {
				return usagef("--%s is for a build from a Dockerfile", flag)
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			if b.request.Name = args[0]; len(composeFiles) > 0 {
				return b.buildCompose(cmd, c, append(args, "")[1], composeFiles, d.file.Args)
			} else if len(args) == 1 {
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
	flags.StringArrayVar(&composeFiles, "compose", nil, "bring up the services of this Compose `FILE`; later ones override earlier ones")
	flags.VarPF(choice(&b.request.Init, api.InitAlways, api.InitAuto), "init", "", "start the image's systemd and its enabled services; with auto, only if it has one").NoOptDefVal = api.InitAlways
	flags.BoolVar(&b.request.SharedBake, "shared-bake", false, "with --publish, let all tenants start from this snapshot, so none waits for a bake of its own")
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
