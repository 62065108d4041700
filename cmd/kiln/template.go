package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/size"
)

func newTemplate() *cobra.Command {
	return newGroup("template", "Bake and manage templates", slices.Concat([]*cobra.Command{withStatus(newTemplateBuild())}, ownTemplateVerbs(), []*cobra.Command{
		newTemplateLs(), newTemplateBuilds(), newTemplateLogs(), newTemplateInspect(),
		newTemplateTag(), newTemplateUntag(), withStatus(newTemplatePush()), withStatus(newTemplatePull()), newTemplateRm(),
	})...)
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

func newTemplateLogs() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:     "logs NAME",
		Short:   "Print the log of a template's latest build",
		Long:    "Print the log of a template's latest build or pull, whoever began it. The status is 1 if that failed.",
		Example: "  kiln template logs -f web",
		Args:    arity(1, 1),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			activity, err := c.Activity(cmd.Context())
			if err != nil {
				return err
			}
			for _, build := range slices.Backward(activity.Builds) {
				if strings.HasPrefix(build.Template+":", args[0]+":") {
					return c.ReadBuildLog(cmd.Context(), build.ID, follow, func(line string) { _ = printLine(cmd, line) })
				}
			}
			return fmt.Errorf("no log of a build of %q is kept; a node forgets them when it restarts, and `kiln template builds` lists what was built", args[0])
		}),
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the build ends")
	return cmd
}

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
