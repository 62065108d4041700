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
			if isOn(cmd, "quiet") && !isOn(cmd, "json") {
				templates = slices.CompactFunc(templates, func(a, b api.Template) bool { return a.Name == b.Name })
			}
			header := []string{"NAME", "TAGS", "CPUS", "MEMORY", "DISK", "KERNEL", "PUBLISHED", "CREATED", "IMAGE"}
			return printList(cmd, templates, header, func(t api.Template) []string {
				return []string{
					t.Name, strings.Join(t.Tags, ","), strconv.Itoa(t.CPUs), size.Format(t.MemoryBytes), size.Format(t.DiskBytes),
					t.Kernel.Flavor, strconv.FormatBool(t.Published), display.When(t.CreatedAt), t.Image,
				}
			})
		}),
	}
	addListFlags(cmd.Flags())
	return cmd
}

func newTemplateInspect() *cobra.Command {
	return inspecting((*api.Client).GetTemplate, &cobra.Command{
		Use:     "inspect TEMPLATE...",
		Short:   "Describe templates in JSON",
		Example: "  kiln template inspect base | jq .kernel",
	})
}

func newTemplateRm() *cobra.Command {
	return &cobra.Command{
		Use:     "rm (NAME | BUILD | NAME:TAG)...",
		Short:   "Delete templates",
		Long:    "Delete all builds of a name, one build by its id, or only a tag. Sandboxes go on.",
		Example: "  kiln template rm web",
		Args:    arity(1, many),
		RunE:    callEach((*api.Client).DeleteTemplate),
	}
}
