package cluster

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// introduce has one node believe that another has some id, without gossip.
func introduce(t *testing.T, to, other *testNode, id string) {
	t.Helper()
	if err := to.view.alive(id, netip.MustParseAddrPort(other.config.Gossip), other.measure()); err != nil {
		t.Fatal(err)
	}
}

func TestOnlyMembersCallAndAnswer(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b")
	a, b := nodes[0], nodes[1]
	if err := errors.Join(a.call("b"), b.call("a"), a.call("a")); err != nil {
		t.Fatal(err)
	}

	stranger := start(t, Config{ID: "s", Secrets: []string{newSecret}, Join: []string{a.config.Gossip}})
	if _, known := a.Member("s"); known || len(stranger.Members()) != 1 {
		t.Error("a node with another secret has joined")
	}
	introduce(t, a, stranger, "s")
	introduce(t, a, b, "c") // as when c's address has passed to b
	for _, id := range []string{"s", "c", "nobody"} {
		if err := a.call(id); !errors.Is(err, ErrUnreachable) {
			t.Errorf("a call to %s: got %v, want ErrUnreachable", id, err)
		}
	}

	// These clients trust the server, so that only its own check can refuse them.
	for name, certificates := range map[string][]tls.Certificate{"no certificate": nil, "another fleet's": {stranger.keys.Load().certificate}} {
		client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: a.keys.Load().roots, ServerName: hostOf("a"), Certificates: certificates}}}
		if response, err := client.Get("https://" + a.self().PeerAddress); err == nil {
			response.Body.Close()
			t.Errorf("a client with %s was answered", name)
		}
	}
}

func TestTheSecretChangesWithNoOutage(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "a", "b", "c")
	var (
		callers sync.WaitGroup
		done    atomic.Bool
	)
	defer callers.Wait()
	defer done.Store(true)
	for _, from := range nodes {
		callers.Go(func() {
			for i := 0; !done.Load(); i++ {
				if err := from.call(nodes[i%3].ID()); err != nil {
					t.Error(err)
					return
				}
				time.Sleep(time.Millisecond)
			}
		})
	}
	// A host that is to be shut out keeps the old secret, and a connection made under it.
	retired := start(t, Config{ID: "r", Join: []string{nodes[0].config.Gossip}})
	if err := retired.call("a"); err != nil {
		t.Fatal(err)
	}
	oldKey, changes := nodes[0].Keys("x")[0], 0
	for _, round := range [][]string{{oldSecret, newSecret}, {newSecret, oldSecret}, {newSecret}} {
		for _, n := range nodes {
			if err := n.SetSecrets(round); err != nil {
				t.Fatal(err)
			}
			awaitMember(t, n.ID(), func(m Member) bool { return slices.Equal(m.Secrets, splitFingerprints(n.keys.Load().fingerprints)) }, nodes...)
			// At each step, gossip from every node still reaches every other.
			changes++
			for _, speaker := range nodes {
				speaker.status.Store(&Status{State: Ready, Sandboxes: changes})
			}
			for _, speaker := range nodes {
				awaitMember(t, speaker.ID(), func(m Member) bool { return m.Sandboxes == changes }, nodes...)
			}
		}
	}
	if err := retired.call("a"); err == nil {
		t.Error("the old secret still makes calls")
	}
	awaitView(t, "a:alive b:alive c:alive r:dead", nodes...)
	if keys := nodes[0].Keys("x"); len(keys) != 1 || bytes.Equal(keys[0], oldKey) || !bytes.Equal(keys[0], nodes[1].Keys("x")[0]) || bytes.Equal(keys[0], nodes[0].Keys("y")[0]) {
		t.Error("keys should follow the secret and the purpose, and not the node")
	}
	if err := nodes[0].SetSecrets(nil); err == nil {
		t.Error("the last secret could be taken away")
	}
	awaitAlive(t, append(nodes, start(t, Config{ID: "d", Secrets: []string{newSecret}, Join: []string{nodes[1].config.Gossip}}))...)
}
