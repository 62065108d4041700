package keyring

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
)

// Only Vault's enterprise edition has namespaces and replicas.
func TestTheClientTakesVaultsVariablesAndOutlastsALaggingReplica(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if calls.Add(1) == 1 || r.Header.Get("X-Vault-Namespace") != "team" {
			w.WriteHeader(http.StatusPreconditionFailed)
		}
	}))
	defer server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, value := range map[string]string{"VAULT_ADDR": server.URL, "VAULT_TOKEN": "t", "VAULT_NAMESPACE": "team", "VAULT_CACERT": ca} {
		t.Setenv(name, value)
	}
	c, err := NewVaultClient(VaultConfig{})
	if err != nil {
		t.Fatal(err)
	}
	response, err := c.Do(t.Context(), http.MethodGet, "secret/a", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		t.Errorf("%s after %d calls", response.Status, calls.Load())
	}
}
