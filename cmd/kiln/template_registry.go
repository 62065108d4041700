package main

import (
	"path"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs"
)

func newTemplatePush() *cobra.Command {
	var request api.PushRequest
	cmd := &cobra.Command{
		Use:   "push TEMPLATE [HOST/]REPOSITORY[:TAG]",
		Short: "Send a build to an OCI registry, and print its digest",
		Long: `Have the node send a build to an OCI registry, with your Docker login, and print
HOST/REPOSITORY@DIGEST. Its disk and recipe go in the clear, and its snapshot sealed.`,
		Example: "  ref=$(kiln template push web:v2 registry.example/team/web:v2)",
		Args:    arity(2, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			login, err := rootfs.LookupCredentials(cmd.Context(), args[1])
			if err != nil {
				return err
			}
			request.Reference, request.Credentials = args[1], (*api.Credentials)(login)
			pushed, err := c.PushTemplate(cmd.Context(), args[0], request, progress(cmd))
			if err != nil {
				return err
			}
			return printResult(cmd, pushed, pushed.Reference)
		}),
	}
	cmd.Flags().BoolVar(&request.DiskOnly, "disk-only", false, "leave the snapshot out, so that every pull bakes its own")
	addEgressFlags(cmd.Flags(), &request.Egress)
	addJSONFlag(cmd.Flags())
	return cmd
}

func newTemplatePull() *cobra.Command {
	var request api.PullRequest
	cmd := &cobra.Command{
		Use:   "pull [HOST/]REPOSITORY[:TAG][@DIGEST] [NAME[:TAG]]",
		Short: "Fetch a pushed build from an OCI registry",
		Long: `Have the node fetch a pushed build, with your Docker login, and print its name there.
That is by default the last part of the repository, with its tag. The node bakes
a snapshot of its own unless it can use the one that was pushed.`,
		Example: "  kiln template pull registry.example/team/web:v2\n  kiln template pull $ref web:stable --secret API_KEY",
		Args:    arity(1, 2),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			login, err := rootfs.LookupCredentials(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			request.Reference, request.Credentials = args[0], (*api.Credentials)(login)
			if request.Name, _, _ = strings.Cut(path.Base(args[0]), "@"); len(args) == 2 {
				request.Name = args[1]
			}
			pulled, err := c.PullTemplate(cmd.Context(), request, progress(cmd))
			if err != nil {
				return err
			}
			return printResult(cmd, pulled, request.Name)
		}),
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&request.Tags, "tag", nil, "give it another `TAG` too")
	flags.BoolVar(&request.Publish, "publish", false, "make it available to all tenants")
	addWaitForRoomFlag(flags, &request.WaitForRoomSeconds)
	addSecretFlag(flags, &request.Secrets)
	addEgressFlags(flags, &request.Egress)
	addJSONFlag(flags)
	return cmd
}
