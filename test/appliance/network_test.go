package appliance

import (
	"encoding/binary"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"
)

// A trunk is a switch whose ports carry only tagged frames. One VLAN leads to QEMU's own network.
type trunk struct {
	mu sync.Mutex
	// senders has the source addresses of that VLAN.
	senders map[string]bool
	active  int // the port that it was last heard on
}

// newTrunk returns QEMU's arguments for options.ports, with a port for each address.
func newTrunk(t *testing.T, vlan uint16, macs ...string) (s *trunk, args []string) {
	s = &trunk{senders: map[string]bool{}}
	// Each wire is a pair of sockets on loopback, with a frame in each datagram.
	wire := func(id string) net.Conn {
		far := freePort(t)
		conn, err := net.Dial("udp", fmt.Sprint("127.0.0.1:", far))
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		args = append(args, "-netdev", fmt.Sprintf("socket,id=%s,localaddr=127.0.0.1:%d,udp=%s", id, far, conn.LocalAddr()))
		return conn
	}
	each := func(conn net.Conn, handle func(frame []byte)) {
		for frame := make([]byte, 1<<16); t.Context().Err() == nil; {
			if n, err := conn.Read(frame); err == nil && n >= 18 {
				handle(frame[:n])
			}
		}
	}
	tag := binary.BigEndian.AppendUint16([]byte{0x81, 0}, vlan)
	router, ports := wire("router"), make([]net.Conn, len(macs))
	args = append(args, "-netdev", "hubport,id=inner,hubid=0,netdev=net", "-netdev", "hubport,id=outer,hubid=0,netdev=router")
	for i, mac := range macs {
		ports[i] = wire(fmt.Sprint("port", i))
		args = append(args, "-device", fmt.Sprintf("virtio-net-pci,id=nic%d,netdev=port%[1]d,romfile=,mac=%s", i, mac))
		go each(ports[i], func(frame []byte) {
			// The top bits of a tag are its priority.
			if frame[14] &= 0x0f; slices.Equal(frame[12:16], tag) {
				s.mu.Lock()
				s.senders[net.HardwareAddr(frame[6:12]).String()], s.active = true, i
				s.mu.Unlock()
				_, _ = router.Write(slices.Delete(frame, 12, 16))
			}
		})
	}
	go each(router, func(frame []byte) {
		s.mu.Lock()
		defer s.mu.Unlock()
		_, _ = ports[s.active].Write(slices.Concat(frame[:12], tag, frame[12:]))
	})
	return s, args
}

func (s *trunk) state() (senders []string, active int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.senders)), s.active
}

func TestATaggedVLANOnABond(t *testing.T) {
	// The port that is named first is found last.
	const first, second = "52:54:00:00:00:02", "52:54:00:00:00:01"
	config := hostConfig(fmt.Sprintf(`[network]
interfaces = [%q, %q]
bond = "active-backup"
vlan = 100
routes = [{ to = "198.51.100.0/24", via = "10.0.2.9" }]
[uplinks.storage]
vlan = 200
addresses = ["203.0.113.7/32"]
gateways = ["192.0.2.1"]
routes = [{ to = "203.0.113.128/25", via = "192.0.2.2" }]`, first, second))
	routes := http.NewServeMux()
	routes.HandleFunc("/seed/user-data", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, config) })
	im := releaseA(t)
	rack, ports := newTrunk(t, 100, second, first)
	arguments := fmt.Sprintf("ds=nocloud;s=http://%s/seed/ kiln.network.interfaces=%s,,%s kiln.network.bond=active-backup kiln.network.vlan=100", serverAddress, first, second)
	m := boot(t, options{
		disks: []string{newDisk(t, im.file("kiln.raw"), 32<<30)}, ports: ports, serverPort: serve(t, routes),
		qemu: []string{"-smbios", "type=11,value=io.systemd.stub.kernel-cmdline-extra=" + arguments},
	})
	m.awaitBase(t)
	m.runsFirecracker(t, "tagged", "echo", "tagged")
	contains(t, "the status", m.mustKiln(t, "host", "status"), "/seed/user-data", "10.0.2.15/24", "203.0.113.7/32")
	// These only look at the routes.
	for query, want := range map[string]string{
		"198.51.100.1":                  "via 10.0.2.9 dev kiln-vlan",
		"203.0.113.200":                 "via 192.0.2.2 dev vlan-storage",
		"192.0.2.99 from 203.0.113.7":   "via 192.0.2.1 dev vlan-storage",
		"198.51.100.1 from 203.0.113.7": "via 10.0.2.9 dev kiln-vlan",
	} {
		contains(t, "the route to "+query, m.ssh(t, "ip route get "+query), want)
	}

	_, was := rack.state()
	m.tell(t, fmt.Sprintf("set_link nic%d off", was))
	m.awaitBase(t)
	if senders, active := rack.state(); active == was || !slices.Equal(senders, []string{first}) {
		t.Errorf("the switch has heard from %v, last on port %d", senders, active)
	}
}
