package main

import (
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
)

func newURL() *cobra.Command {
	var (
		request api.IngressRequest
		port    int
	)
	cmd := &cobra.Command{
		Use:   "url ID PORT",
		Short: "Print a link to a sandbox's port",
		Long: `Print a link to an HTTP server in a sandbox. Unless the port is public, the link
holds the sandbox's token, which opens all of its ports. --json gives the two apart.`,
		Example: `  curl "$(kiln url $id 8000)"
  kiln url $id 8000 --rotate`,
		Args: arity(2, 2),
		PreRunE: func(_ *cobra.Command, args []string) (err error) {
			if port, err = parsePort(args[1], 1); err != nil {
				return usageError{err}
			}
			return nil
		},
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, args []string) error {
			sandbox, err := c.GetSandbox(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			grant, err := c.Ingress(cmd.Context(), args[0], request)
			if err != nil {
				return err
			}
			grant.URL = grant.PortURL(port)
			link := grant.URL + "/"
			if !sandbox.Ingress.IsPublic(port) {
				link += "?" + api.TokenParameter + "=" + grant.Token
			}
			return printResult(cmd, grant, link)
		}),
	}
	cmd.Flags().BoolVar(&request.Rotate, "rotate", false, "replace the token, so that earlier links stop working")
	addJSONFlag(cmd.Flags())
	return cmd
}
