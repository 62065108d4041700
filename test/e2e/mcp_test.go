package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kilnvm/kiln/api"
)

type fields = map[string]any

// An mcpClient is the real client of one `kiln mcp`.
type mcpClient struct {
	*mcp.ClientSession
	t        *testing.T
	progress atomic.Int32
}

func (n *testNode) mcp(t *testing.T, flags ...string) *mcpClient {
	c := &mcpClient{t: t}
	client := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ProgressNotificationHandler: func(context.Context, *mcp.ProgressNotificationClientRequest) { c.progress.Add(1) },
	})
	server := &mcp.CommandTransport{Command: n.command(t.Context(), append([]string{"mcp", "--template", busybox}, flags...)...)}
	c.ClientSession = must(client.Connect(t.Context(), server, nil))(t)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func (c *mcpClient) try(tool string, arguments fields) (text string, failed bool) {
	params := &mcp.CallToolParams{Meta: mcp.Meta{}, Name: tool, Arguments: arguments}
	params.SetProgressToken(tool)
	result := must(c.CallTool(c.t.Context(), params))(c.t)
	return result.Content[0].(*mcp.TextContent).Text, result.IsError
}

func (c *mcpClient) call(tool string, arguments fields) (answer fields) {
	c.t.Helper()
	text, failed := c.try(tool, arguments)
	if failed || len(text) > 64<<10 {
		c.t.Fatalf("%s gave %d bytes: %.300s", tool, len(text), text)
	}
	check(c.t, json.Unmarshal([]byte(text), &answer))
	return answer
}

func (c *mcpClient) listed() (ids []string) {
	for _, sandbox := range c.call("list_sandboxes", fields{})["sandboxes"].([]any) {
		ids = append(ids, sandbox.(fields)["sandbox_id"].(string))
	}
	return ids
}

func TestMCP(t *testing.T) {
	n := shared(t)
	c := n.mcp(t, "--egress", "closed")
	try, call := c.try, c.call

	parent := n.own(t, api.Sandbox{ID: call("create_sandbox", fields{})["sandbox_id"].(string)})
	equal(t, "the policy", parent.get().Egress.Mode, api.EgressClosed)
	equal(t, "the retention", parent.get().RetentionSeconds, 30*24*60*60)
	call("write_file", fields{"sandbox_id": parent.ID, "path": "/work/note", "content": "é\n"})
	child := n.own(t, api.Sandbox{ID: call("fork_sandbox", fields{"sandbox_id": parent.ID})["sandboxes"].([]any)[0].(fields)["sandbox_id"].(string)})
	call("delete_sandbox", fields{"sandbox_id": parent.ID})
	equal(t, "the state", call("pause_sandbox", fields{"sandbox_id": child.ID})["state"], "paused")
	equal(t, "the fork's file", call("read_file", fields{"sandbox_id": child.ID, "path": "/work/note"})["content"], "é\n")
	equal(t, "the listing", len(call("list_sandboxes", fields{})["sandboxes"].([]any)), 1)

	ran := call("run_command", fields{"sandbox_id": child.ID, "command": "seq 20000 | tee /work/long; echo no >&2; exit 3"})
	equal(t, "the outcome", fmt.Sprintln(ran["exit_code"], ran["stderr"]), "3 no\n\n")
	wantText(t, ran["stdout"].(string), "1\n2\n3\n", "bytes left out", "19999\n20000\n")
	var whole strings.Builder
	for offset := any(0); offset != nil; {
		part := call("read_file", fields{"sandbox_id": child.ID, "path": "/work/long", "offset": offset})
		whole.WriteString(part["content"].(string))
		offset = part["next_offset"]
	}
	equal(t, "the file, read in parts", whole.String(), child.sh("cat /work/long")+"\n")
	equal(t, "a timeout", call("run_command", fields{"sandbox_id": child.ID, "command": "sleep 999", "timeout_seconds": 0.5})["timed_out"], true)

	if text, failed := try("read_file", fields{"sandbox_id": parent.ID, "path": "x"}); !failed || !strings.Contains(text, "no sandbox") {
		t.Errorf("a deleted sandbox gave %q", text)
	}
}

func TestMCPHandsBackALongCommand(t *testing.T) {
	n := shared(t)
	c := n.mcp(t, "--group", "patient", "--wait", "1500ms")
	b := n.own(t, api.Sandbox{ID: c.call("create_sandbox", fields{})["sandbox_id"].(string)})
	finish := func(answer fields) string {
		output := answer["stdout"].(string)
		for answer["running"] == true {
			answer = c.call("wait_command", fields{"sandbox_id": b.ID, "process_id": answer["process_id"], "offset": cmp.Or(answer["next_offset"], 0)})
			output += answer["stdout"].(string)
		}
		return fmt.Sprint(output, answer["exit_code"])
	}

	started := c.call("run_command", fields{"sandbox_id": b.ID, "command": "echo before; until [ -e /go ]; do sleep 0.1; done; echo after; exit 4"})
	equal(t, "running, and its exit code", fmt.Sprint(started["running"], started["exit_code"]), "true <nil>")
	b.sh("touch /go")
	equal(t, "all its output, once", finish(started), "before\nafter\n4")

	endless := c.call("run_command", fields{"sandbox_id": b.ID, "command": "sleep 999"})
	c.call("kill_command", fields{"sandbox_id": b.ID, "process_id": endless["process_id"]})
	equal(t, "the end of one that is killed", finish(endless), "137")
	equal(t, "progress was reported", c.progress.Load() > 0, true)
}

func TestMCPConfinesItsAgent(t *testing.T) {
	n, ctx := shared(t), t.Context()
	for _, name := range []string{"mcp-own", "mcp-other"} {
		must(n.SetSecret(ctx, name, api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
		t.Cleanup(func() { _ = n.DeleteSecret(context.Background(), name) })
	}
	flags := []string{"--egress", "closed", "--secret", "mcp-own"}
	c := n.mcp(t, flags...)
	closed, labels := api.Access{Egress: &api.EgressPolicy{Mode: api.EgressClosed}}, map[string]string{"created-by": "mcp"}
	own, both := []api.SecretBinding{{Secret: "mcp-own"}}, []api.SecretBinding{{Secret: "mcp-own"}, {Secret: "mcp-other"}}
	ofRelease1 := n.create(t, api.CreateRequest{Labels: labels, Access: closed, Secrets: own})
	made := n.own(t, api.Sandbox{ID: c.call("create_sandbox", fields{})["sandbox_id"].(string)})

	richer := n.create(t, api.CreateRequest{Labels: labels, Access: closed, Secrets: both})
	refused := func(what, id string) {
		for _, tool := range must(c.ListTools(ctx, nil))(t).Tools {
			required, _ := tool.InputSchema.(fields)["required"].([]any)
			arguments := fields{}
			for _, name := range required {
				arguments[name.(string)] = id
			}
			if arguments["sandbox_id"] != nil {
				if text, failed := c.try(tool.Name, arguments); !failed || !strings.Contains(text, "no sandbox") {
					t.Errorf("%s, on a sandbox %s, gave %q", tool.Name, what, text)
				}
			}
		}
		equal(t, "the listing, beside a sandbox "+what, fmt.Sprint(c.listed()), fmt.Sprint([]string{made.ID, ofRelease1.ID}))
	}
	refused("with another secret", richer.ID)
	other := n.create(t, api.CreateRequest{Access: closed, Secrets: own})
	refused("that no server made", other.ID)
	must(n.UpdateSandbox(ctx, other.ID, api.UpdateRequest{Labels: labels, Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressOpen}}}))(t)
	refused("with open egress", other.ID)
	equal(t, "what another group lists", len(n.mcp(t, append(flags, "--group", "other")...).listed()), 0)
	equal(t, "a later server's use", n.mcp(t, flags...).call("run_command", fields{"sandbox_id": ofRelease1.ID, "command": "echo mine"})["stdout"], "mine\n")

	checkpoint := &api.CheckpointRef{Sandbox: richer.ID, Checkpoint: richer.checkpoint(api.CheckpointRequest{}).ID}
	must(n.BuildTemplate(ctx, api.BuildRequest{Name: "mcp-rich", Checkpoint: checkpoint}, nil, nil))(t)
	t.Cleanup(func() { _ = n.DeleteTemplate(context.Background(), "mcp-rich") })
	if text, failed := c.try("create_sandbox", fields{"template": "mcp-rich"}); !failed || !strings.Contains(text, "has secrets") {
		t.Errorf("a template with another secret gave %q", text)
	}
	given := n.mcp(t, "--template", "mcp-rich")
	heir := n.own(t, api.Sandbox{ID: given.call("create_sandbox", fields{})["sandbox_id"].(string)})
	equal(t, "the policy from a server's own template", heir.get().Egress.Mode, api.EgressClosed)
	given.call("delete_sandbox", fields{"sandbox_id": heir.ID})
}

func TestMCPGivesVolumesAndSizes(t *testing.T) {
	n := shared(t)
	given, withheld := n.volume(t, api.VolumeRequest{}), n.volume(t, api.VolumeRequest{})
	c := n.mcp(t, "--group", "stocked", "--volume", given+":/work")
	b := n.own(t, api.Sandbox{ID: c.call("create_sandbox", fields{})["sandbox_id"].(string)})
	equal(t, "the volume's writer", c.call("list_volumes", fields{})["volumes"].([]any)[0].(fields)["writer"], any(b.ID))
	c.call("resize_sandbox", fields{"sandbox_id": b.ID, "cpus": 2})
	b.expect("nproc; grep -c ' /work ' /proc/mounts", "2\n1")
	if text, failed := c.try("create_sandbox", fields{"volumes": []string{withheld}}); !failed || !strings.Contains(text, "no volume") {
		t.Errorf("a volume that the server was not given gave %q", text)
	}
}
