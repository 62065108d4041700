package node

import (
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

func FuzzConfig(f *testing.F) {
	testenv.Seed(f,
		"\ufefflisten = \":7070\"\r\n[sandbox]\r\nmemory = \"1.5 GiB\"\r\ndisk = 1073741824\r\nretention = \"90d\"\r\n",
		"admission.memory_overcommit = 1e3\nadmission.memory = \"64G\"\nbuilds = { timeout = \"1h30m\", cpus = 2 }\n",
		"store = \"s3://bucket/a\"\n[cluster]\njoin = [\"a.test:7946\"]\nlabels.zone = \"a\"\nlease = \"20s\"\n[ingress]\nlisten = \":80\"\n",
	)
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseConfig("node.toml", []byte(text))
		if checked := CheckConfig([]byte(text)); err != nil {
			if !strings.HasPrefix(err.Error(), "node.toml") || checked == nil {
				t.Errorf("loading says %q, and checking says %v", err, checked)
			}
			return
		}
		if s := c.Sandbox; s.CPUs < 1 || s.Memory < 1<<20 || s.Disk < 1<<20 || s.Retention.Duration < 0 || c.Admission.MemoryReserve < 0 {
			t.Errorf("it accepts %+v and %+v", s, c.Admission)
		}
	})
}
