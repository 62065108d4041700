package main

import (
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
