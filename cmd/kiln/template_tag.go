package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newTemplateTag() *cobra.Command {
	return &cobra.Command{
		Use:   "tag TEMPLATE TAG...",
		Short: "Give a build tags",
		Long: `Give a build tags, which any other build of the same name loses. TEMPLATE is NAME,
NAME:TAG or a build id.`,
		Example: "  kiln template tag web:v2 stable\n  kiln template tag $build latest",
		Args:    arity(2, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			// The id keeps all the tags on one build, whatever is built meanwhile.
			t, err := c.GetTemplate(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return forEach(cmd, args[1:], func(tag string) error {
				_, err := c.TagTemplate(cmd.Context(), t.BuildID, strings.TrimPrefix(tag, t.Name+":"))
				return err
			})
		}),
	}
}
