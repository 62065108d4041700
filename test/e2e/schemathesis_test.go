package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/api"
)

const (
	schemathesisConfig = `hooks = "hooks"
headers = { Authorization = "Bearer %s" }
[parameters]
wait_for_room_seconds = 0
%s
`
	schemathesisHooks = `import schemathesis
schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
`
)

// TestSchemathesis wants no request, valid or not, to get a 5xx. Each pass names real
// objects in its paths, so that requests get further than a 404.
func TestSchemathesis(t *testing.T) {
	program := os.Getenv("KILN_TEST_SCHEMATHESIS")
	if program == "" {
		t.Skip("needs Schemathesis: run `make test-api`")
	}
	const (
		inGuest   = `^/v1/sandboxes/\{id\}/(exec|files|processes|console|load|tunnel|ingress)`
		lifeCycle = `^/v1/sandboxes/\{id\}($|/(cache|checkpoints|fork|pause|resume|rollback))`
	)
	n := newWorld(t).startNode(t, "[egress]\nallow = []\n")
	n.publishBusybox(t)
	run := func(t *testing.T, key, parameters string, filters ...string) {
		dir := t.TempDir()
		check(t, os.WriteFile(filepath.Join(dir, "schemathesis.toml"), fmt.Appendf(nil, schemathesisConfig, key, parameters), 0o600))
		check(t, os.WriteFile(filepath.Join(dir, "hooks.py"), []byte(schemathesisHooks), 0o600))
		args := append(slices.Clone(n.wrapper[1:]), program, "run", n.url+"/openapi.json", "--checks=not_a_server_error", "--phases=coverage,fuzzing",
			"--seed=1", "--max-examples=30", "--request-timeout=120", "--suppress-health-check=all", "--continue-on-failure", "--no-color")
		cmd := exec.CommandContext(t.Context(), n.wrapper[0], append(args, filters...)...)
		cmd.Dir, cmd.Stdout, cmd.Stderr = dir, t.Output(), t.Output()
		check(t, cmd.Run())
	}
	for name, paths := range map[string]string{"guest": inGuest, "life-cycle": lifeCycle} {
		t.Run(name, func(t *testing.T) {
			c := n.customer(t, name, api.Quota{Holdings: api.Holdings{Running: 3}})
			b := c.create(t, api.CreateRequest{})
			b.checkpoint(api.CheckpointRequest{})
			process := b.start(api.ExecRequest{Shell: "true"})
			run(t, c.key, fmt.Sprintf("id = %q\nprocess = %q\nuser = \"root\"", b.ID, process.ID), "--include-path-regex="+paths, "--exclude-operation-id=delete-sandbox")
		})
	}
	// A cordoned node rightly answers a create with 503, so those routes come last.
	t.Run("the rest", func(t *testing.T) {
		run(t, n.key, "follow = false", `--exclude-path-regex=^/v1/(sandboxes/\{id\}/|node/)`)
		run(t, n.key, "", `--include-path-regex=^/v1/node/`)
	})
}
