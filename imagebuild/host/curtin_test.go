package host

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestCurtinsHookKeepsTheUserData(t *testing.T) {
	maas := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		oauth := r.Header.Get("Authorization")
		if r.URL.Path != "/MAAS/metadata/2012-03-01/user-data" || !strings.Contains(oauth, `oauth_consumer_key="c", oauth_token="k", oauth_signature="%26s"`) {
			w.WriteHeader(http.StatusForbidden)
		}
		fmt.Fprint(w, "the config")
	}))
	defer maas.Close()
	esp, config := t.TempDir(), filepath.Join(t.TempDir(), "config")
	settings := fmt.Sprintf(`{"reporting": {"maas": {"endpoint": "%s/MAAS/metadata/status/abc123", "consumer_key": "c", "token_key": "k", "token_secret": "s"}}}`, maas.URL)
	if err := os.WriteFile(config, []byte(settings), 0o600); err != nil {
		t.Fatal(err)
	}
	hook := exec.Command(testenv.Program(t, "python3"), "-c", script("curtin_hooks.py"))
	hook.Env = append(os.Environ(), "CONFIG="+config, "TARGET_MOUNT_POINT="+esp)
	output, err := hook.CombinedOutput()
	if kept, _ := os.ReadFile(filepath.Join(esp, hostconfig.ESPFile)); string(kept) != "the config" {
		t.Errorf("the ESP has %q: %v\n%s", kept, err, output)
	}
}
