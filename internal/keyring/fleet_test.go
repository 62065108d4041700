package keyring_test

import (
	"bytes"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func emptyStore(t *testing.T) store.Store {
	return must(store.Open("file://"+t.TempDir(), store.S3Options{}))
}

func secrets(list string) [][]byte { return bytes.Fields([]byte(list)) }

func TestAFleetKeepsOneKeyThroughItsSecrets(t *testing.T) {
	objects := emptyStore(t)
	var keys [4]*keyring.FleetKey
	var nodes sync.WaitGroup
	for i := range keys {
		nodes.Go(func() { keys[i] = must(keyring.AgreeOnFleetKey(t.Context(), objects, secrets("old"), nil)) })
	}
	nodes.Wait()
	agrees := func(list string, kept []byte) *keyring.FleetKey {
		t.Helper()
		key, err := keyring.AgreeOnFleetKey(t.Context(), objects, secrets(list), kept)
		if err != nil || key.Own().ID() != keys[0].Own().ID() {
			t.Fatalf("with %q: got another key, or %v", list, err)
		}
		return key
	}
	for _, key := range keys {
		agrees("old", key.Sealed)
	}
	both := agrees("new old", nil)
	agrees("old", nil) // a node that has missed the change
	agrees("new", both.Sealed)
	agrees("new", nil)

	other := must(keyring.AgreeOnFleetKey(t.Context(), emptyStore(t), secrets("new"), nil))
	for _, c := range []struct {
		objects      store.Store
		list, saying string
		kept         []byte
	}{
		{objects, "old", "another secret", nil},
		{objects, "new", "another fleet's", other.Sealed},
		{emptyStore(t), "new", "has no fleet/key", both.Sealed},
	} {
		if _, err := keyring.AgreeOnFleetKey(t.Context(), c.objects, secrets(c.list), c.kept); err == nil || !strings.Contains(err.Error(), c.saying) {
			t.Errorf("got %v, want an error that says %q", err, c.saying)
		}
	}
}

func TestEveryTenantOfAFleetHasAKey(t *testing.T) {
	fleet := must(keyring.AgreeOnFleetKey(t.Context(), emptyStore(t), secrets("secret"), nil))
	plain, own := must(keyring.New(nil)), must(keyring.New(map[string]keyring.Config{"acme": {AgeIdentity: storetest.AgeIdentity(t)}}))
	plain.JoinFleet(fleet)
	own.JoinFleet(fleet)
	derived, configured := must(plain.Current(t.Context(), "acme")), must(own.Current(t.Context(), "acme"))
	if ids := map[string]bool{derived.ID(): true, configured.ID(): true, must(plain.Current(t.Context(), "other")).ID(): true, fleet.Own().ID(): true, keyring.ClearID: true}; len(ids) != 5 {
		t.Errorf("keys are shared: %v", ids)
	}
	if _, err := must(own.Find(t.Context(), "acme", derived.ID())).Open("name", nil, derived.Seal(nil, "name", nil, nil)); err != nil {
		t.Errorf("a tenant that got a key of its own cannot read what it had: %v", err)
	}
	_, err := plain.Find(t.Context(), "acme", keyring.ClearID)
	refused(t, err, "no node of this fleet")
	_, err = plain.Find(t.Context(), "acme", configured.ID())
	refused(t, err, "age identity")
}
