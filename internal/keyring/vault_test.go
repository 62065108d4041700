package keyring_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// A transitKey is one in a real Vault, with a store for its data keys.
type transitKey struct {
	t       *testing.T
	root    *keyring.VaultConfig
	config  keyring.VaultConfig // with a token whose rights allow sets
	objects store.Store
}

func newTransitKey(t *testing.T, root *keyring.VaultConfig, rights ...string) *transitKey {
	k := &transitKey{t: t, root: root, config: *root, objects: emptyStore(t)}
	k.config.Key = strings.ToLower(strings.NewReplacer("/", "-", "'", "").Replace(t.Name()))
	k.allow(rights...)
	var reply struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	storetest.VaultWrite(t, root, "auth/token/create", fmt.Sprintf(`{"policies":[%q]}`, k.config.Key), &reply)
	k.config.TokenFile = write(t, reply.Auth.Token+"\r\n")
	return k
}

// allow sets the policy, as docs/encryption.md gives it.
func (k *transitKey) allow(rights ...string) {
	policy := "# nothing else\n"
	for _, right := range rights {
		path := "transit/" + right + "/" + k.config.Key
		if right == "hmac" {
			path += "/sha2-256"
		}
		policy += fmt.Sprintf("path %q { capabilities = [\"update\"] }\n", path)
	}
	storetest.VaultWrite(k.t, k.root, "sys/policies/acl/"+k.config.Key, fmt.Sprintf(`{"policy":%q}`, policy), nil)
}

func (k *transitKey) write(path, body string) {
	storetest.VaultWrite(k.t, k.root, "transit/keys/"+k.config.Key+path, body, nil)
}

// bring puts the customer's own AES key in the place of whatever Vault has, as Vault's CLI does.
func (k *transitKey) bring(material []byte) {
	run := func(args ...string) ([]byte, error) {
		cmd := exec.Command("vault", args...)
		cmd.Env = append(os.Environ(), "VAULT_ADDR="+k.root.Address, "VAULT_TOKEN="+strings.TrimSpace(string(must(os.ReadFile(k.root.TokenFile)))))
		return cmd.CombinedOutput()
	}
	_, _ = run("delete", "transit/keys/"+k.config.Key)
	if output, err := run("transit", "import", "transit/keys/"+k.config.Key, base64.StdEncoding.EncodeToString(material), "type=aes256-gcm96"); err != nil {
		k.t.Fatalf("%v: %s", err, output)
	}
	k.write("/config", `{"deletion_allowed":true}`)
}

// node is one that has only the store.
func (k *transitKey) node() *keyring.Keyring {
	return ring(keyring.Config{Vault: &k.config, Home: storetest.Home(k.objects)})
}

func (k *transitKey) current(keys *keyring.Keyring) *keyring.Key {
	keys.Advance("acme", time.Minute)
	return must(keys.Current(k.t.Context(), "acme"))
}

func (k *transitKey) rewrap(keys *keyring.Keyring, inUse ...*keyring.Key) (int, error) {
	version, _, err := keys.Rewrap(k.t.Context(), "acme", func() (ids []string, _ error) {
		for _, key := range inUse {
			ids = append(ids, key.ID())
		}
		return ids, nil
	})
	return version, err
}

func (k *transitKey) wantOpen(keys *keyring.Keyring, all ...*keyring.Key) {
	k.t.Helper()
	for _, key := range all {
		found, err := keys.Find(k.t.Context(), "acme", key.ID())
		if err == nil {
			_, err = found.Open("name", nil, key.Seal(nil, "name", nil, nil))
		}
		if err != nil {
			k.t.Errorf("what is under %s does not open: %v", key, err)
		}
	}
}

type downStore struct{ store.Store }

func (downStore) Get(context.Context, string) ([]byte, store.Version, error) {
	return nil, store.Absent, store.ErrUnavailable
}

func TestVault(t *testing.T) {
	root := storetest.Vault(t)

	t.Run("the key that the customer holds recovers the data", func(t *testing.T) {
		k, material := newTransitKey(t, root, "hmac"), bytes.Repeat([]byte{7}, 32)
		k.bring(material)
		keys := k.node()
		derived := k.current(keys)
		k.allow("hmac", "encrypt", "decrypt")
		wrapped := k.current(keys)
		must(k.rewrap(keys, derived))
		k.bring(material)
		k.wantOpen(k.node(), derived, wrapped)
		k.bring(bytes.Repeat([]byte{8}, 32))
		_, err := k.node().Find(t.Context(), "acme", wrapped.ID())
		refused(t, err, "unusable")
	})

	t.Run("old versions can be retired", func(t *testing.T) {
		k := newTransitKey(t, root, "encrypt", "decrypt")
		k.write("", `{}`)
		keys := k.node()
		first := k.current(keys)
		k.write("/rotate", `{}`)
		second := k.current(keys)
		if second.ID() == first.ID() || k.current(k.node()).ID() != second.ID() {
			t.Error("a rotation must give all nodes one new key")
		}
		k.write("/config", `{"min_encryption_version":2}`)
		k.wantOpen(k.node(), first, second)

		k.write("/config", `{"min_decryption_version":2}`)
		_, err := k.rewrap(k.node())
		refused(t, err, first.ID())
		k.write("/config", `{"min_decryption_version":1}`)
		if version, err := k.rewrap(k.node()); version != 2 || err != nil {
			t.Fatalf("wrapped by version %d: %v", version, err)
		}
		k.write("/config", `{"min_decryption_version":2}`)
		k.write("/trim", `{"min_available_version":2}`)
		keys.Advance("acme", time.Minute) // whose copy is out of date
		k.wantOpen(keys, first, second)
		k.wantOpen(k.node(), first, second)
	})

	t.Run("derived keys are wrapped once the policy and the fleet allow", func(t *testing.T) {
		k := newTransitKey(t, root, "hmac")
		k.write("", `{}`)
		home, hold := storetest.Home(k.objects), errors.New("an older node is in the fleet")
		home.Hold = func() error { return hold }
		keys := ring(keyring.Config{Vault: &k.config, Home: home})
		first := k.current(keys)
		k.write("/rotate", `{}`)
		second := k.current(keys)
		for _, step := range []struct{ saying, rights string }{
			{"transit/encrypt/", "hmac"}, {"transit/decrypt/", "hmac encrypt"}, {"an older node", "hmac encrypt decrypt"},
		} {
			k.allow(strings.Fields(step.rights)...)
			_, err := k.rewrap(keys, first, second)
			refused(t, err, step.saying)
			if written := must(k.objects.List(t.Context(), "")); k.current(keys).ID() != second.ID() || len(written) > 0 {
				t.Fatalf("with the rights %s, a new format was written: %v", step.rights, written)
			}
		}
		hold = nil
		must(k.rewrap(keys, first, second))
		k.allow("encrypt", "decrypt")
		k.write("/config", `{"min_encryption_version":2,"min_decryption_version":2}`)
		k.wantOpen(k.node(), first, second, k.current(keys))
	})

	t.Run("a node's copy stands in for the store's", func(t *testing.T) {
		k := newTransitKey(t, root, "encrypt", "decrypt")
		k.write("", `{}`)
		home := storetest.Home(k.objects)
		keys := ring(keyring.Config{Vault: &k.config, Home: home})
		key := k.current(keys)
		offline := ring(keyring.Config{Vault: &k.config, Home: &keyring.Home{Store: downStore{}, Copies: home.Copies}})
		k.wantOpen(offline, key)
		if _, err := offline.Current(t.Context(), "acme"); !errors.Is(err, store.ErrUnavailable) || errors.Is(err, keyring.ErrKey) {
			t.Errorf("with the store down, got %v", err)
		}

		content, _, _ := k.objects.Get(t.Context(), "tenants/acme/vault-keys")
		if err := errors.Join(k.objects.Delete(t.Context(), "tenants/acme/vault-keys"), k.objects.Put(t.Context(), "tenants/other/vault-keys", content)); err != nil {
			t.Fatal(err)
		}
		_, err := k.node().Find(t.Context(), "other", key.ID())
		refused(t, err, "unusable")
		_, err = k.node().Find(t.Context(), "acme", key.ID())
		refused(t, err, "lacks the data key")
		must(k.rewrap(keys))
		k.wantOpen(k.node(), key)
	})

	t.Run("no key is made by asking for it", func(t *testing.T) {
		k := newTransitKey(t, root)
		k.config.TokenFile = root.TokenFile
		for range 2 {
			_, err := k.node().Current(t.Context(), "acme")
			refused(t, err, "missing")
		}
	})

	t.Run("a public key wraps nothing", func(t *testing.T) {
		k := newTransitKey(t, root, "hmac", "encrypt", "decrypt")
		k.write("", `{"type":"rsa-2048"}`)
		_, err := k.rewrap(k.node())
		refused(t, err, "symmetric")
		k.wantOpen(k.node(), k.current(k.node()))
	})

	t.Run("a failover fails nothing and a revocation takes a minute", func(t *testing.T) {
		k := newTransitKey(t, root, "encrypt", "decrypt")
		k.write("", `{}`)
		var failures atomic.Int32
		vault := httputil.NewSingleHostReverseProxy(must(url.Parse(root.Address)))
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch left := failures.Add(-1); {
			case left < 0:
				vault.ServeHTTP(w, r)
			case left%2 == 0:
				w.WriteHeader(http.StatusServiceUnavailable)
			default:
				panic(http.ErrAbortHandler)
			}
		}))
		defer proxy.Close()
		k.config.Address = proxy.URL
		keys := k.node()
		failures.Store(2)
		key := k.current(keys)
		failures.Store(100)
		keys.Advance("acme", 40*time.Second)
		k.wantOpen(keys, key)
		failures.Store(0)

		k.current(keys)
		k.allow()
		k.wantOpen(keys, key)
		keys.Advance("acme", time.Minute)
		_, err := keys.Current(t.Context(), "acme")
		refused(t, err, "refused")
		_, err = keys.Find(t.Context(), "acme", key.ID())
		refused(t, err, "refused")
	})
}

func TestVaultUnreachable(t *testing.T) {
	server := httptest.NewServer(nil)
	defer server.Close()
	config := &keyring.VaultConfig{Address: strings.Replace(server.URL, "http:", "https:", 1), Key: "k", TokenFile: write(t, "token")}
	_, err := ring(keyring.Config{Vault: config, Home: storetest.Home(emptyStore(t))}).Current(t.Context(), "acme")
	refused(t, err, "unreachable")
}
