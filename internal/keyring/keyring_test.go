package keyring_test

import (
	"bytes"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func ring(config keyring.Config) *keyring.Keyring {
	return must(keyring.New(map[string]keyring.Config{"acme": config, "other": config}))
}

func refused(t *testing.T, err error, saying string) {
	t.Helper()
	if !errors.Is(err, keyring.ErrKey) || !strings.Contains(err.Error(), saying) {
		t.Errorf("got %v, want ErrKey saying %q", err, saying)
	}
}

func TestSealBindsEverything(t *testing.T) {
	keys := ring(keyring.Config{AgeIdentity: storetest.AgeIdentity(t)})
	all := []*keyring.Key{must(keys.Current(t.Context(), "acme")), must(keys.Current(t.Context(), "other")), must(keys.Current(t.Context(), "keyless"))}
	for i, key := range all {
		sealed := key.Seal(nil, "name", []byte("label"), []byte("content"))
		opens := func(key *keyring.Key, name, label string, sealed []byte) bool {
			content, err := key.Open(name, []byte(label), sealed)
			return err == nil && string(content) == "content"
		}
		next := all[(i+1)%len(all)]
		if !opens(key, "name", "label", sealed) || opens(key, "other", "label", sealed) || opens(key, "name", "other", sealed) || opens(next, "name", "label", sealed) {
			t.Errorf("%s: not bound to exactly its key, name and label", key)
		}
		for n := range sealed {
			flipped := bytes.Clone(sealed)
			flipped[n] ^= 1
			if opens(key, "name", "label", flipped) || opens(key, "name", "label", sealed[:n]) {
				t.Errorf("%s: opens with damage at byte %d", key, n)
			}
		}
		if bytes.Equal(key.NewHash().Sum(nil), next.NewHash().Sum(nil)) {
			t.Errorf("%s and %s name chunks alike", key, next)
		}
	}
}

func TestAgeFiles(t *testing.T) {
	old, fresh := must(age.GenerateX25519Identity()), must(age.GenerateHybridIdentity())
	id := must(ring(keyring.Config{AgeIdentity: write(t, old.String())}).Current(t.Context(), "acme")).ID()

	both := ring(keyring.Config{AgeIdentity: write(t, fmt.Sprintf("\ufeff# keys\r\n\r\n%s\r\n %s \r\n", fresh, old))})
	if must(both.Current(t.Context(), "acme")).ID() == id || must(both.Find(t.Context(), "acme", id)).ID() != id {
		t.Error("the first identity must write, and the second still read")
	}
	_, err := both.Find(t.Context(), "other", id)
	refused(t, err, "wrong")
	_, err = both.Find(t.Context(), "acme", "")
	refused(t, err, "wrong")
	_, err = both.Find(t.Context(), "keyless", id)
	refused(t, err, "missing")
	_, err = both.Find(t.Context(), "acme", keyring.ClearID)
	refused(t, err, "read_unencrypted")
}

func TestBadConfig(t *testing.T) {
	t.Setenv("VAULT_ADDR", "")
	t.Setenv("VAULT_TOKEN", "")
	identity := must(age.GenerateX25519Identity())
	const local = "http://127.0.0.1:1"
	for saying, config := range map[string]keyring.Config{
		"exactly one":   {},
		"no such file":  {AgeIdentity: filepath.Join(t.TempDir(), "absent")},
		"no identity":   {AgeIdentity: write(t, "# nothing\n")},
		"line 1":        {AgeIdentity: write(t, identity.Recipient().String())},
		"line 2":        {AgeIdentity: write(t, "\n"+identity.String()[:60])},
		"vault.address": {Vault: &keyring.VaultConfig{Key: "k"}},
		"vault.key":     {Vault: &keyring.VaultConfig{Address: local}},
		"VAULT_TOKEN":   {Vault: &keyring.VaultConfig{Address: local, Key: "k"}},
		"PEM":           {Vault: &keyring.VaultConfig{Address: local, Key: "k", TokenFile: "t", CAFile: os.DevNull}},
	} {
		_, err := keyring.New(map[string]keyring.Config{"acme": config})
		refused(t, err, saying)
		if strings.Contains(fmt.Sprint(err), identity.String()[20:40]) {
			t.Errorf("the error has the secret: %v", err)
		}
	}
}

func TestVaultUnreachable(t *testing.T) {
	server := httptest.NewServer(nil)
	defer server.Close()
	config := &keyring.VaultConfig{Address: strings.Replace(server.URL, "http:", "https:", 1), Key: "k", TokenFile: write(t, "token")}
	_, err := ring(keyring.Config{Vault: config}).Current(t.Context(), "acme")
	refused(t, err, "unreachable")
}

func TestVault(t *testing.T) {
	ctx, root := t.Context(), storetest.Vault(t)
	// This is the policy that docs/store.md gives.
	storetest.VaultWrite(t, root, "sys/policies/acl/kiln", `{"policy":"path \"transit/hmac/kiln/sha2-256\" { capabilities = [\"update\"] }"}`, nil)
	var reply struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	storetest.VaultWrite(t, root, "auth/token/create", `{"policies":["kiln"]}`, &reply)
	config := *root
	config.TokenFile = write(t, reply.Auth.Token+"\r\n")
	keys := ring(keyring.Config{Vault: &config})

	first := must(keys.Current(ctx, "acme"))
	sealed := first.Seal(nil, "name", nil, []byte("content"))
	storetest.VaultWrite(t, root, "transit/keys/kiln/rotate", `{}`, nil)
	keys.Advance("acme", time.Minute)
	second := must(keys.Current(ctx, "acme"))
	if second.ID() == first.ID() {
		t.Error("the rotation was not noticed")
	}
	elsewhere := ring(keyring.Config{Vault: &config})
	if _, err := must(elsewhere.Find(ctx, "acme", first.ID())).Open("name", nil, sealed); err != nil {
		t.Errorf("another node, after a rotation: %v", err)
	}
	_, err := elsewhere.Find(ctx, "other", first.ID())
	refused(t, err, "wrong")

	storetest.VaultWrite(t, root, "transit/keys/kiln/config", `{"min_decryption_version":2,"min_encryption_version":2}`, nil)
	_, err = ring(keyring.Config{Vault: root}).Find(ctx, "acme", first.ID())
	refused(t, err, "version")
	absent := *root
	absent.Key = "absent"
	_, err = ring(keyring.Config{Vault: &absent}).Current(ctx, "acme")
	refused(t, err, "missing")

	storetest.VaultWrite(t, root, "auth/token/revoke", fmt.Sprintf(`{"token":%q}`, reply.Auth.Token), nil)
	if _, err := keys.Find(ctx, "acme", second.ID()); err != nil {
		t.Errorf("Vault was asked again within the lease: %v", err)
	}
	keys.Advance("acme", time.Minute)
	_, err = keys.Current(ctx, "acme")
	refused(t, err, "refused")
	_, err = keys.Find(ctx, "acme", second.ID())
	refused(t, err, "refused")
}
