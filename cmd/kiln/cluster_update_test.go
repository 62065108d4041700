package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

func TestADryRunPrintsThePlanAndChangesNothing(t *testing.T) {
	release, bundle := bootslot.Release{Version: "B", HostKernel: "6.12"}, filepath.Join(t.TempDir(), "bundle")
	if err := os.WriteFile(bundle, bootslottest.New(t, release).Bundle(t, release, []byte("root")), 0o600); err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, known := map[string]any{
			"GET /v1/cluster": api.Cluster{Self: "a", Nodes: []api.ClusterNode{{ID: "a", State: api.NodeReady}, {ID: "b", State: api.NodeReady}}},
			"GET /v1/node":    api.Node{Platform: api.Platform{VMM: "firecracker", HostKernel: "6.12"}},
			"GET /v1/host":    api.Host{Running: api.Slot{Version: "A"}},
		}[r.Method+" "+r.URL.Path]
		if !known {
			t.Errorf("a dry run called %s %s", r.Method, r.URL)
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	defer server.Close()
	t.Setenv("KILN_URL", server.URL)
	t.Setenv("KILN_API_KEY", "key")
	t.Setenv("KILN_CACHE_DIR", t.TempDir())
	for flags, want := range map[string]string{
		"":             "NODE RUNS TO B b A drain and update, as the canary a A drain and update Snapshots that would lose their last compatible node: 0",
		"--json":       `"node": "b", "version": "A", "action": "drain and update", "canary": true`,
		"--node a":     "a A drain and update, as the canary b skip: not chosen",
		"--at-once -1": "--at-once is at least 1",
	} {
		if _, output := kiln(t.Context(), "cluster update --dry-run "+bundle+" "+flags); !strings.Contains(strings.Join(strings.Fields(output), " "), want) {
			t.Errorf("with %q:\n%s", flags, output)
		}
	}
}
