package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// TestWriteSamples has a real node with real guests make a release's samples: first alone,
// and then as a fleet of one.
func TestWriteSamples(t *testing.T) {
	into := os.Getenv("KILN_TEST_SAMPLES")
	if into == "" {
		t.Skip("writes the samples of a new release: run `make samples RELEASE=N`")
	}
	testenv.Guests(t)
	ctx, identity := t.Context(), storetest.AgeIdentity(t)
	n := nodeIn(t, t.TempDir(), fmt.Sprintf("[tenants.%s.key]\nage_identity = %q\n", sampleTenant, identity))
	defer n.destroy()
	n.store = filepath.Join(n.dir, "store")
	n.args = []string{"--store", "file://" + n.store}
	n.start(t)
	must(n.CreateTenant(ctx, api.CreateTenantRequest{Name: sampleTenant, Quota: api.Quota{RequestsPerMinute: 6000}}))(t)
	c := customer{name: sampleTenant, operator: n}.withKey(t, api.ScopeTenant)
	must(c.SetSecret(ctx, "TOKEN", api.SecretRequest{Value: madeUpToken(), Hosts: []string{"a.test"}}))(t)
	must(c.bake(t, api.BuildRequest{Name: busybox, Tags: []string{"stable"}}, vmmtest.Busybox(t)))(t)
	first := must(c.CreateSandbox(ctx, api.CreateRequest{
		Template: busybox, Labels: map[string]string{"a": "b"}, Secrets: []api.SecretBinding{{Secret: "TOKEN"}}, IdempotencyKey: "once",
		Lifecycle: api.Lifecycle{AutoResume: true}, Access: api.Access{Egress: &api.EgressPolicy{Deny: []string{"b.test"}}},
	}))(t)
	s, since := sample{Key: c.key}, must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor

	// The store is away until the snapshots have been made small.
	mend := n.breakStore(t)
	b := box{*first, c.testNode, t}
	b.sh("nslookup b.test; true")
	b.checkpoint(api.CheckpointRequest{Name: "named"})
	fork := box{must(c.Fork(ctx, b.ID, api.ForkRequest{}))(t)[0], c.testNode, t}
	b.pause(api.PauseRequest{})
	fork.pause(api.PauseRequest{DiskOnly: true})
	n.stop(syscall.SIGTERM)
	shrinkSnapshots(t, n.dataDir)
	mend()

	paths := []string{
		"/v1/tenants/" + sampleTenant, "/v1/keys", "/v1/secrets", "/v1/templates", "/v1/sandboxes", "/v1/sandboxes/" + b.ID + "/checkpoints",
		"/v1/egress/log", "/v1/audit?sandbox=" + fork.ID, "/v1/events?cursor=" + since,
		"/v1/usage?from=" + first.CreatedAt.Format(time.RFC3339) + "&to=" + time.Now().UTC().Format(time.RFC3339),
	}
	for _, kind := range []string{"single", "fleet"} {
		if kind == "fleet" {
			s.FleetSecret = rand.Text()
			n.args, n.env = append(n.args, "--gossip", "127.0.0.1:0"), []string{"KILN_CLUSTER_SECRET=" + s.FleetSecret}
		}
		n.start(t)
		b.pause(stored)
		fork.pause(stored)
		eventually(t, func() error {
			if !strings.Contains(string(must(n.Metrics(ctx))(t)), "\nkiln_unstored_sandboxes 0") {
				return fmt.Errorf("the store is behind")
			}
			return nil
		})
		s.Time, s.Answers = time.Now().UTC(), map[string][]any{}
		for _, path := range paths {
			if kind == "single" || !strings.HasPrefix(path, "/v1/events") { // a fleet's cursors have the time in them
				s.Answers[path] = n.answerTo(t, path)
			}
		}
		delete(s.Answers["/v1/sandboxes"][0].(map[string]any), "cursor")
		n.stop(syscall.SIGTERM)
		s.write(t, filepath.Join(into, kind), n, identity)
	}
}

// shrinkSnapshots puts a line of text in place of each disk, kernel and memory.
func shrinkSnapshots(t *testing.T, dataDir string) {
	for _, dir := range must(filepath.Glob(dataDir + "/snapshots/*"))(t) {
		s := must(snapshot.Open(dir))(t)
		for name := range s.Sizes {
			check(t, os.WriteFile(filepath.Join(dir, name), fmt.Appendln(nil, "This stands in for", name, "of", filepath.Base(dir)), 0o644))
		}
		check(t, os.Remove(filepath.Join(dir, snapshot.ManifestFile)))
		must(snapshot.Seal(dir, s.Manifest))(t)
	}
}

func (s sample) write(t *testing.T, dir string, n *testNode, identity string) {
	check(t, os.RemoveAll(filepath.Join(n.dataDir, "slots")))
	check(t, os.CopyFS(dir+"/data", os.DirFS(n.dataDir)))
	check(t, os.CopyFS(dir+"/store", os.DirFS(n.store)))
	check(t, os.WriteFile(dir+"/tenant.key", must(os.ReadFile(identity))(t), 0o644))
	check(t, os.WriteFile(dir+"/sample.json", must(json.MarshalIndent(s, "", "  "))(t), 0o644))
}
