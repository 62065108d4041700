package systemd

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
)

func TestSystemdAcceptsTheUnits(t *testing.T) {
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("systemd-analyze is not installed")
	}
	// The program must exist, and systemd before 254 lacks ImportCredential.
	adapt := regexp.MustCompile(`/usr/bin/kiln|(?m)^ImportCredential=.*`)
	for name, host := range map[string]struct {
		trees   []fs.FS
		enabled []string
	}{
		"package":   {[]fs.FS{Units}, Enabled},
		"appliance": {[]fs.FS{Units, Appliance}, slices.Concat(Enabled, EnabledOnAppliance)},
	} {
		dir := t.TempDir()
		for _, tree := range host.trees {
			if err := os.CopyFS(dir, tree); err != nil {
				t.Fatal(err)
			}
		}
		units, _ := filepath.Glob(dir + "/kiln*.s*[^d]")
		dropIns, _ := filepath.Glob(dir + "/*.d/*")
		for _, path := range slices.Concat(units, dropIns) {
			content, err := os.ReadFile(path)
			if err == nil {
				err = os.WriteFile(path, adapt.ReplaceAllFunc(content, func(found []byte) []byte {
					return map[byte][]byte{'/': []byte("/bin/true")}[found[0]]
				}), 0o644)
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		for _, unit := range host.enabled {
			if !slices.Contains(units, filepath.Join(dir, unit)) {
				t.Errorf("%s: there is no %s to enable", name, unit)
			}
		}
		if output, err := exec.Command("systemd-analyze", append([]string{"verify"}, units...)...).CombinedOutput(); err != nil || len(output) > 0 {
			t.Errorf("%s: %v\n%s", name, err, output)
		}
	}
}
