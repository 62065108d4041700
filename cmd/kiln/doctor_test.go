package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

// The package and the appliance bring their own of each, and name it in the config.
func TestTheDoctorLooksWhereTheConfigPoints(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("KILN_CACHE_DIR", dir)
	config := filepath.Join(dir, "node.toml")
	for _, test := range []struct{ key, path, want string }{
		{"kernel", config, `ok +kernel +` + regexp.QuoteMeta(config)},
		{"kernel", dir + "/absent", `fail +kernel .*/absent`},
		{"firecracker", dir + "/absent", `firecracker .*/absent`},
		{"data_dir", dir, `space .* in ` + regexp.QuoteMeta(dir)},
	} {
		if err := os.WriteFile(config, fmt.Appendf(nil, "%s = %q\n", test.key, test.path), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, said := kiln(t.Context(), "doctor --config "+config); !regexp.MustCompile(test.want).MatchString(said) {
			t.Errorf("with %s = %s, no line is like %s:\n%s", test.key, test.path, test.want, said)
		}
	}
}
