package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/transfer"
)

func newCp() *cobra.Command {
	var (
		options  transfer.Options
		from, to transfer.Place
		in       service
	)
	cmd := &cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy files into or out of a sandbox",
		Long: `Copy a file or folder by the rules of "docker cp". One side is ID:PATH, and
a relative PATH starts at the working folder.

A folder goes inside a destination that exists, unless SOURCE ends in "/.", which
copies its contents. "-" is a tar stream on standard input or output. Write a local
path that has a colon as ./a:b.`,
		Example: `  kiln cp ./project $id:/home/user/
  kiln cp $id:/home/user/project/dist/. ./out
  git archive HEAD | kiln cp - $id:/tmp`,
		Args: arity(2, 2),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if from, to, err = transfer.ParsePlaces(args[0], args[1]); err != nil {
				return usageError{err}
			}
			if in != "" && options.User != "" {
				return usagef("what is copied into a service is root's; leave out --user")
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			if err := expand(cmd.Context(), c, &from.Sandbox, &to.Sandbox); err != nil {
				return err
			}
			options.In, options.Out = cmd.InOrStdin(), cmd.OutOrStdout()
			options.Warn = func(line string) { progress(cmd)("kiln: " + line) }
			if in != "" {
				return in.copy(cmd.Context(), c, from, to, options)
			}
			return transfer.Copy(cmd.Context(), c, from, to, options)
		}),
	}
	cmd.Flags().BoolVarP(&options.FollowLink, "follow-link", "L", false, "if SOURCE is a symbolic link, copy what it points to")
	cmd.Flags().StringVarP(&options.User, "user", "u", "", "act in the sandbox as `USER`, who owns what is copied in")
	in.addFlag(cmd.Flags(), "copy to or from")
	return cmd
}
