package keyring_test

import (
	"context"
	"encoding/hex"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func TestAKeyInAWS(t *testing.T)    { tryCloudKey(t, inAWS(t)) }
func TestAKeyInGoogle(t *testing.T) { tryCloudKey(t, inGoogle(t)) }
func TestAKeyInAzure(t *testing.T)  { tryCloudKey(t, inAzure(t)) }

func tryCloudKey(t *testing.T, cloud cloudKey) {
	ctx, k := t.Context(), &transitKey{t: t, objects: emptyStore(t)}
	home := storetest.Home(k.objects)
	fresh := func() *keyring.Keyring { return ring(keyring.Config{Cloud: cloud, Home: storetest.Home(k.objects)}) }
	keys := ring(keyring.Config{Cloud: cloud, Home: home})
	first := k.current(keys)

	cloud.rotate()
	second := k.current(keys)
	must(k.rewrap(keys))
	if cloud.retire != nil {
		if cloud.retire(); first.ID() == second.ID() {
			t.Error("a rotation must give a new data key")
		}
	}
	k.wantOpen(fresh(), first, second)

	wrapped, version, err := cloud.Wrap(ctx, []byte("one label"), []byte("a secret"))
	if err != nil {
		t.Fatal(err)
	}
	for label, text := range map[string]string{"another label": wrapped, "one label": "A" + wrapped[:len(wrapped)-1]} {
		if _, err := cloud.Unwrap(ctx, []byte(label), text, version); !errors.Is(err, keyring.ErrUnusable) && !errors.Is(err, keyring.ErrRefused) {
			t.Errorf("what was not wrapped under %q gave %v", label, err)
		}
	}

	cloud.enable(false)
	keys.Advance("acme", 30*time.Second)
	refused(t, keys.Check(ctx, "acme"), "until the key is enabled")
	_, err = keys.Find(ctx, "acme", second.ID())
	refused(t, err, "must")
	keys = ring(keyring.Config{Cloud: cloud, Home: home})
	refused(t, keys.Disabled("acme"), "until the key is enabled") // also after a restart

	cloud.enable(true)
	if err := errors.Join(keys.Check(ctx, "acme"), keys.Disabled("acme"), ring(keyring.Config{Cloud: cloud, Home: home}).Disabled("acme")); err != nil {
		t.Fatal(err)
	}
	k.wantOpen(keys, first, second)
}

// A slowKMS wraps nothing, and takes its time.
type slowKMS struct{ down atomic.Bool }

func (s *slowKMS) Wrap(_ context.Context, _, secret []byte) (string, int, error) {
	if time.Sleep(time.Second); s.down.Load() {
		return "", 0, keyring.ErrUnreachable
	}
	return hex.EncodeToString(secret), 1, nil
}

func (s *slowKMS) Unwrap(_ context.Context, _ []byte, wrapped string, _ int) ([]byte, error) {
	if time.Sleep(time.Second); s.down.Load() {
		return nil, keyring.ErrUnreachable
	}
	return hex.DecodeString(wrapped)
}

func TestOnlyTheCheckWaitsForAKMS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, kms := t.Context(), &slowKMS{}
		keys := ring(keyring.Config{Cloud: kms, Home: storetest.Home(&storetest.Memory{})})
		for range 300 {
			if err := keys.Check(ctx, "acme"); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Second)
			began := time.Now()
			if must(keys.Find(ctx, "acme", must(keys.Current(ctx, "acme")).ID())); time.Since(began) > 0 {
				t.Fatalf("a use of the key waited for %v", time.Since(began))
			}
		}
		kms.down.Store(true)
		time.Sleep(time.Minute)
		refused(t, keys.Check(ctx, "acme"), "unreachable")
		if err := keys.Disabled("acme"); err != nil {
			t.Errorf("an outage was taken for a verdict: %v", err)
		}
	})
}
