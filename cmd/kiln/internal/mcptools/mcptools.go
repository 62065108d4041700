// Package mcptools offers sandboxes to an agent as the tools of an MCP server. No answer
// is large enough to flood the agent's context.
package mcptools

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kilnvm/kiln/api"
)

// Options hold for every sandbox that the agent creates, and say which it may use.
type Options struct {
	Template string
	Egress   *api.EgressPolicy
	Secrets  []api.SecretBinding
	// Volumes are all that a sandbox may have, and what it has unless the agent names fewer.
	Volumes []api.Mount
	// Group keeps apart the sandboxes of servers whose other options are the same.
	Group string
	// Wait is how long a call waits for a command. Zero means DefaultWait.
	Wait time.Duration
}

// DefaultWait is well within the minute after which many clients give a call up.
const DefaultWait = 45 * time.Second

const (
	// An agent forgets its sandboxes, so they pause by themselves, and in the end are deleted.
	idleSeconds      = 600
	retentionSeconds = 30 * 24 * 60 * 60
	maxListed        = 100
)

type tools struct {
	node *api.Client
	Options
}

// NewServer returns a server whose tools call node.
func NewServer(node *api.Client, version string, options Options) *mcp.Server {
	options.Wait = cmp.Or(options.Wait, DefaultWait)
	t := tools{node, options}
	s := mcp.NewServer(&mcp.Implementation{Name: "kiln", Version: version}, &mcp.ServerOptions{
		Instructions: "A sandbox is a Linux virtual machine of your own. Fork one to try alternatives, and delete those that you no longer need.",
	})
	reads, adds := &mcp.ToolAnnotations{ReadOnlyHint: true}, &mcp.ToolAnnotations{DestructiveHint: new(false)}
	add(s, "create_sandbox", "Start a sandbox. After ten idle minutes it pauses, and its next use resumes it. After 30 days without use it is deleted.", adds, t.create)
	add(s, "list_sandboxes", "List your sandboxes, newest first.", reads, t.list)
	add(s, "run_command", "Run a shell script in a sandbox and wait for it. If the answer says that it is still running, call wait_command. "+
		"Of long output, only the start and the end come back. For a server, end the command with `>log 2>&1 &`.", nil, confined(t, t.run))
	add(s, "wait_command", "Go on waiting for a command that is still running, and get the rest of its output.", reads, confined(t, t.wait))
	add(s, "kill_command", "Kill a command that is still running, and all that it started.", nil, confined(t, t.kill))
	add(s, "read_file", "Read a file of a sandbox, a part at a time.", reads, confined(t, t.read))
	add(s, "write_file", "Create or replace a file in a sandbox, and any folders above it.", nil, confined(t, t.write))
	add(s, "fork_sandbox", "Copy a sandbox with its files, memory and running processes. The original goes on.", adds, confined(t, t.fork))
	add(s, "pause_sandbox", "Save a sandbox with its processes, and free its memory. Its next use resumes it.", adds, confined(t, t.pause))
	add(s, "resize_sandbox", "Give a sandbox more CPUs, memory or disk. Its processes go on.", adds, confined(t, t.resize))
	add(s, "list_volumes", "List the volumes that a sandbox can have. Their files outlive it.", reads, t.listVolumes)
	add(s, "delete_sandbox", "Delete a sandbox and all its files but those on volumes, for good.", nil, confined(t, t.delete))
	return s
}

func add[I, O any](s *mcp.Server, name, description string, hints *mcp.ToolAnnotations, do func(context.Context, I) (O, error)) {
	mcp.AddTool(s, &mcp.Tool{Name: name, Description: description, Annotations: hints},
		func(ctx context.Context, request *mcp.CallToolRequest, in I) (*mcp.CallToolResult, O, error) {
			defer reportProgress(ctx, request)()
			out, err := do(ctx, in)
			return nil, out, err
		})
}

// reportProgress tells a client that has asked for it, each second, that its call goes on.
func reportProgress(ctx context.Context, request *mcp.CallToolRequest) (stop func()) {
	token := request.Params.GetProgressToken()
	if token == nil {
		return func() {}
	}
	done, ticker := make(chan struct{}), time.NewTicker(time.Second)
	go func() {
		defer ticker.Stop()
		for seconds := 1.0; ; seconds++ {
			select {
			case <-done:
				return
			case <-ticker.C:
				_ = request.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: token, Progress: seconds}) // the client has gone
			}
		}
	}()
	return func() { done <- struct{}{} } // none may follow the answer
}

type inSandbox struct {
	ID string `json:"sandbox_id"`
}

func (in inSandbox) sandboxID() string { return in.ID }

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
	Sandboxes  []summary `json:"sandboxes"`
	NextCursor string    `json:"next_cursor,omitempty" jsonschema:"Where the older ones start, if there are more."`
	Incomplete bool      `json:"incomplete,omitempty" jsonschema:"A host did not answer, so some may be missing."`
}

func summariseAll(all []api.Sandbox) summaries {
	list := summaries{Sandboxes: make([]summary, len(all))}
	for i := range all {
		list.Sandboxes[i], _ = summarise(&all[i], nil)
	}
	return list
}

// roomSeconds is how long a call waits for room. The rest of its time is for the start.
func (t tools) roomSeconds() int64 { return int64(min(t.Wait*2/3, time.Hour).Seconds()) }

func (t tools) create(ctx context.Context, in struct {
	Template string            `json:"template,omitempty" jsonschema:"Leave it out for the usual one."`
	Env      map[string]string `json:"env,omitempty" jsonschema:"Variables for every command."`
	Volumes  []string          `json:"volumes,omitempty" jsonschema:"Names from list_volumes. Leave it out for all of them."`
}) (summary, error) {
	scope, err := t.scope(ctx)
	if err != nil {
		return summary{}, err
	}
	mounts, err := t.mounts(in.Volumes)
	if err != nil {
		return summary{}, err
	}
	template, err := t.node.GetTemplate(ctx, cmp.Or(in.Template, t.Template, api.DefaultTemplate))
	if err != nil {
		return summary{}, err
	}
	if err := scope.checkTemplate(template); err != nil {
		return summary{}, err
	}
	// The id is that of the build that was checked, wherever its tag may move.
	return summarise(t.node.CreateSandbox(ctx, api.CreateRequest{
		Template: template.BuildID, Env: in.Env, Labels: t.labels(), Secrets: t.Secrets, Volumes: mounts, Access: api.Access{Egress: scope.egress},
		Lifecycle: api.Lifecycle{IdleSeconds: idleSeconds, AutoResume: true, RetentionSeconds: retentionSeconds},

		WaitForRoomSeconds: t.roomSeconds(),
	}))
}

func (t tools) list(ctx context.Context, in struct {
	Cursor string `json:"cursor,omitempty" jsonschema:"The next_cursor of the call before."`
}) (summaries, error) {
	scope, err := t.scope(ctx)
	if err != nil {
		return summaries{}, err
	}
	place := func(s api.Sandbox) string { return fmt.Sprintf("%020d-%s", s.CreatedAt.UnixNano(), s.ID) }
	var (
		own        []api.Sandbox
		incomplete bool
	)
	for s, err := range t.node.Sandboxes(ctx, api.ListOptions{Labels: t.labels(), Limit: 1000}) {
		switch {
		case api.CodeOf(err) == api.CodeNodeUnreachable:
			incomplete = true
		case err != nil:
			return summaries{}, err
		case scope.has(&s) && (in.Cursor == "" || place(s) < in.Cursor):
			own = append(own, s)
		}
	}
	slices.SortFunc(own, func(a, b api.Sandbox) int { return cmp.Compare(place(b), place(a)) })
	list := summariseAll(own[:min(len(own), maxListed)])
	if list.Incomplete = incomplete; len(own) > maxListed {
		list.NextCursor = place(own[maxListed-1])
	}
	return list, nil
}

func (t tools) fork(ctx context.Context, in struct {
	inSandbox
	Count int `json:"count,omitempty" jsonschema:"How many copies; 1 by default, and at most 100."`
}) (summaries, error) {
	children, err := t.node.Fork(ctx, in.ID, api.ForkRequest{Count: in.Count, Labels: t.labels(), WaitForRoomSeconds: t.roomSeconds()})
	return summariseAll(children), err
}

func (t tools) pause(ctx context.Context, in inSandbox) (summary, error) {
	// There is no tool to resume one on which somebody has turned this off.
	if _, err := t.node.UpdateSandbox(ctx, in.ID, api.UpdateRequest{AutoResume: new(true)}); err != nil {
		return summary{}, err
	}
	return summarise(t.node.Pause(ctx, in.ID, api.PauseRequest{}))
}

func (t tools) delete(ctx context.Context, in inSandbox) (summary, error) {
	return summary{ID: in.ID, State: "deleted"}, t.node.DeleteSandbox(ctx, in.ID)
}
