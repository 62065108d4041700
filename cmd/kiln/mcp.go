package main

import (
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/mcptools"
	"github.com/kilnvm/kiln/node"
)

func newMCP() *cobra.Command {
	var options mcptools.Options
	cmd := &cobra.Command{
		Use:   "mcp",
		Short: "Give an agent sandboxes, as an MCP server on standard input and output",
		Long: `Serve the Model Context Protocol on standard input and output, with tools to create,
use, fork, resize, pause and delete sandboxes. The flags hold for every sandbox that the agent
creates, and it cannot change them. It can use only sandboxes that were made by
such a server with the same egress policy, secrets, volumes and group.`,
		Example: "  kiln mcp --allow pypi.org,files.pythonhosted.org",
		Args:    arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			return mcptools.NewServer(c, node.Version(), options).Run(cmd.Context(), &mcp.StdioTransport{})
		}),
	}
	cmd.Flags().StringVar(&options.Template, "template", api.DefaultTemplate, "what a sandbox starts from, unless the agent names a template")
	cmd.Flags().StringVar(&options.Group, "group", "", "share sandboxes only with servers that have this `NAME` too")
	cmd.Flags().DurationVar(&options.Wait, "wait", mcptools.DefaultWait, "how long a call waits for a command, before it answers that it is still running")
	addEgressFlags(cmd.Flags(), &options.Egress)
	addSecretFlag(cmd.Flags(), &options.Secrets)
	addVolumeFlag(cmd.Flags(), &options.Volumes)
	return cmd
}
