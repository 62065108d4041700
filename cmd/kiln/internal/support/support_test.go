package support

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func bundle(t *testing.T, config string, node http.HandlerFunc) string {
	t.Setenv("PATH", "") // leaves this machine's journal out
	file, server := filepath.Join(t.TempDir(), "node.toml"), httptest.NewServer(node)
	defer server.Close()
	if err := os.WriteFile(file, []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	var packed bytes.Buffer
	if err := Write(t.Context(), &packed, Sources{ConfigFile: file, Connect: func() (*api.Client, error) { return api.NewClient(server.URL, "") }}); err != nil {
		t.Fatal(err)
	}
	unpacked, err := gzip.NewReader(&packed)
	if err != nil {
		t.Fatal(err)
	}
	text, _ := io.ReadAll(unpacked)
	return string(text)
}

func TestNoSecretIsInABundle(t *testing.T) {
	key := "e2b_" + strings.Repeat("5ec4", 10)
	t.Setenv("KILN_CLUSTER_SECRET", "hush-of-the-fleet,hush-of-the-last-fleet")
	text := bundle(t, "\ufeff"+`listen = "127.0.0.1:7171" # hush in a comment
[s3]
secret_key = "hush/of+the-bucket"
[egress]
proxy = "socks5://user:hu@hush@proxy.test:1080"
[secrets.tenants.acme.TOKEN]
command = ["fetch", "--password", "hush"]
`, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(api.Node{Warnings: []string{
			"hush/of+the-bucket", "hush-of-the-last-fleet", key, "https://s3.test/a?X-Amz-Signature=hush&b=hush",
			"-----BEGIN EC PRIVATE KEY-----\nhush\n-----END EC PRIVATE KEY-----",
		}})
	})
	if strings.Contains(text, "hush") || strings.Contains(text, key) {
		t.Errorf("the bundle has a secret:\n%s", strings.ReplaceAll(text, "\x00", ""))
	}
	for _, kept := range []string{"127.0.0.1:7171", "proxy.test:1080", "https://s3.test/a?"} {
		if !strings.Contains(text, kept) {
			t.Errorf("the bundle lacks %s", kept)
		}
	}
}

func TestWhatIsBrokenIsNamedAndLeftOut(t *testing.T) {
	text := bundle(t, "[s3]\nsecretkey = 'hush'\n", http.NotFound)
	if strings.Contains(text, "hush") || !strings.Contains(text, `there is no key "s3.secretkey"`) || !strings.Contains(text, "node.json: ") {
		t.Error(strings.ReplaceAll(text, "\x00", ""))
	}
}
