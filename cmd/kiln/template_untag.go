package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newTemplateUntag() *cobra.Command {
	return &cobra.Command{
		Use:     "untag NAME:TAG...",
		Short:   "Remove tags",
		Long:    "Remove tags. A build that has none left goes by its id until the node collects it, which it never does to one from a checkpoint.",
		Example: "  kiln template untag web:v1",
		Args:    arity(1, many),
		PreRunE: func(_ *cobra.Command, args []string) error {
			for _, arg := range args {
				if !strings.Contains(arg, ":") {
					return usagef("%q has no tag; write NAME:TAG", arg)
				}
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(ref string) error {
				name, tag, _ := strings.Cut(ref, ":")
				return c.UntagTemplate(cmd.Context(), name, tag)
			})
		}),
	}
}
