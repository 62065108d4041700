package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// freeAddress is one on loopback, for a program that must be told where to listen.
func freeAddress(t testing.TB) string {
	listener := namespace{}.listen(t, "127.0.0.1:0")
	check(t, listener.Close())
	return listener.Addr().String()
}

func TestSignOn(t *testing.T) {
	sdkFolder(t)
	notInLab(t, "a browser")
	chromium, issuer, secret, secretFile := testenv.Program(t, "chromium"), "http://"+freeAddress(t), madeUpToken(), filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(secretFile, []byte(secret+"\r\n"), 0o600))
	n := newNode(t, fmt.Sprintf(`[sign_on.corp]
issuer = %q
client_id = "console"
client_secret_file = %q
cli_client_id = "cli"
scopes = ["email", "groups"]
roles = [{ group = "devs", tenant = "acme" }]
`, issuer, secretFile))
	n.start(t)
	n.customer(t, "acme", api.Quota{})
	n.sdk(t, "node --test signon.test.mjs", "CHROMIUM="+chromium, "ISSUER="+issuer, "CLIENT_SECRET="+secret, "SCREENSHOTS="+os.Getenv("KILN_TEST_SCREENSHOTS"))
}
