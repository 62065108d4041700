package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newTemplateBuilds() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "builds [NAME]",
		Short:   "List builds, unused ones too",
		Long:    "List builds, the newest first, with the sizes (CPUs/memory/disk) that each has a snapshot for.",
		Example: "  kiln template builds web",
		Args:    arity(0, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			builds, err := c.ListBuilds(cmd.Context(), strings.Join(args, ""))
			if err != nil {
				return err
			}
			return printList(cmd, builds, []string{"BUILD", "NAME", "TAGS", "CREATED", "SIZES"}, func(t api.Template) []string {
				var sizes []string
				for _, s := range t.Sizes {
					sizes = append(sizes, fmt.Sprintf("%d/%s/%s", s.CPUs, size.Format(s.MemoryBytes), size.Format(s.DiskBytes)))
				}
				return []string{t.BuildID, t.Name, strings.Join(t.Tags, ","), display.When(t.CreatedAt), strings.Join(sizes, ", ")}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}
