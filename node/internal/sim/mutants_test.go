package sim

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var withMutants = flag.Bool("mutants", false, "run TestMutants")

// A mutant is Kiln with one safeguard taken out.
type mutant struct {
	name, file string
	// old must stand in the file once.
	old, new string
	// tests must notice, and symptom is what the first that fails must say, or have in its history.
	tests, symptom string
}

var mutants = []mutant{
	{
		"no fencing", "node/internal/owner/owner.go",
		"taken || !held || own != term {", "false && (taken || !held || own != term) {",
		"TestSeeds", "runs twice",
	},
	{
		"no write before the answer", "node/internal/sandbox/stored.go",
		"func publishChange(", "func publishChange(context.Context, *sandbox) error { return nil }\n\nfunc _(",
		"TestSeeds", "as acknowledged|was acknowledged|was deleted",
	},
	{
		"no flush of a snapshot", "internal/snapshot/snapshot.go",
		"return s, durable.SyncDir(dir)", "return s, durable.SyncAll(dir, filepath.Dir(dir))",
		"TestSeeds", "snapshot is damaged|met damage",
	},
	{
		"no pin", "node/internal/snapshots/source.go",
		"if !o.pinned {", "if false {",
		"TestAPinKeeps", "snapshot is damaged",
	},
	{
		"no flush of an overlay's map", "internal/lazy/overlay.go",
		"if err == nil && len(pages) > 0 {", "if false {",
		"TestABootAfterAPowerCut", "lost its file|met damage|no such file",
	},
}

// TestMutants shows that the simulation notices when a safeguard is missing.
func TestMutants(t *testing.T) {
	if !*withMutants {
		t.Skip("compiles the node once for each mutant: run `make test-sim-mutants`")
	}
	for _, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			output, _ := exec.Command("go", "test", "-vet=off", "-overlay", m.overlay(t), "-failfast", "-run", m.tests, ".", "-seeds", "3000").CombinedOutput()
			caught := regexp.MustCompile(`--- FAIL: (\w+/\S+) (?:.*\n)+?\s*(.*(?:` + m.symptom + `).*)`).FindSubmatch(output)
			if caught == nil {
				t.Fatalf("no test has failed with %q:\n%s", m.symptom, output)
			}
			t.Logf("%s: %s", caught[1], caught[2])
		})
	}
}

// overlay returns the file that has the go command compile the mutant.
func (m mutant) overlay(t *testing.T) string {
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	original, err := filepath.Abs(filepath.Join("../../..", m.file))
	check(err)
	source, err := os.ReadFile(original)
	check(err)
	if count := strings.Count(string(source), m.old); count != 1 {
		t.Fatalf("%s has %q %d times; point the mutant at where that safeguard is now", m.file, m.old, count)
	}
	changed, overlay := filepath.Join(t.TempDir(), "mutant.go"), filepath.Join(t.TempDir(), "overlay.json")
	check(os.WriteFile(changed, []byte(strings.Replace(string(source), m.old, m.new, 1)), 0o644))
	content, err := json.Marshal(map[string]any{"Replace": map[string]string{original: changed}})
	check(err)
	check(os.WriteFile(overlay, content, 0o644))
	return overlay
}
