package keyring_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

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
		config.Home = &keyring.Home{}
		_, err := keyring.New(map[string]keyring.Config{"acme": config})
		refused(t, err, saying)
		if strings.Contains(fmt.Sprint(err), identity.String()[20:40]) {
			t.Errorf("the error has the secret: %v", err)
		}
	}
}
