package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

// test/install runs these and the partner's guide on Firecracker, from the package.
func TestGuides(t *testing.T) {
	testenv.Slow(t)
	notInLab(t, "the checkout; `make test-install RUN=Guides` runs the guides there")
	testenv.Program(t, "jq")
	n := newNode(t, "[egress]\nallow = ['api.example.com']\n") // which a guide names, and never dials
	n.start(t)
	n.bakeBase(t)
	for guide, phrases := range map[string][]string{
		"platform":  {"Hello from the template\nhttp://8000-", "denied"},
		"scheduler": {`"42\n"`, "sandbox.created\nsandbox.paused"},
	} {
		script := strings.Join(testenv.Commands(t, "../../docs/guides/"+guide+".md"), "")
		cmd := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", script)
		cmd.Dir, cmd.Stderr = t.TempDir(), t.Output()
		cmd.Env = append(os.Environ(), "KILN_URL="+n.url, "KILN_API_KEY="+n.key, "PATH="+filepath.Dir(n.bin)+":"+os.Getenv("PATH"))
		said := string(must(cmd.Output())(t))
		if wantText(t, said, phrases...); strings.Contains(said, "the real value") {
			t.Errorf("the guide for the %s shows a secret: %s", guide, said)
		}
	}
}
