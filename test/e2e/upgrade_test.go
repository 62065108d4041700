package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testenv"
)

// In these tests release 1, built from git history, makes real things with its own guest
// agent, and this build takes them over.

func TestUpgradeOfANodeWithNoSettings(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	site := startSecretSite(t, w)
	n := w.newNode(t, "store = ''\n"+site.config)
	n.useRelease1(t)
	n.start(t)
	e := makeEstate(t, n, site, api.Placement{})
	// On a low disk, release 1 leaves only the copy in the store in its data folder.
	evicted := filepath.Join(n.dataDir, "snapshots", must(e.owner.ListCheckpoints(t.Context(), e.paused.ID))(t)[0].ID)
	n.stop(syscall.SIGTERM)
	check(t, os.Rename(evicted, filepath.Join(t.TempDir(), "evicted")))

	n.useThisBuild(t)
	n.start(t)
	equal(t, "when the paused sandbox is deleted", e.paused.get().ExpiresAt.IsZero(), true)
	e.wantWhole(t)
	e.wantToGrow(t)
	check(t, n.DeleteTenant(t.Context(), "acme"))
	n.awaitNoTenant(t, "acme")
}

func TestUpgradeEncryptsTheStoreOfALoneNode(t *testing.T) {
	f := newFleet(t)
	site := startSecretSite(t, f.world)
	first, heir := f.add(t, site.config), f.add(t, site.config)
	secret := first.env
	first.env = nil
	first.useRelease1(t)
	first.testNode.start(t)
	e := makeEstate(t, first.testNode, site, api.Placement{})
	if f.inTheClear(t, nil) == nil {
		t.Fatal("release 1 has stored nothing in the clear, so this test would show nothing")
	}
	first.stop(syscall.SIGTERM)
	former := must(f.objects.List(t.Context(), "tenants/"))(t)

	first.useThisBuild(t)
	if f.proxy != nil {
		wantText(t, fmt.Sprint(first.tryStart(t)), "the node exited", "secret_file = ", "unencrypted_store = true")
	}
	first.env = secret
	first.testNode.start(t)
	e.running.wantAlive("late")
	eventually(t, func() error {
		if warnings := fmt.Sprint(must(first.Node(t.Context()))(t).Warnings); strings.Contains(warnings, "in the clear") {
			return errors.New(warnings)
		}
		return f.inTheClear(t, former)
	})
	e.running.pause(stored)
	check(t, f.inTheClear(t, former))

	// The host is lost. Another has only the store and the secret.
	first.kill()
	heir.testNode.start(t)
	must(heir.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "acme"}))(t)
	e.owner = customer{name: "acme", operator: heir.testNode}.withKey(t, api.ScopeTenant).testNode
	e.wantStoredWhole(t)
	paused := box{e.paused.Sandbox, e.owner, t}
	paused.pause(stored)

	// It grows into a fleet by gossip alone, and the fleet outlives it.
	second := f.add(t, site.config)
	heir.stop(syscall.SIGTERM)
	heir.start(t)
	second.start(t)
	f.awaitMembers(t)
	f.awaitObjects(t, "holdings/"+heir.id+"/", 2)
	heir.kill()
	paused.node = customer{testNode: e.owner}.at(t, second)
	whenAvailable(t, func() (*api.Sandbox, error) { return paused.node.Resume(t.Context(), paused.ID, api.ResumeRequest{}) })
	paused.wantAlive("late")
}

func TestUpgradeOfAFleetOneNodeAtATime(t *testing.T) {
	f := newFleet(t)
	site := startSecretSite(t, f.world)
	config, inVault := site.config+fmt.Sprintf("[tenants.acme.key]\nage_identity = %q\n", storetest.AgeIdentity(t)), os.Getenv("KILN_TEST_LAB") == ""
	if inVault {
		vault, address := storetest.Vault(t), fleetStoreAddress.String()+":8200"
		go forwardTo(f.listen(t, address), namespace{}, strings.TrimPrefix(vault.Address, "http://"))
		config = site.config + fmt.Sprintf("[tenants.acme.key.vault]\naddress = 'http://%s'\nkey = %q\ntoken_file = %q\n", address, vault.Key, vault.TokenFile)
	}
	for range 2 {
		f.add(t, config).useRelease1(t)
	}
	f.start(t)
	e := makeEstate(t, f.a.testNode, site, api.Placement{Node: f.a.id})
	acme := customer{testNode: e.owner}
	upgrade := func(m *member) {
		m.useThisBuild(t)
		m.restart(t)
		f.awaitMembers(t)
	}
	resumeOn := func(m *member, word string) box {
		b := box{e.paused.Sandbox, acme.at(t, m), t}
		equal(t, "the node", b.resume().Node, m.id)
		b.wantAlive(word)
		return b
	}

	// A sandbox goes back and forth between the releases, and either node answers for both.
	upgrade(f.a)
	box{e.running.Sandbox, &testNode{Client: must(api.NewClient(f.b.url, e.owner.key))(t)}, t}.wantAlive("late")
	b := resumeOn(f.a, "late")
	b.sh(tellKeeper("mixed"))
	b.pause(stored)
	b = resumeOn(f.b, "mixed")
	e.paused.expect(tellKeeper("late"), "late")
	b.pause(stored)
	if inVault {
		wantError(t, failure(f.a.RewrapTenant(t.Context(), "acme")), api.CodeKeyUnavailable, f.b.id+" is upgraded")
		equal(t, "the wrapped keys, with release 1 in the fleet", len(must(f.objects.List(t.Context(), "tenants/acme/vault-keys"))(t)), 0)
	}

	upgrade(f.b)
	if inVault {
		eventually(t, func() error { return failure(f.b.RewrapTenant(t.Context(), "acme")) })
		wantText(t, f.b.show(t, "tenant", "rewrap", "acme"), "Version 1 ")
		wrapped, _, err := f.objects.Get(t.Context(), "tenants/acme/vault-keys")
		check(t, err)
		wantText(t, string(wrapped), `"vault:v1:`)
	}
	e.wantWhole(t)
}

// inTheClear names an object of a tenant's that says that it is not under the fleet's key,
// or a pack or manifest that is left of those in former.
func (f *testFleet) inTheClear(t testing.TB, former []store.Object) error {
	for _, object := range must(f.objects.List(t.Context(), "tenants/"))(t) {
		if strings.Contains(object.Key, "/data/") && slices.ContainsFunc(former, func(o store.Object) bool { return o.Key == object.Key }) {
			return fmt.Errorf("%s is left from before the upgrade", object.Key)
		}
		head, err := f.objects.GetRange(t.Context(), object.Key, 0, 64<<10)
		if !errors.Is(err, store.ErrNotFound) {
			check(t, err)
		}
		if bytes.Contains(head, []byte(`"key":"none"`)) || bytes.Contains(head, []byte(`"node_key":true`)) {
			return fmt.Errorf("%s is in the clear, or under a key that dies with its host", object.Key)
		}
	}
	return nil
}
