package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
	"github.com/kilnvm/kiln/imagebuild/template"
)

// buildFlags are shared by the verbs that bake a template.
type buildFlags struct {
	request api.BuildRequest
	json    bool
}

func (b *buildFlags) add(flags *pflag.FlagSet) {
	flags.IntVar(&b.request.CPUs, "cpus", 0, "virtual CPUs of each sandbox")
	flags.Var(bytesFlag{&b.request.MemoryBytes}, "memory", "memory of each sandbox, such as 512MiB or 2G")
	flags.Var(bytesFlag{&b.request.DiskBytes}, "disk", "room for what each sandbox writes")
	flags.BoolVar(&b.request.Publish, "publish", false, "make it available to all tenants")
	addSecretFlag(flags, &b.request.Secrets)
	addJSONFlag(flags, &b.json)
}

func (b *buildFlags) bake(cmd *cobra.Command, c *api.Client) error {
	built, err := transfer.Bake(cmd.Context(), c, b.request, progress(cmd))
	if err != nil {
		return err
	}
	return printResult(cmd, b.json, built, built.Name)
}

func newTemplateBuild() *cobra.Command {
	var b buildFlags
	cmd := &cobra.Command{
		Use:   "build NAME (--image IMAGE | --checkpoint ID:CHECKPOINT)",
		Short: "Bake a template from an image or a checkpoint",
		Long: `Bake a template: convert the image, boot it, run --start, wait for --ready, and
take a snapshot. It replaces a template of the same name once it has succeeded.

` + imageHelp,
		Example: `  kiln template build py --image python:3.13-slim --memory 1G
  kiln template build web --image oci:./out --start 'npm start' --ready 'curl -f localhost:3000'`,
		Args: arity(1, 1),
		PreRunE: func(*cobra.Command, []string) error {
			if (b.request.Image == "") == (b.request.Checkpoint == nil) {
				return usagef("give either --image or --checkpoint")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			b.request.Name = args[0]
			return b.bake(cmd, c)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&b.request.Image, "image", "", "start from `IMAGE`")
	flags.Var(checkpointFlag{&b.request.Checkpoint}, "checkpoint", "start from a sandbox's checkpoint")
	flags.StringVar(&b.request.Start, "start", "", "leave `CMD` running in the snapshot: a script, or a JSON array")
	flags.StringVar(&b.request.Ready, "ready", "", "take the snapshot once `CMD` succeeds")
	flags.Var(secondsFlag{&b.request.ReadyTimeoutSeconds}, "ready-timeout", "how long to wait for that (default 5m)")
	b.add(flags)
	return cmd
}

func newTemplateBase() *cobra.Command {
	var b buildFlags
	cmd := &cobra.Command{
		Use:   "base",
		Short: "Bake the default template",
		Long: `Bake the default template, "base": Debian with bash, sudo, git, curl and Python.
An operator's is published to all tenants, unless --publish=false.`,
		Example: "  kiln template base\n  kiln template base --cpus 2 --memory 2G",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			// The image takes a while to make, so learn first whether anyone will take it.
			n, err := c.Node(cmd.Context())
			if err != nil {
				return err
			}
			if !cmd.Flags().Changed("publish") {
				b.request.Publish = n.Scope == api.ScopeOperator && n.Tenant == api.DefaultTenant
			}
			b.request.Name = api.DefaultTemplate
			b.request.Image, err = template.BaseImage(cmd.Context(), template.BaseOptions{Progress: progress(cmd)})
			if err != nil {
				return err
			}
			return b.bake(cmd, c)
		}),
	}
	b.add(cmd.Flags())
	return cmd
}
