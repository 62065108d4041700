package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/display"
)

// ownTemplateVerbs bake the images that Kiln itself can make.
func ownTemplateVerbs() []*cobra.Command {
	const gib = 1 << 30
	return []*cobra.Command{
		bakesOwnImage(api.BuildRequest{Name: api.DefaultTemplate}, template.BaseImage, &cobra.Command{
			Use:     "base",
			Short:   "Bake the default template",
			Long:    `Bake the default template, "base": Debian with bash, sudo, git, curl, Python, editors and an SSH client.`,
			Example: "  kiln template base\n  kiln template base --cpus 2 --memory 2G --package tmux",
		}),
		bakesOwnImage(api.BuildRequest{Name: "dev", Size: api.Size{MemoryBytes: 2 * gib}}, template.DevImage, &cobra.Command{
			Use:     "dev",
			Short:   "Bake a template with compilers and Node.js",
			Long:    `Bake "dev": the default template with C and C++ compilers, CMake and Node.js. It has 2 GiB of memory unless told otherwise.`,
			Example: "  kiln template dev --package golang --package cargo",
		}),
		bakesOwnImage(api.BuildRequest{Name: api.DockerTemplate, Init: api.InitAlways, ReadyTimeoutSeconds: 1800, Size: api.Size{MemoryBytes: 2 * gib}},
			template.DockerImage, &cobra.Command{
				Use:   "docker",
				Short: "Bake a template with Docker running",
				Long: `Bake "docker-engine": the default template with systemd, Docker and Compose. A build with
--compose needs it. It has 2 GiB of memory unless told otherwise.`,
				Example: "  kiln template docker --disk 20G",
			}),
		bakesOwnImage(api.BuildRequest{Name: api.InterpreterTemplate, Autostart: true, ReadyTimeoutSeconds: 1800, Size: api.Size{MemoryBytes: gib}},
			template.InterpreterImage, &cobra.Command{
				Use:   "code-interpreter",
				Short: "Bake the template for E2B's code interpreter",
				Long: `Bake "code-interpreter-v1": the default template with Node.js, and a running Jupyter kernel that
has imported NumPy, pandas and Matplotlib. It has 1 GiB of memory unless told otherwise.`,
				Example: "  kiln template code-interpreter --memory 2G",
			}),
		bakesOwnImage(api.BuildRequest{Name: api.DesktopTemplate, Size: api.Size{CPUs: 2, MemoryBytes: 4 * gib}}, template.DesktopImage, &cobra.Command{
			Use:     "desktop",
			Short:   "Bake the template for E2B's desktop",
			Long:    `Bake "desktop": the default template with Xfce, Chromium, Firefox and noVNC. It has 2 CPUs and 4 GiB of memory unless told otherwise.`,
			Example: "  kiln template desktop --package libreoffice",
		}),
	}
}

func bakesOwnImage(request api.BuildRequest, image func(context.Context, template.BaseOptions) (string, error), cmd *cobra.Command) *cobra.Command {
	var b buildFlags
	var options template.BaseOptions
	b.add(cmd.Flags())
	b.request = request // after the flags, which would clear it
	cmd.Flags().StringSliceVar(&options.Packages, "package", nil, "install Debian's `PACKAGE` too")
	cmd.Long += "\nAn operator's is published to all tenants, unless --publish=false."
	cmd.Args = arity(0, 0)
	cmd.RunE = withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
		// The image takes a while to make, so learn first whether anyone will take it.
		n, err := c.Node(cmd.Context())
		if err != nil {
			return err
		}
		r := &b.request
		if !cmd.Flags().Changed("publish") {
			r.Publish = n.Scope == api.ScopeOperator && n.Tenant == api.DefaultTenant
		}
		// The interpreter reads its roots only when a cell needs them, and the node guards its port.
		r.SharedBake = r.Autostart && r.Publish && len(r.Secrets) == 0
		var stop func()
		options.Progress, stop = display.Pulse(progress(cmd))
		r.Image, err = image(cmd.Context(), options)
		if stop(); err != nil {
			return err
		}
		return b.bake(cmd, c)
	})
	return withStatus(cmd)
}
