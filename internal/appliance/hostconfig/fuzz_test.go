package hostconfig

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

var unitLine = regexp.MustCompile(`^(|\[[A-Za-z0-9]+\]|[A-Za-z0-9]+=[ -\[\]-~]*)$`)

// What passes the check can be rendered, stays in its folders, and adds no line of its
// own to systemd's files.
func FuzzConfig(f *testing.F) {
	testenv.Seed(f, rack, racked, key+"[node.ingress]\nlisten = \"[::1]:80\"\n")
	f.Fuzz(func(t *testing.T, text string) {
		r, err := Parse("host.toml", []byte(text), nil)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "host.toml") {
				t.Errorf("the error does not name the file: %v", err)
			}
			return
		}
		for _, c := range append(slices.Collect(maps.Values(r.machines)), r.common) {
			for name, content := range renderAll(t, c, "") {
				switch {
				case path.Dir(name) == NetworkDir || name == SocketFile || name == TimeFile:
					for line := range strings.SplitSeq(content, "\n") {
						if !unitLine.MatchString(line) {
							t.Errorf("%s has the line %q", name, line)
						}
					}
				case path.Dir(name) != FilesDir && path.Dir(name) != path.Dir(KeyFile) && name != NodeFile && name != SSHKeysFile && name != MirrorsFile:
					t.Errorf("it renders %q", name)
				}
			}
		}
	})
}
