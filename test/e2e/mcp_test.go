package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kilnvm/kiln/api"
)

func TestMCP(t *testing.T) {
	n := shared(t)
	server := &mcp.CommandTransport{Command: n.command(t.Context(), "mcp", "--template", busybox, "--egress", "closed")}
	session := must(mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), server, nil))(t)
	defer session.Close()
	type fields = map[string]any
	try := func(tool string, arguments fields) (text string, failed bool) {
		result := must(session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments}))(t)
		return result.Content[0].(*mcp.TextContent).Text, result.IsError
	}
	call := func(tool string, arguments fields) (answer fields) {
		t.Helper()
		text, failed := try(tool, arguments)
		if failed || len(text) > 64<<10 {
			t.Fatalf("%s gave %d bytes: %.300s", tool, len(text), text)
		}
		check(t, json.Unmarshal([]byte(text), &answer))
		return answer
	}

	parent := n.own(t, api.Sandbox{ID: call("create_sandbox", fields{})["sandbox_id"].(string)})
	equal(t, "the policy", parent.get().Egress.Mode, api.EgressClosed)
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
