// Package mcptools offers sandboxes to an agent as the tools of an MCP server. No answer
// is large enough to flood the agent's context.
package mcptools

import (
	"cmp"
	"context"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kilnvm/kiln/api"
)

// Options hold for every sandbox that the agent creates.
type Options struct {
	Template string
	Egress   *api.EgressPolicy
	Secrets  []api.SecretBinding
}

const (
	// An agent forgets its sandboxes, so they pause by themselves, and then hold no memory.
	idleSeconds = 600
	maxListed   = 100
)

// label marks the sandboxes that list_sandboxes shows.
var label = map[string]string{"created-by": "mcp"}

type tools struct {
	node *api.Client
	Options
}

// NewServer returns a server whose tools call node.
func NewServer(node *api.Client, version string, options Options) *mcp.Server {
	t := tools{node, options}
	s := mcp.NewServer(&mcp.Implementation{Name: "kiln", Version: version}, &mcp.ServerOptions{
		Instructions: "A sandbox is a Linux virtual machine of your own. Fork one to try alternatives, and delete those that you no longer need.",
	})
	reads, adds := &mcp.ToolAnnotations{ReadOnlyHint: true}, &mcp.ToolAnnotations{DestructiveHint: new(false)}
	add(s, "create_sandbox", "Start a sandbox. After ten idle minutes it pauses, and its next use resumes it.", adds, t.create)
	add(s, "list_sandboxes", "List the sandboxes that were made with these tools.", reads, t.list)
	add(s, "run_command", "Run a shell script in a sandbox and wait for it. Of long output, only the start and the end come back. "+
		"For a server, end the command with `>log 2>&1 &`.", nil, t.run)
	add(s, "read_file", "Read a file of a sandbox, a part at a time.", reads, t.read)
	add(s, "write_file", "Create or replace a file in a sandbox, and any folders above it.", nil, t.write)
	add(s, "fork_sandbox", "Copy a sandbox with its files, memory and running processes. The original goes on.", adds, t.fork)
	add(s, "pause_sandbox", "Save a sandbox with its processes, and free its memory. Its next use resumes it.", adds, t.pause)
	add(s, "delete_sandbox", "Delete a sandbox and all its files, for good.", nil, t.delete)
	return s
}

func add[I, O any](s *mcp.Server, name, description string, hints *mcp.ToolAnnotations, do func(context.Context, I) (O, error)) {
	mcp.AddTool(s, &mcp.Tool{Name: name, Description: description, Annotations: hints},
		func(ctx context.Context, _ *mcp.CallToolRequest, in I) (*mcp.CallToolResult, O, error) {
			out, err := do(ctx, in)
			return nil, out, err
		})
}

type inSandbox struct {
	ID string `json:"sandbox_id"`
}

type summary struct {
	ID       string `json:"sandbox_id"`
	State    string `json:"state"`
	Template string `json:"template,omitempty"`
	Parent   string `json:"forked_from,omitempty"`
}

func summarise(s *api.Sandbox, err error) (summary, error) {
	if err != nil {
		return summary{}, err
	}
	return summary{s.ID, string(s.State), s.Template, s.Parent}, nil
}

type summaries struct {
	Sandboxes []summary `json:"sandboxes"`
	More      bool      `json:"more,omitempty" jsonschema:"There are more than these."`
}

func summariseAll(all []api.Sandbox) summaries {
	list := summaries{Sandboxes: make([]summary, len(all))}
	for i := range all {
		list.Sandboxes[i], _ = summarise(&all[i], nil)
	}
	return list
}

func (t tools) create(ctx context.Context, in struct {
	Template string            `json:"template,omitempty" jsonschema:"Leave it out for the usual one."`
	Env      map[string]string `json:"env,omitempty" jsonschema:"Variables for every command."`
}) (summary, error) {
	return summarise(t.node.CreateSandbox(ctx, api.CreateRequest{
		Template: cmp.Or(in.Template, t.Template), Env: in.Env, Labels: label, Secrets: t.Secrets,
		Access: api.Access{Egress: t.Egress}, Lifecycle: api.Lifecycle{IdleSeconds: idleSeconds, AutoResume: true},
	}))
}

func (t tools) list(ctx context.Context, _ struct{}) (summaries, error) {
	page, err := t.node.ListSandboxes(ctx, api.ListOptions{Labels: label, Limit: maxListed})
	if err != nil {
		return summaries{}, err
	}
	list := summariseAll(page.Sandboxes)
	list.More = page.NextPage != "" || page.Unanswered != nil
	return list, nil
}

func (t tools) fork(ctx context.Context, in struct {
	inSandbox
	Count int `json:"count,omitempty" jsonschema:"How many copies; 1 by default, and at most 100."`
}) (summaries, error) {
	children, err := t.node.Fork(ctx, in.ID, api.ForkRequest{Count: in.Count, Labels: label})
	return summariseAll(children), err
}

func (t tools) pause(ctx context.Context, in inSandbox) (summary, error) {
	// There is no tool to resume one that somebody else made without this.
	if _, err := t.node.UpdateSandbox(ctx, in.ID, api.UpdateRequest{AutoResume: new(true)}); err != nil {
		return summary{}, err
	}
	return summarise(t.node.Pause(ctx, in.ID, api.PauseRequest{}))
}

func (t tools) delete(ctx context.Context, in inSandbox) (summary, error) {
	return summary{ID: in.ID, State: "deleted"}, t.node.DeleteSandbox(ctx, in.ID)
}
