package main

import (
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestCommandsPinAFingerprint(t *testing.T) {
	answer := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") })
	plain, secure := httptest.NewServer(answer), httptest.NewUnstartedServer(answer)
	defer plain.Close()
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	defer secure.Close()
	right, wrong := api.Fingerprint(secure.Certificate()), strings.Repeat("0", 64)
	t.Setenv("KILN_API_KEY", "key")
	t.Setenv("KILN_CACHE_DIR", t.TempDir())
	run := func(url, fingerprints, line string) (int, string) {
		t.Setenv("KILN_URL", url)
		t.Setenv("KILN_FINGERPRINT", fingerprints)
		return kiln(t.Context(), line)
	}

	for _, test := range []struct{ url, fingerprints, line, refusal string }{
		{secure.URL, wrong + ", " + right, "host status", ""},
		{secure.URL, wrong, "host status", "not the fingerprint that was pinned"},
		{secure.URL, wrong, "env", "not the fingerprint that was pinned"},
		{plain.URL, right, "host status", "no TLS"},
		{secure.URL, right, "host apply-config main.go", ""},
		{secure.URL, right, "host apply-config main.go --new-url " + plain.URL, ""},
		{plain.URL, "", "host apply-config main.go --new-url " + secure.URL + " --new-fingerprint " + right, ""},
		{strings.Replace(secure.URL, "127.0.0.1", "localhost", 1), right, "env", "the SDKs cannot pin"},
	} {
		if status, output := run(test.url, test.fingerprints, test.line); (status == 0) != (test.refusal == "") || !strings.Contains(output, test.refusal) {
			t.Errorf("%+v: status %d, %s", test, status, output)
		}
	}

	_, output := run(secure.URL, right, "env --json")
	var variables map[string]string
	if err := json.Unmarshal([]byte(output), &variables); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	saved, err := os.ReadFile(variables["NODE_EXTRA_CA_CERTS"])
	if want := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}); err != nil || string(saved) != string(want) {
		t.Errorf("the SDKs are given %q, %v", saved, err)
	}
}
