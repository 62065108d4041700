package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testenv"
)

var stored = api.PauseRequest{Wait: api.DurabilityStored}

// dropLocalCopies removes every snapshot but the templates', as eviction would.
func (n *testNode) dropLocalCopies(t testing.TB) {
	t.Helper()
	keep := map[string]bool{}
	for _, template := range must(n.ListTemplates(t.Context()))(t) {
		keep[template.BuildID] = true
	}
	for _, entry := range must(os.ReadDir(filepath.Join(n.dataDir, "snapshots")))(t) {
		if !keep[entry.Name()] {
			check(t, os.RemoveAll(filepath.Join(n.dataDir, "snapshots", entry.Name())))
		}
	}
}

// wantEmptyStore deletes the template too, and waits for the collector.
func (n *testNode) wantEmptyStore(t testing.TB) {
	t.Helper()
	check(t, n.DeleteTemplate(t.Context(), busybox))
	eventually(t, func() error {
		files := n.storeFiles()
		// Locks are empty. Usage, the tenant's CA and the store's identity outlive every sandbox.
		maps.DeleteFunc(files, func(path string, size int64) bool {
			return size == 0 || strings.Contains(path, "/store/usage/") || strings.HasSuffix(path, "/secrets/authority") || strings.HasSuffix(path, "/store/identity")
		})
		if len(files) > 0 {
			return fmt.Errorf("the store still holds %v", files)
		}
		return nil
	})
}

func s3Config(url string, o store.S3Options) string {
	return fmt.Sprintf("store = %q\n[s3]\nendpoint = %q\naccess_key = %q\nsecret_key = %q\n", url, o.Endpoint, o.AccessKey, o.SecretKey)
}

// secretConfig gives a lone node a new secret.
func secretConfig(t testing.TB) string {
	file := filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(file, []byte(rand.Text()), 0o600))
	return fmt.Sprintf("[cluster]\nsecret_file = %q\n", file)
}

// wantMoves pauses a sandbox on one node, and resumes it on others that have only the
// store: one with no key, and one with the key.
func wantMoves(t *testing.T, storeConfig, keyConfig string) {
	first, keyless, second := startNode(t, storeConfig+keyConfig), newNode(t, storeConfig), newNode(t, storeConfig+keyConfig)
	b := first.create(t, api.CreateRequest{Labels: map[string]string{"label": "a private label"}})
	b.startKeeper("early")
	b.checkpoint(api.CheckpointRequest{Name: "early"})
	b.sh(tellKeeper("late") + "; echo a private file >/file")
	equal(t, "the durability", b.pause(stored).Durability, api.DurabilityStored)

	keyless.start(t)
	wantError(t, failure(keyless.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodeKeyUnavailable, "encrypted")

	first.stop(syscall.SIGKILL)
	second.start(t)
	moved := second.own(t, b.Sandbox)
	equal(t, "the state, seen from the store", moved.get().State, api.StatePaused)
	equal(t, "the node", moved.resume().Node, must(second.Node(t.Context()))(t).ID)
	moved.expect(askKeeper+"; cat /file", "late\na private file")
	moved.sh(tellKeeper("moved"))

	// The first node comes back with a stale copy, which must never run.
	first.start(t)
	wantError(t, failure(first.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodeSandboxElsewhere)
	first.wantNoStrays(t)
	first.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: "early"}}).expect(askKeeper, "early")
	moved.pause(stored)
	b.resume()
	b.expect(askKeeper, "moved")
	b.pause(stored)
	b.delete()
	eventually(t, func() error {
		if _, err := second.Resume(t.Context(), b.ID, api.ResumeRequest{}); api.CodeOf(err) != api.CodeSandboxElsewhere {
			wantError(t, err, api.CodeSandboxNotFound)
			return nil
		}
		return errors.New("the deletion has not reached the store")
	})
}

func TestASandboxMovesThroughAFolder(t *testing.T) {
	testenv.Slow(t)
	wantMoves(t, fmt.Sprintf("store = 'file://%s'\n", t.TempDir()), fmt.Sprintf("[tenants.default.key]\nage_identity = %q\n", storetest.AgeIdentity(t)))
}

func TestWithS3(t *testing.T) {
	testenv.Guests(t)
	notInLab(t, "SeaweedFS and Vault; `make test-slow` runs this")
	url, options := storetest.S3(t)

	t.Run("a sandbox moves under a key in Vault", func(t *testing.T) {
		vault := storetest.Vault(t)
		wantMoves(t, s3Config(url+"/moves", options)+secretConfig(t),
			fmt.Sprintf("[tenants.default.key.vault]\naddress = %q\nmount = %q\nkey = %q\ntoken_file = %q\n", vault.Address, vault.Mount, vault.Key, vault.TokenFile))
	})

	t.Run("a store that is down or slow", func(t *testing.T) {
		proxy := storetest.NewProxy(t, options)
		n := startNode(t, s3Config(url+"/outage", proxy.Options)+secretConfig(t))
		b, doomed := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
		b.startKeeper("kept")
		doomed.pause(stored)

		proxy.Down()
		wantError(t, failure(n.Pause(t.Context(), b.ID, stored)), api.CodeStoreUnavailable, "safe on this node")
		equal(t, "the durability", b.get().Durability, api.DurabilityLocal)
		b.resume()
		wantError(t, failure(n.Resume(t.Context(), doomed.ID, api.ResumeRequest{})), api.CodeStoreUnavailable)

		proxy.Slow(time.Hour)
		b.cycle()
		n.create(t, api.CreateRequest{}).expect("echo works", "works")
		doomed.delete()
		wantError(t, failure(n.GetSandbox(t.Context(), doomed.ID)), api.CodeSandboxNotFound)
		b.pause(api.PauseRequest{})
		n.stop(syscall.SIGKILL)

		// The next node finishes the work unasked.
		proxy.Slow(50 * time.Millisecond)
		n.start(t)
		eventually(t, func() error {
			if durability := b.get().Durability; durability != api.DurabilityStored {
				return fmt.Errorf("the durability is %s", durability)
			}
			return nil
		})
		n.dropLocalCopies(t)
		proxy.LoseReplies(1)
		b.resume()
		b.expect(askKeeper, "kept")
	})
}

func TestUploadsAndDamage(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	b.startKeeper("kept")
	b.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored})
	before := n.storeFiles()

	b.sh("head -c 10485760 /dev/urandom >/random")
	b.pause(stored)
	var added int64
	var biggest string
	after := n.storeFiles()
	for path, size := range after {
		if added += max(size-before[path], 0); before[path] == 0 && size > after[biggest] {
			biggest = path
		}
	}
	t.Logf("after a 10 MiB file, the upload was %.1f MiB", float64(added)/(1<<20))
	if added < 10<<20 || added >= 40<<20 {
		t.Errorf("the upload was %d bytes, want from 10 MiB to under 40 MiB", added)
	}

	// A damaged chunk is refused by name, and spoils nothing. A resume might not need it at once.
	n.dropLocalCopies(t)
	pack := must(os.ReadFile(biggest))(t)
	check(t, flipByte(biggest))
	wantError(t, failure(n.CreateCheckpoint(t.Context(), b.ID, api.CheckpointRequest{})), api.CodeSnapshotDamaged, filepath.Base(biggest))
	n.wantNoStrays(t)
	check(t, os.WriteFile(biggest, pack, 0o600))
	b.resume()

	// A damaged local copy is replaced from the store.
	check(t, n.DeleteCheckpoint(t.Context(), b.ID, api.LatestCheckpoint))
	b.pause(stored)
	check(t, flipByte(filepath.Join(n.onlySnapshot(t), "state")))
	b.resume()
	b.expect(askKeeper+"; wc -c </random", "kept\n10485760")
	b.delete()
	n.wantEmptyStore(t)
}
