package sandbox

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/cgroup"
)

func TestATenantsBusyVMsShareOneWeight(t *testing.T) {
	root, tenants := cgroup.Group(t.TempDir()), map[cgroup.Group]string{}
	write := func(vm, file, content string) {
		if err := os.WriteFile(filepath.Join(string(root.Child(vm)), file), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, vm := range []string{"a1", "a2", "a3", "a4", "b1"} {
		if err := root.Child(vm).Make(); err != nil {
			t.Fatal(err)
		}
		tenants[root.Child(vm)] = vm[:1]
	}
	var stats map[cgroup.Group]string
	for round, want := range []map[string]string{
		{"a1": "250", "a2": "250", "a3": "250", "a4": "250", "b1": "1000"},
		{"a1": "500", "a2": "500"},
		{"a3": "1000", "b1": "1000"},
	} {
		for vm := range want {
			write(vm, "io.stat", string(rune('0'+round)))
			write(vm, "io.weight", "")
		}
		stats = shareIOWeight(tenants, stats)
		for vm, weight := range want {
			if got, _ := os.ReadFile(filepath.Join(string(root.Child(vm)), "io.weight")); string(got) != weight {
				t.Errorf("in round %d, %s weighs %q, want %s", round, vm, got, weight)
			}
		}
	}
}
