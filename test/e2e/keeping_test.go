package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/test/releases"
	"github.com/kilnvm/kiln/test/testenv"
)

// The sample's sandboxes are long past their dates, and are only in the node's private store.
func TestWhatRelease1PausedIsKept(t *testing.T) {
	testenv.Guests(t)
	ctx := t.Context()
	t.Chdir(t.TempDir())
	check(t, os.CopyFS(".", must(fs.Sub(releases.Files, "1/single"))(t)))
	check(t, os.Rename("store", "data/store"))
	n := nodeIn(t, t.TempDir(), privateStore+fmt.Sprintf("[tenants.%s.key]\nage_identity = 'tenant.key'\n", sampleTenant))
	n.dataDir = must(filepath.Abs("data"))(t)
	t.Cleanup(n.removeCgroups)
	n.startHere(t, func() time.Time { return time.Now().AddDate(2, 0, 0) })
	c := &testNode{Client: n.AsTenant(sampleTenant), dataDir: n.dataDir}
	c.dropLocalCopies(t)

	objects := must(store.Open("file://"+n.storeDir(), store.S3Options{}))(t)
	owners := chunkstore.New(objects, must(keyring.New(map[string]keyring.Config{sampleTenant: {AgeIdentity: "tenant.key"}}))(t))
	list := must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes
	equal(t, "the sandboxes", len(list), 2)
	for _, s := range list {
		equal(t, "the durability, and that it has no date", fmt.Sprint(s.Durability, s.ExpiresAt.IsZero()), fmt.Sprint(api.DurabilityLocal, true))
		// Release 1 would act on the date in the record, and at once on an empty one.
		eventually(t, func() error {
			var record struct{ Sandbox api.Sandbox }
			check(t, json.Unmarshal(must(owners.Owner(ctx, sampleTenant, s.ID))(t).Record, &record))
			if date := record.Sandbox.ExpiresAt; date.Year() < 2100 {
				return fmt.Errorf("the store's record has the date %v", date)
			}
			return nil
		})
		must(c.CreateCheckpoint(ctx, s.ID, api.CheckpointRequest{}))(t) // which fetches the pause
		for _, checkpoint := range must(c.ListCheckpoints(ctx, s.ID))(t) {
			equal(t, "a checkpoint's durability", checkpoint.Durability, api.DurabilityLocal)
		}
		check(t, c.DeleteSandbox(ctx, s.ID))
		eventually(t, func() error {
			if _, err := owners.Owner(ctx, sampleTenant, s.ID); !errors.Is(err, store.ErrNotFound) {
				return fmt.Errorf("the deletion has not reached the store: %w", err)
			}
			return nil
		})
	}
}

func TestANodeWithAPrivateStore(t *testing.T) {
	testenv.Slow(t)
	ctx := t.Context()
	n := startPublishing(t, privateStore)
	usual := n.config
	b := n.create(t, api.CreateRequest{})
	b.startKeeper("kept")
	wantError(t, failure(n.Pause(ctx, b.ID, stored)), api.CodeInvalidRequest, "--store")
	wantError(t, failure(n.CreateCheckpoint(ctx, b.ID, api.CheckpointRequest{Wait: api.DurabilityStored})), api.CodeInvalidRequest, "--store")
	equal(t, "the state after the refusals", b.get().State, api.StateRunning)
	b.checkpoint(api.CheckpointRequest{})
	b.pause(api.PauseRequest{})
	c := n.customer(t, "acme", api.Quota{})
	theirs := c.create(t, api.CreateRequest{})
	theirs.pause(api.PauseRequest{})

	t.Run("a refusal for lack of storage names the oldest", func(t *testing.T) {
		wantOnlyTheirs := func(code api.Code) {
			t.Helper()
			err := failure(c.CreateSandbox(ctx, api.CreateRequest{Template: busybox}))
			if wantError(t, err, code, theirs.ID); strings.Contains(err.Error(), b.ID) {
				t.Errorf("a tenant is told of another's sandbox: %v", err)
			}
		}
		c.limit(t, api.Holdings{StoredBytes: 1})
		wantOnlyTheirs(api.CodeQuotaExceeded)
		c.limit(t, api.Holdings{})
		n.restartWith(t, strings.Replace(usual, `disk_reserve = "256MiB"`, `disk_reserve = "1000000GiB"`, 1))
		wantOnlyTheirs(api.CodeDiskPressure)
		wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: busybox})), api.CodeDiskPressure, "are "+b.ID, theirs.ID)
		wantText(t, fmt.Sprint(must(n.Node(ctx))(t).Warnings), b.ID, theirs.ID)
	})

	n.restartWith(t, usual)
	n.awaitChores(t)
	equal(t, "the durability", b.get().Durability, api.DurabilityLocal)
	for _, path := range n.objectsOf(api.DefaultTenant) {
		if !strings.Contains(path, "/secrets/") && n.storeFiles()[path] > 0 {
			t.Errorf("the private store has %s", path)
		}
	}

	// A store that outlives the host gets all that was paused before.
	n.restartWith(t, strings.Replace(usual, privateStore, fmt.Sprintf("store = 'file://%s/store'\n", n.dir), 1))
	eventually(t, func() error {
		if got := fmt.Sprint(b.get().Durability, must(n.ListCheckpoints(ctx, b.ID))(t)[0].Durability); got != "storedstored" {
			return fmt.Errorf("the durabilities are %s", got)
		}
		return nil
	})
	theirs.delete()
	n.dropLocalCopies(t)
	b.resume()
	b.expect(askKeeper, "kept")
}
