package install

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/test/testenv"
)

// TestGuides runs the guides' commands word for word, in a lab that has only the package.
// Since the lab reaches no mirror, it is given the image of base as the package's cache would hold it.
func TestGuides(t *testing.T) {
	wanted(t)
	dir := t.TempDir()
	pack(t, dir, "1.0", "-tarball=false")
	_, err := template.BaseImage(t.Context(), template.BaseOptions{})
	check(t, err)
	cached, err := cache.Dir()
	check(t, err)

	guide := func(name string) []string {
		return testenv.Commands(t, filepath.Join(checkout, "docs/guides", name+".md"))
	}
	partner := guide("partner")
	// The other two begin where the partner has installed.
	script := "set -euxo pipefail\nexport HOME=/root\nrm -f /usr/sbin/policy-rc.d\ncd " + labPackages + "\n"
	for _, commands := range [][]string{partner[:1], guide("platform"), guide("scheduler"), partner[1:]} {
		script += "(\n" + strings.Join(commands, "") + ")\n"
	}
	check(t, os.WriteFile(dir+"/guides", []byte(script), 0o644))
	var said strings.Builder
	lab := labCommand(t, "--put", dir+"="+labPackages, "--put", cached+"/base=/var/cache/kiln/base", "--", "bash", labPackages+"/guides")
	lab.Stdout = io.MultiWriter(&said, t.Output())
	check(t, lab.Run())
	for _, want := range []string{"Python 3.", "Hello from the template", `"vmm": "firecracker"`, `"42\n"`, "sandbox.resumed", "uid=1000", "POST /v1/sandboxes"} {
		if !strings.Contains(said.String(), want) {
			t.Errorf("nothing printed %s", want)
		}
	}
}

func labCommand(t *testing.T, args ...string) *exec.Cmd {
	lab := inCheckout(t, append([]string{"go", "run", "./test/lab", "--timeout=90m"}, args...)...)
	lab.Stdout, lab.Stderr = t.Output(), t.Output()
	return lab
}
