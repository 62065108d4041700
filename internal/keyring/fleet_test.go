package keyring_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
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
	both := agrees("new old", keys[0].Sealed)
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

// Nodes go through two rotations, each at its own pace, and any may stop following or
// restart at any point. A fourth of the runs also has a node that seals the key under its
// own list whatever the store says, as release 1 does.
func TestNoNodeUndoesARotation(t *testing.T) {
	rounds := []string{"a", "a b", "b a", "b", "b c", "c b", "c"}
	for seed := range uint64(60) {
		random, objects := rand.New(rand.NewPCG(seed, 0)), emptyStore(t)
		var kept [3][]byte
		var at [3]int
		agree := func(node int) {
			kept[node] = must(keyring.AgreeOnFleetKey(t.Context(), objects, secrets(rounds[at[node]]), kept[node])).Sealed
		}
		opens := func(secret string) bool {
			content, _, _ := objects.Get(t.Context(), "fleet/key")
			_, err := keyring.OpenFleetKey(content, secrets(secret))
			return err == nil
		}
		for node := range kept {
			agree(node)
		}
		const late = 2
		stopsAt := random.IntN(len(rounds) - 1)
		for round, list := range rounds {
			for _, node := range random.Perm(len(kept)) {
				if node != late || round <= stopsAt {
					at[node] = round
				}
				agree(node)
				agree(random.IntN(len(kept)))
			}
			if seed%4 == 0 && round > stopsAt {
				stale := must(keyring.OpenFleetKey(kept[late], secrets(rounds[stopsAt])))
				if err := errors.Join(objects.Delete(t.Context(), "fleet/key"), stale.Offer(t.Context(), objects, secrets(rounds[stopsAt]))); err != nil {
					t.Fatal(err)
				}
				if agree(0); len(list) > 1 {
					continue // only the end of a rotation is put right
				}
			}
			agree(late)
			for _, secret := range []string{"a", "b", "c"} {
				if want := strings.Contains(list, secret); opens(secret) != want {
					t.Fatalf("seed %d: with the fleet at %q and a node at %q, whether %q opens the key is %v", seed, list, rounds[at[late]], secret, !want)
				}
			}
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
	refused(t, err, "nothing shows who wrote it")
	_, err = plain.Find(t.Context(), "acme", configured.ID())
	refused(t, err, "age identity")
}
