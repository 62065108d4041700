package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
)

func newTemplateBase() *cobra.Command {
	return bakesOwnImage(api.BuildRequest{Name: api.DefaultTemplate}, template.BaseImage, &cobra.Command{
		Use:     "base",
		Short:   "Bake the default template",
		Long:    `Bake the default template, "base": Debian with bash, sudo, git, curl and Python.`,
		Example: "  kiln template base\n  kiln template base --cpus 2 --memory 2G",
	})
}

func newTemplateInterpreter() *cobra.Command {
	request := api.BuildRequest{Name: api.InterpreterTemplate, Autostart: true, ReadyTimeoutSeconds: 1800, Size: api.Size{MemoryBytes: 1 << 30}}
	return bakesOwnImage(request, template.InterpreterImage, &cobra.Command{
		Use:   "code-interpreter",
		Short: "Bake the template for E2B's code interpreter",
		Long: `Bake "code-interpreter-v1": the default template with a running Jupyter kernel, which
has imported NumPy, pandas and Matplotlib. It has 1 GiB of memory unless told otherwise.`,
		Example: "  kiln template code-interpreter --memory 2G",
	})
}

// bakesOwnImage completes a verb for one of the images that Kiln itself can make.
func bakesOwnImage(request api.BuildRequest, image func(context.Context, template.BaseOptions) (string, error), cmd *cobra.Command) *cobra.Command {
	var b buildFlags
	b.add(cmd.Flags())
	b.request = request // after the flags, which would clear it
	cmd.Long += "\nAn operator's is published to all tenants, unless --publish=false."
	cmd.Args = arity(0, 0)
	cmd.RunE = withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
		// The image takes a while to make, so learn first whether anyone will take it.
		n, err := c.Node(cmd.Context())
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("publish") {
			b.request.Publish = n.Scope == api.ScopeOperator && n.Tenant == api.DefaultTenant
		}
		if b.request.Image, err = image(cmd.Context(), template.BaseOptions{Progress: progress(cmd)}); err != nil {
			return err
		}
		return b.bake(cmd, c)
	})
	return cmd
}
