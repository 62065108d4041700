package test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

var operatorKey = "e2b_" + strings.Repeat("7e57", 10)

var operatorHash = fmt.Sprintf("%x", sha256.Sum256([]byte(operatorKey)))

const fleetSecret = "a-secret-that-serves-only-tests"

// A node is a Kiln node with a registry beside it.
type node struct {
	*api.Client
	*daemon
	url string
}

// startRegistry returns the name of an image that has only BusyBox.
func startRegistry(t testing.TB) (*testimage.Registry, string) {
	registry := testimage.MemoryRegistry(t, guardPrivate)
	return registry, busybox(t).Push(t, registry, "busybox:1")
}

func busybox(t testing.TB) testimage.Image {
	image := testimage.New(vmmtest.BusyboxLayer(t))
	image.Env, image.Entrypoint, image.Cmd = []string{"PATH=/bin"}, []string{"sleep"}, []string{"infinity"}
	return image
}

// smallHost lets two cores admit many.
func smallHost(registry string) string {
	return fmt.Sprintf(`
[sandbox]
start_timeout = "10m"
[builds]
memory = "256MiB"
disk = "1GiB"
[admission]
cpu_overcommit = 100
disk_overcommit = 1000
disk_reserve = "256MiB"
[pool]
slots = 1
base_min = 0
base_max = 0
[registries.%q]
`, registry)
}

// startNode starts one on QEMU.
func startNode(t testing.TB, registry string, args ...string) *node {
	dir, listen := t.TempDir(), local(freePort(t))
	config := write(t, dir+"/node.toml", fmt.Sprintf("vmm = 'qemu'\nlisten = %q\noperator_key_sha256 = %q\n%s", listen, operatorHash, smallHost(registry)))
	n := &node{url: "http://" + listen}
	n.daemon = startDaemon(t, []string{"KILN_CLUSTER_SECRET=" + fleetSecret}, append([]string{binary("kiln"), "node", "--config=" + config, "--data-dir=" + dir + "/data"}, args...)...)
	n.Client = must(api.NewClient(n.url, operatorKey))(t)
	n.await(t)
	t.Cleanup(func() {
		n.release()
		n.await(t)
		n.deleteAll(t)
		n.hold(syscall.SIGTERM)
	})
	return n
}

func (n *node) await(t testing.TB) (id string) {
	eventually(t, func() error {
		described, err := n.Node(context.Background())
		if err == nil {
			id = described.ID
		}
		return err
	})
	return id
}

// deleteAll ends the node's VMs, which would outlive it.
func (n *node) deleteAll(t testing.TB) {
	ctx, own := context.Background(), n.OnNode(n.await(t))
	for _, tenant := range must(own.ListTenants(ctx))(t) {
		for box, err := range own.AsTenant(tenant.Name).Sandboxes(ctx, api.ListOptions{}) {
			if err == nil {
				err = own.AsTenant(tenant.Name).DeleteSandbox(ctx, box.ID)
			}
			if err != nil {
				t.Log(err)
			}
		}
	}
}

// startFleet starts two nodes, of the machines a and b.
func startFleet(t testing.TB, registry string) (nodes []*node, store string) {
	store, first := t.TempDir(), ""
	for _, machine := range []string{"a", "b"} {
		gossip := local(freePort(t))
		freePort(t) // the next is for calls between nodes
		if first == "" {
			first = gossip
		}
		nodes = append(nodes, startNode(t, registry, "--store=file://"+store, "--gossip="+gossip, "--join="+first, "--label=machine="+machine))
	}
	for _, n := range nodes {
		eventually(t, func() error {
			var states []api.NodeState
			for _, member := range must(n.Cluster(context.Background()))(t).Nodes {
				states = append(states, member.State)
			}
			return is(states, "[ready ready]")
		})
	}
	return nodes, store
}

// onFirecracker says that a lone node is to be the chart's own, in the lab.
var onFirecracker = os.Getenv("KILN_TEST_VMM") == "firecracker"
