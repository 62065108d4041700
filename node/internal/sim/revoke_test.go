package sim

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
)

// A vault answers as Vault's transit engine does, and wraps by base64. It is on loopback, outside
// synctest, whose clock stands still for each call.
type vault struct {
	config  node.VaultConfig
	revoked atomic.Bool
}

func newVault(t *testing.T) *vault {
	v := &vault{}
	server := httptest.NewServer(v)
	t.Cleanup(server.Close)
	v.config = node.VaultConfig{Address: server.URL, Key: "kiln", TokenFile: filepath.Join(t.TempDir(), "token")}
	if err := os.WriteFile(v.config.TokenFile, []byte("token"), 0o600); err != nil {
		t.Fatal(err)
	}
	return v
}

func (v *vault) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	const prefix = "vault:v1:"
	var request struct {
		Plaintext  []byte
		Ciphertext string
	}
	switch err := json.NewDecoder(r.Body).Decode(&request); {
	case err == nil && !v.revoked.Load() && r.URL.Path == "/v1/transit/encrypt/kiln":
		fmt.Fprintf(w, `{"data":{"ciphertext":%q}}`, prefix+base64.StdEncoding.EncodeToString(request.Plaintext))
	case err == nil && !v.revoked.Load() && r.URL.Path == "/v1/transit/decrypt/kiln":
		fmt.Fprintf(w, `{"data":{"plaintext":%q}}`, strings.TrimPrefix(request.Ciphertext, prefix))
	default:
		http.Error(w, `{"errors":["permission denied"]}`, http.StatusForbidden)
	}
}

// ofTenant is resumed for a new tenant, with a template of its own.
func ofTenant(w *world, tenant string) *fetch {
	w.must(w.builder(tenant).build(w.ctx(), copying(api.DefaultTemplate), tenant).err)
	return newFetch(w, tenant).move()
}

func TestARevokedKeyStopsAFetch(t *testing.T) {
	v := newVault(t)
	simulate(t, lazyPair, 1, func(w *world) {
		newRun(w).restartWith(func(c *node.Config) {
			c.Tenants = map[string]node.TenantConfig{"acme": {Key: node.KeyConfig{Vault: &v.config}}}
		})
		f := ofTenant(w, "acme")
		f.to.onStore(withhold)
		v.revoked.Store(true)
		time.Sleep(time.Minute) // for which a node uses each answer
		f.to.onStore(func(call storetest.Call, _ *storetest.Fate) {
			if readsPack(call) && v.revoked.Load() {
				w.failf("%s is read under a revoked key", call.Key)
			}
		})
		ended, result := f.begin(sumOfAll)
		f.awaitProblem("the key is refused")
		time.Sleep(2 * time.Minute)
		if f.wantPartial(); ended.Load() {
			w.fatalf("the command has not waited: %v", errorOf(result()))
		}
		v.revoked.Store(false)
		if output, err := result(); err != nil || output != f.sums {
			w.failf("with the key back, the command has printed %q: %v", output, err)
		}
		f.awaitFetched()
	})
}

func TestATenantIsDeletedWhileItsGuestWaits(t *testing.T) {
	simulate(t, lazyPair, 1, func(w *world) {
		f := ofTenant(w, "acme")
		f.to.onStore(withhold)
		_, result := f.begin(sumOfAll)
		f.awaitProblem("store")
		w.must(f.from.api().DeleteTenant(w.ctx(), "acme"))
		if errorOf(result()) == nil {
			w.failf("the command has succeeded")
		}
		w.eventually("nothing to be left of the tenant", 5*time.Minute, func() error {
			for _, h := range w.hosts {
				if vms, machines, snapshots := h.vms.VMs(), h.disk.names("machines"), h.disk.names("snapshots"); len(vms)+len(machines) > 0 || len(snapshots) > 1 {
					return fmt.Errorf("%s has %d VMs, the machines %v and the snapshots %v", h, len(vms), machines, snapshots)
				}
			}
			if keys := w.keys("tenants/acme/"); len(keys) > 0 {
				return fmt.Errorf("the store has %v", keys)
			}
			return f.to.fetchesNothing()
		})
	})
}
