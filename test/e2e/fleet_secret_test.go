package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

func TestFleetChangesItsSecretAndRestarts(t *testing.T) {
	dir, f := t.TempDir(), newFleet(t)
	file := func(m *member) string { return filepath.Join(dir, m.name) }
	give := func(m *member, secrets string) {
		check(t, os.WriteFile(file(m)+".new", []byte(secrets+"\n"), 0o600))
		check(t, os.Rename(file(m)+".new", file(m)))
	}
	for _, name := range []string{"a", "b", "c"} {
		m := f.add(t, fmt.Sprintf("[cluster]\nsecret_file = %q\n", filepath.Join(dir, name)))
		m.env = nil
		give(m, f.secret)
	}
	f.a.start(t)
	f.b.start(t)
	f.awaitMembers(t)
	must(f.a.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: madeUpToken()}))(t)
	fingerprints := func(of *member) []string {
		nodes := must(f.a.Cluster(t.Context()))(t).Nodes
		return nodes[slices.IndexFunc(nodes, func(n api.ClusterNode) bool { return n.ID == of.id })].Secrets
	}

	next := rand.Text()
	for _, round := range []string{f.secret + "," + next, next + "," + f.secret, next} {
		for _, m := range []*member{f.a, f.b} {
			before := fingerprints(m)
			give(m, round)
			eventually(t, func() error {
				// No call between them may fail, before or after.
				must(f.a.OnNode(f.b.id).Node(t.Context()))(t)
				must(f.b.OnNode(f.a.id).Node(t.Context()))(t)
				if slices.Equal(fingerprints(m), before) {
					return fmt.Errorf("%s still has the secrets %v", m.name, before)
				}
				return nil
			})
		}
		equal(t, "the secrets of b", fmt.Sprint(fingerprints(f.b)), fmt.Sprint(fingerprints(f.a)))
	}

	// A node that never knew the old secret reads what was stored under it.
	give(f.c, next)
	f.start(t)
	equal(t, "the secrets that c lists", len(must(f.c.ListSecrets(t.Context()))(t)), 1)

	for _, m := range f.members {
		m.stop(syscall.SIGTERM)
	}
	for _, m := range f.members {
		m.args = []string{"--gossip", m.address.String()} // with none to join
		m.testNode.start(t)
	}
	f.awaitMembers(t)
	equal(t, "the node that answers", must(f.c.OnNode(f.a.id).Node(t.Context()))(t).ID, f.a.id)

	// An update asks every node through one, and leaves alone those that are no appliances.
	bundle := filepath.Join(dir, "bundle")
	release := bootslot.Release{Version: "2"}
	check(t, os.WriteFile(bundle, bootslottest.New(t, release).Bundle(t, release, []byte("root")), 0o600))
	_, stderr, status := f.c.kiln(t, "", "cluster", "update", bundle)
	wantText(t, stderr, "no appliance is among")
	equal(t, "the exit status", status, 1)
}
