package main

import (
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newTemplate() *cobra.Command {
	return newGroup("template", "Bake and manage templates",
		withStatus(newTemplateBuild()), withStatus(newTemplateBase()), withStatus(newTemplateInterpreter()), newTemplateLs(), newTemplateBuilds(), newTemplateLogs(), newTemplateInspect(),
		newTemplateTag(), newTemplateUntag(), withStatus(newTemplatePush()), withStatus(newTemplatePull()), newTemplateRm())
}

func newTemplateLs() *cobra.Command {
	var form listFlags
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List templates",
		Example: "  kiln template ls",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			templates, err := c.ListTemplates(cmd.Context())
			if err != nil {
				return err
			}
			if form.quiet && !form.json {
				templates = slices.CompactFunc(templates, func(a, b api.Template) bool { return a.Name == b.Name })
			}
			header := []string{"NAME", "TAGS", "CPUS", "MEMORY", "DISK", "KERNEL", "PUBLISHED", "CREATED", "IMAGE"}
			return printList(cmd, form, templates, header, func(t api.Template) []string {
				return []string{
					t.Name, strings.Join(t.Tags, ","), strconv.Itoa(t.CPUs), size.Format(t.MemoryBytes), size.Format(t.DiskBytes),
					t.Kernel.Flavor, strconv.FormatBool(t.Published), display.When(t.CreatedAt), t.Image,
				}
			})
		}),
	}
	form.add(cmd.Flags())
	return cmd
}

func newTemplateInspect() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "inspect TEMPLATE...",
		Short:   "Describe templates in JSON",
		Example: "  kiln template inspect base | jq .kernel",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(name string) error {
				template, err := c.GetTemplate(cmd.Context(), name)
				if err != nil {
					return err
				}
				return printJSON(cmd, template)
			})
		}),
	}
	acceptJSONFlag(cmd.Flags())
	return cmd
}

func newTemplateRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm (NAME | BUILD | NAME:TAG)...",
		Short:   "Delete templates",
		Long:    "Delete all builds of a name, one build by its id, or only a tag. Sandboxes go on.",
		Example: "  kiln template rm web",
		Args:    arity(1, many),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			return forEach(cmd, args, func(name string) error { return c.DeleteTemplate(cmd.Context(), name) })
		}),
	}
}
