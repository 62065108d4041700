package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/releases"
)

// Nodes of both releases run here on what an appliance with an S3 store would give them.
// test/appliance boots the appliance itself, with no such store.
func TestAnAppliancesStoreThroughAnUpdateAndRollbacks(t *testing.T) {
	notInLab(t, "the git history")
	n := newNode(t, "")
	url, s3 := storetest.S3(t)
	current, old, base := n.bin, filepath.Join(must(releases.Checkout(t.Context(), 1))(t), "bin/kiln"), n.config
	parse := func(text string) *hostconfig.Config {
		return must(hostconfig.Parse("host.toml", []byte(text), node.CheckConfig))(t).For(hostconfig.Machine{})
	}
	run := func(bin, text string) {
		t.Helper()
		file := filepath.Join(n.dir, "host.toml")
		check(t, os.WriteFile(file, []byte(text), 0o600))
		args := []string{"host", "check-config", file}
		if said, err := exec.Command(bin, args...).CombinedOutput(); err != nil {
			t.Fatalf("%s refuses its config: %s", bin, said)
		}
		var host struct{ Node map[string]any }
		check(t, toml.Unmarshal([]byte(text), &host))
		n.stop(syscall.SIGTERM)
		n.bin, n.config = bin, string(must(toml.Marshal(host.Node))(t))+base
		n.start(t)
	}
	objects := must(store.Open(url, s3))(t)
	// stored leaves a sandbox in the store, and tells whether its variables can be read there.
	var boxes []box
	stored := func() (inTheClear bool) {
		t.Helper()
		mark := rand.Text()
		b := n.create(t, api.CreateRequest{Env: map[string]string{"MARK": mark}})
		b.startKeeper(b.ID)
		b.pause(api.PauseRequest{Wait: api.DurabilityStored})
		boxes = append(boxes, b)
		for _, object := range must(objects.List(t.Context(), "tenants/"))(t) {
			if strings.Contains(object.Key, b.ID) {
				content, _, _ := objects.Get(t.Context(), object.Key)
				inTheClear = inTheClear || bytes.Contains(content, []byte(mark))
			}
		}
		return inTheClear
	}

	first := fmt.Sprintf("operator_key_sha256 = %q\n[node]\nstore = %q\ns3 = { endpoint = %q, access_key = %q, secret_key = %q }\n",
		strings.Repeat("ab", 32), url, s3.Endpoint, s3.AccessKey, s3.SecretKey)
	run(old, first)
	n.bakeBusybox(t)
	equal(t, "whether release 1 stores in the clear", stored(), true)

	migrated := must(hostconfig.FromRelease1("host.toml", first, hostconfig.Machine{}))(t)
	run(current, migrated)
	equal(t, "whether the migrated host stores in the clear", stored(), true)
	run(old, must(parse(migrated).ForRelease1())(t))

	secretFile := filepath.Join(n.dir, "secret")
	check(t, os.WriteFile(secretFile, []byte(rand.Text()), 0o600))
	safe := first + fmt.Sprintf("cluster.secret_file = %q\n", secretFile)
	run(current, safe)
	must(n.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: madeUpToken(), Hosts: []string{"api.test"}}))(t)
	equal(t, "whether the host with a secret stores in the clear", stored(), false)
	run(old, must(parse(safe).ForRelease1())(t))
	equal(t, "whether release 1 stores in the clear after a rollback", stored(), false)
	resumeAll := func() {
		t.Helper()
		for _, b := range boxes {
			b.resume()
			b.expect(askKeeper, b.ID)
			b.pause(api.PauseRequest{Wait: api.DurabilityStored})
		}
		n.create(t, api.CreateRequest{Secrets: []api.SecretBinding{{Secret: "TOKEN"}}})
	}
	resumeAll()
	// An appliance's node finds by itself that it has become a fleet of one.
	n.args = []string{"--gossip", hostconfig.GossipAlone}
	run(current, safe)
	resumeAll()
}
