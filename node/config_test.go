package node

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

func load(t *testing.T, text string) (Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "node.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return LoadConfig(path)
}

func TestConfigAsPeopleSaveIt(t *testing.T) {
	const text = `listen = "0.0.0.0:443"

[sandbox]
memory = "1.5 GiB"
disk = 1073741824
retention = "90d"

[admission]
memory_overcommit = 3

[registries."registry.example:5000"]
insecure = true
`
	want := DefaultConfig()
	want.Listen, want.Admission.MemoryOvercommit = "0.0.0.0:443", 3
	want.Sandbox.Memory, want.Sandbox.Disk, want.Sandbox.Retention = 3<<29, 1<<30, Duration{90 * day}
	want.Registries = map[string]RegistryConfig{"registry.example:5000": {Insecure: true}}
	for name, saved := range map[string]string{
		"plain":            text,
		"Windows":          "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"),
		"UTF-16":           testenv.UTF16(text),
		"spaced":           "\n\n" + strings.ReplaceAll(text, "\n", " \t\n\n  "),
		"no final newline": strings.TrimSpace(text),
	} {
		if got, err := load(t, saved); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestConfigErrorsNameTheFault(t *testing.T) {
	for text, want := range map[string]string{
		"\n[sandbox]\nmemroy = '1G'":             `node.toml:3: there is no key "sandbox.memroy"; the nearest is "sandbox.memory"`,
		"[sandbx]":                               `the nearest is "sandbox"`,
		"DataDir = '/x'":                         `the nearest is "data_dir"`,
		"[tls]\nlisten = ':1'":                   `the nearest is "listen"`,
		"gossip = ':1'":                          `the nearest is "cluster.gossip"`,
		"[tenants.acme.key]\nage_identiy = ''":   `the nearest is "tenants.acme.key.age_identity"`,
		"[sandbox]\nmemory = 'lots'":             `node.toml:2: "lots" is not a size`,
		"[sandbox]\nmemory = 512":                "not 512B",
		"[sandbox]\nretention = '1 week'":        `node.toml:2: "1 week" is not a duration`,
		"[sandbox]\nretention = 30":              "is not a duration",
		"[sandbox]\nretention = '-1s'":           "at least a second",
		"[sandbox]\ncheckpoint_retention = '0s'": "must be above zero",
		"[admission]\nmemory_overcommit = 0":     "overcommit ratio",
		"[admission]\nmemory_overcommit = nan":   "overcommit ratio",
		"[admission]\nmemory = 64":               "with a unit",
		"[tls]\nkey = 'k'":                       "go together",
		"listen = 127.0.0.1:7070":                "node.toml:1: ",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}
