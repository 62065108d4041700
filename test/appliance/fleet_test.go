package appliance

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// fleetAddress is that of a machine's second port, which leads only to the other machine.
func fleetAddress(i int) string { return fmt.Sprint("192.168.77.", i+1) }

// cable returns QEMU's arguments for that port, and the config's uplink on it.
func cable(i int, ports [2]int) (args []string, config string) {
	mac := fmt.Sprint("52:54:00:77:00:0", i+1)
	return []string{
		"-netdev", fmt.Sprintf("socket,id=fleet,localaddr=127.0.0.1:%d,udp=127.0.0.1:%d", ports[i], ports[1-i]),
		"-device", "virtio-net-pci,netdev=fleet,romfile=,mac=" + mac,
	}, fmt.Sprintf("[uplinks.fleet]\ninterfaces = [%q]\naddresses = ['%s/24']\n", mac, fleetAddress(i))
}

// twoHosts boots a fleet of release A that shares SeaweedFS.
func twoHosts(t *testing.T) (hosts [2]*machine, ids [2]string) {
	im := releaseA(t)
	t.Setenv("KILN_TEST_SLOW", "1")
	bucket, s3 := storetest.S3(t)
	server, ports, secret := netip.MustParseAddrPort(strings.TrimPrefix(s3.Endpoint, "http://")), [2]int{freePort(t), freePort(t)}, rand.Text()
	for i := range hosts {
		port, config := cable(i, ports)
		config += fmt.Sprintf(`[files]
secret = %q
[node]
store = %q
s3 = { endpoint = "http://%s", access_key = %q, secret_key = %q }
[node.cluster]
gossip = %q
join = [%q]
secret_file = "/run/kiln/files/secret"`, secret, bucket, serverAddress, s3.AccessKey, s3.SecretKey, fleetAddress(i), fleetAddress(0))
		m := boot(t, options{
			disks: []string{newDisk(t, im.file("kiln.raw"), 32<<30)}, config: hostConfig(config),
			serverPort: int(server.Port()), lean: true, qemu: port,
		})
		// A console is named for the test, which has two.
		log := fmt.Sprintf("%s-%d.log", strings.TrimSuffix(m.log, ".log"), i+1)
		must(t, os.Rename(m.log, log))
		m.log, hosts[i] = log, m
	}
	for i, m := range hosts {
		m.awaitBase(t)
		node, err := m.client.Node(t.Context())
		must(t, err)
		ids[i] = node.ID
	}
	return hosts, ids
}

func awaitReady(t *testing.T, hosts [2]*machine) {
	t.Helper()
	for _, m := range hosts {
		m.await(t, "two ready nodes", func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			fleet, err := m.client.Cluster(ctx)
			if err == nil && (len(fleet.Nodes) != 2 || fleet.Nodes[0].State != api.NodeReady || fleet.Nodes[1].State != api.NodeReady) {
				err = fmt.Errorf("the fleet is %+v", fleet.Nodes)
			}
			return err
		})
	}
}

func TestAResumeOnAnotherHostIsLazy(t *testing.T) {
	hosts, ids := twoHosts(t)
	awaitReady(t, hosts)
	entry := hosts[0]
	w := entry.newWitness(t)
	const sum = "md5sum /dev/shm/random /random"
	want := entry.mustKiln(t, "exec", w.id, "--", "sh", "-c", "for file in /dev/shm/random /random; do head -c $((24 << 20)) /dev/urandom >$file; done; "+sum)
	paused, err := entry.client.Pause(t.Context(), w.id, api.PauseRequest{Wait: api.DurabilityStored})
	must(t, err)

	other := 1 - slices.Index(ids[:], paused.Node)
	resumed, err := hosts[other].client.OnNode(ids[other]).Resume(t.Context(), w.id, api.ResumeRequest{})
	must(t, err)
	contains(t, "the phases of the resume", resumed.Phases, "pager")
	w.survives(t, entry)
	contains(t, "the sums", entry.mustKiln(t, "exec", w.id, "--", "sh", "-c", "sync; echo 3 >/proc/sys/vm/drop_caches; "+sum), want)
	entry.await(t, "the fetch to end", func() error {
		s, err := entry.client.GetSandbox(t.Context(), w.id)
		if err == nil && s.Fetching != nil {
			err = fmt.Errorf("it is %+v", *s.Fetching)
		}
		return err
	})
}

func TestAFleetMovesASandboxAndUpdates(t *testing.T) {
	b := bundle(t, "B")
	hosts, ids := twoHosts(t)
	awaitReady(t, hosts)
	entry := hosts[0]

	w, count := entry.newWitness(t), 0
	// The number lives in the shell's memory, so a new shell would start again from 1.
	entry.mustKiln(t, "exec", "-d", w.id, "--", "sh", "-c", `i=1; while :; do echo $((i += 1)) >/dev/next; mv /dev/next /dev/count; busybox usleep 500000; done`)
	// counts returns the node on which the sandbox goes on, as seen through either host.
	counts := func() string {
		t.Helper()
		for _, m := range hosts {
			w.survives(t, m)
			first := 0
			m.await(t, "the counter to rise", func() error {
				out, err := m.kiln(t, "exec", w.id, "--", "cat", "/dev/count")
				now, _ := strconv.Atoi(out)
				if err != nil {
					return fmt.Errorf("%w: %s", err, out)
				}
				if now < count {
					t.Fatalf("the counter went from %d back to %d", count, now)
				}
				if count = now; first == 0 {
					first = now
				}
				if now == first {
					return fmt.Errorf("it stands at %d", now)
				}
				return nil
			})
		}
		s, err := entry.client.GetSandbox(t.Context(), w.id)
		must(t, err)
		if s.Platform.VMM != "firecracker" {
			t.Errorf("the sandbox runs on %s", s.Platform.VMM)
		}
		return s.Node
	}

	from := counts()
	entry.mustKiln(t, "cluster", "drain", from)
	if to := counts(); to == from {
		t.Fatalf("after the drain the sandbox is still on %s", from)
	}
	entry.mustKiln(t, "cluster", "uncordon", from)
	awaitReady(t, hosts)

	contains(t, "the plan", entry.mustKiln(t, "cluster", "update", b, "--dry-run"), "drain and update, as the canary", "last compatible node: 0")
	for _, m := range hosts {
		m.awaitSlots(t, "a=A good, b= empty")
	}
	t.Log(entry.mustKiln(t, "cluster", "update", b, "--soak", "10s"))
	for _, m := range hosts {
		m.awaitSlots(t, "b=B good, a=A good")
	}
	awaitReady(t, hosts)
	// The entry is updated last, and hands the sandbox to a node that is one release ahead.
	if on := counts(); on != ids[1] {
		t.Errorf("after the update the sandbox is on %s, want %s", on, ids[1])
	}
	if again := entry.mustKiln(t, "cluster", "update", b); strings.Count(again, "up to date") != 2 {
		t.Errorf("a second update printed:\n%s", again)
	}
}
