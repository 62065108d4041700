package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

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
