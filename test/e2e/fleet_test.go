package e2e

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/test/testenv"
)

// A testFleet is real nodes that share a store, each in a network namespace of its own.
// They are on one bridge, with no route out.
//
//	a 198.51.100.11 ─┐           198.51.100.3    the store
//	b 198.51.100.12 ─┼─ bridge ─ 203.0.113.0/24  the test's servers, as in a world
//	c 198.51.100.13 ─┘           192.0.2.53      the DNS server
//
// The test reaches each node's API on that node's loopback, so no partition hides a node
// from the test.
type testFleet struct {
	*world  // for listen and resolve
	members []*member
	a, b, c *member // the first three
	// objects is the store as the test sees it, through any outage.
	objects store.Store

	secret      string
	storeConfig string
	proxy       *storetest.Proxy // nil if the store is a folder
}

// A member is one node of a testFleet. Each has the label name=NAME.
type member struct {
	*testNode
	name    string // a, b, c…
	id      string // known from its first start
	address netip.Addr
	ns      namespace
	fleet   *testFleet
}

var fleetStoreAddress = netip.MustParseAddr("198.51.100.3")

const (
	fleetGateway    = "198.51.100.2"
	fleetGossipPort = "7946"
	fleetEgress     = "[egress]\ndns = [\"192.0.2.53\"]\nopen = [\"203.0.113.0/24\"]\n"
)

// longFleetTest skips a test that is too long for `make test-slow`.
func longFleetTest(t testing.TB) {
	t.Helper()
	if os.Getenv("KILN_TEST_FLEET") == "" {
		t.Skip("is a long test of a fleet: run `make test-fleet`, or set KILN_TEST_FLEET=1")
	}
}

// startFleet starts three nodes with one configuration, and bakes "busybox" on the first.
func startFleet(t testing.TB, config string) *testFleet {
	t.Helper()
	f := newFleet(t, config, config, config)
	f.start(t)
	f.a.bakeBusybox(t)
	return f
}

// newFleet prepares the network, the store and a node for each configuration.
func newFleet(t testing.TB, configs ...string) *testFleet {
	t.Helper()
	f := wireFleet(t)
	f.openStore(t)
	for _, config := range configs {
		f.add(t, config)
	}
	return f
}

// wireFleet prepares only the network.
func wireFleet(t testing.TB) *testFleet {
	t.Helper()
	testenv.Guests(t)
	testenv.Slow(t)
	f := &testFleet{world: &world{remote: newNamespace(t), records: map[string][]netip.Addr{}}, secret: rand.Text() + rand.Text()}
	check(t, f.remote.do(func() error {
		bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
		// Without an address of its own, a bridge's changes as ports are added.
		bridge.Name, bridge.HardwareAddr = "wire", net.HardwareAddr{2, 0, 0, 0, 0, 2}
		return netlink.LinkAdd(bridge)
	}))
	check(t, f.remote.furnish("", fleetGateway+"/24", fleetStoreAddress.String()+"/24"))
	f.serveDNS(t)
	return f
}

func (f *testFleet) openStore(t testing.TB) {
	if _, err := exec.LookPath("weed"); err != nil && os.Getenv("KILN_TEST_LAB") != "" {
		t.Log("this lab has no SeaweedFS, so the nodes share a folder")
		url := "file://" + t.TempDir()
		f.storeConfig, f.objects = fmt.Sprintf("store = %q\n", url), must(store.Open(url, store.S3Options{}))(t)
		return
	}
	url, options := storetest.S3(t)
	f.proxy, f.objects = storetest.NewProxy(t, options), must(store.Open(url, options))(t)
	f.offerBucket(t, url, f.proxy.Options)
}

// offerBucket lets the nodes reach a server on the test's loopback, as their store.
func (f *testFleet) offerBucket(t testing.TB, url string, options store.S3Options) {
	address := fleetStoreAddress.String() + ":9000"
	go forwardTo(f.listen(t, address), namespace{}, strings.TrimPrefix(options.Endpoint, "http://"))
	options.Endpoint = "http://" + address
	f.storeConfig = s3Config(url, options)
}

// store is where to take the store Down and Up, for all nodes at once.
func (f *testFleet) store(t testing.TB) *storetest.Proxy {
	t.Helper()
	if f.proxy == nil {
		t.Skip("a folder cannot be taken down or cut off: run `make test-lab KILN_TEST_FLEET=1`")
	}
	t.Cleanup(f.proxy.Up)
	return f.proxy
}

// add prepares one more node. Its configuration is of tables alone. To one for [egress]
// the keys dns and open are added, and to one for [cluster] the label.
func (f *testFleet) add(t testing.TB, config string) *member {
	t.Helper()
	i := len(f.members)
	m := &member{name: string(rune('a' + i)), address: netip.AddrFrom4([4]byte{198, 51, 100, byte(11 + i)}), ns: newNamespace(t), fleet: f}
	check(t, f.remote.do(func() error {
		bridge, err := netlink.LinkByName("wire")
		if err != nil {
			return err
		}
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.Flags, pair.MasterIndex = "to-"+m.name, net.FlagUp, bridge.Attrs().Index
		pair.PeerName, pair.PeerNamespace = "wire", netlink.NsFd(m.ns.file.Fd())
		return netlink.LinkAdd(pair)
	}))
	check(t, m.ns.furnish(fleetGateway, m.address.String()+"/24"))

	for _, table := range []string{"[egress]\n", "[cluster]\n"} {
		if !strings.Contains(config, table) {
			config += "\n" + table
		}
	}
	config = strings.NewReplacer("[egress]\n", fleetEgress, "[cluster]\n", fmt.Sprintf("[cluster]\nlabels.name = %q\n", m.name)).Replace(config)
	// Jailed VMMs of different nodes must not share a user.
	m.testNode = nodeIn(t, t.TempDir(), fmt.Sprintf("first_uid = %d\n", 1_910_000_000+i<<16)+f.storeConfig+config)
	listener := namespace{}.listen(t, "127.0.0.1:0")
	go forwardTo(listener, m.ns, listener.Addr().String())
	m.url, m.env = "http://"+listener.Addr().String(), []string{"KILN_CLUSTER_SECRET=" + f.secret}
	m.wrapper = []string{"nsenter", fmt.Sprintf("--net=/proc/%d/fd/%d", os.Getpid(), m.ns.file.Fd())}
	t.Cleanup(func() {
		m.destroy()
		if t.Failed() {
			t.Logf("the log of the node %s (%s) ends with:\n%s", m.name, m.id, lastLines(m.log(), 40))
		}
	})
	if f.members = append(f.members, m); i < 3 {
		*[]**member{&f.a, &f.b, &f.c}[i] = m
	}
	return m
}

// start starts the nodes that do not run, and waits until all know each other.
func (f *testFleet) start(t testing.TB) {
	t.Helper()
	for _, m := range f.members {
		if !m.running() {
			m.start(t)
		}
	}
	f.awaitMembers(t)
}

// awaitMembers waits until each node that runs sees all that do.
func (f *testFleet) awaitMembers(t testing.TB) {
	t.Helper()
	running := slices.DeleteFunc(slices.Clone(f.members), func(m *member) bool { return !m.running() })
	eventually(t, func() error {
		for _, m := range running {
			seen := must(m.Cluster(t.Context()))(t).Nodes
			for _, other := range running {
				if !slices.ContainsFunc(seen, func(n api.ClusterNode) bool { return n.ID == other.id && n.State != api.NodeDown }) {
					return fmt.Errorf("the node %s does not see %s (%s) among %+v", m.name, other.name, other.id, seen)
				}
			}
		}
		return nil
	})
}

// start runs the node, for the first time or again, with one other node's address to
// join: that of one that runs, if there is any.
func (m *member) start(t testing.TB, env ...string) {
	t.Helper()
	m.args = []string{"--gossip", m.address.String() + ":" + fleetGossipPort}
	if i := slices.IndexFunc(m.fleet.members, func(other *member) bool { return other != m && other.running() }); i >= 0 {
		m.args = append(m.args, "--join", m.fleet.members[i].address.String()+":"+fleetGossipPort)
	}
	m.testNode.start(t, env...)
	m.id = must(m.Node(context.WithoutCancel(t.Context())))(t).ID
}

// kill is a loss of power: the node and its VMs end at once, and its disk stays.
func (m *member) kill() { m.destroy() }

// restart stops the node cleanly and starts it again. Its VMs go on.
func (m *member) restart(t testing.TB) {
	t.Helper()
	m.stop(syscall.SIGTERM)
	m.start(t)
}

// byID finds the node that a sandbox's record names.
func (f *testFleet) byID(t testing.TB, id string) *member {
	t.Helper()
	i := slices.IndexFunc(f.members, func(m *member) bool { return m.id == id })
	if i < 0 {
		t.Fatalf("the fleet has no node %q", id)
	}
	return f.members[i]
}

// others lists all nodes but m.
func (m *member) others() []*member {
	return slices.DeleteFunc(slices.Clone(m.fleet.members), func(other *member) bool { return other == m })
}

// cutFromPeers drops all packets between the node and the given ones, or else all others,
// until heal is called or the test ends.
func (m *member) cutFromPeers(t testing.TB, peers ...*member) (heal func()) {
	t.Helper()
	if len(peers) == 0 {
		peers = m.others()
	}
	var heals []func()
	for _, peer := range peers {
		heals = append(heals, m.ns.deafen(t, peer.address, m.address), peer.ns.deafen(t, m.address, peer.address))
	}
	return inTurn(heals...)
}

// cutFromStore does the same between the node and the store.
func (m *member) cutFromStore(t testing.TB) (heal func()) {
	t.Helper()
	m.fleet.store(t)
	return inTurn(m.ns.deafen(t, fleetStoreAddress, m.address), m.fleet.remote.deafen(t, m.address, fleetStoreAddress))
}

// isolate cuts the node from its peers and the store. Its guests still reach the test's servers.
func (m *member) isolate(t testing.TB) (heal func()) {
	t.Helper()
	return inTurn(m.cutFromStore(t), m.cutFromPeers(t))
}

func inTurn(steps ...func()) func() {
	return func() {
		for _, step := range steps {
			step()
		}
	}
}

// deafen drops the packets between two addresses as they arrive, so that their sender
// gets no error, as in a real partition.
func (ns namespace) deafen(t testing.TB, from, to netip.Addr) (heal func()) {
	t.Helper()
	conn := must(nftables.New(nftables.WithNetNSFd(int(ns.file.Fd()))))(t)
	table := conn.AddTable(&nftables.Table{Name: "cut-" + rand.Text(), Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{
		Name: "input", Table: table, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
	})
	const bothAddresses = 12 // their offset in an IPv4 header
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: bothAddresses, Len: 8},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: slices.Concat(from.AsSlice(), to.AsSlice())},
		&expr.Verdict{Kind: expr.VerdictDrop},
	}})
	check(t, conn.Flush())
	heal = sync.OnceFunc(func() {
		conn.DelTable(table)
		if err := conn.Flush(); err != nil {
			t.Errorf("heal a partition: %v", err)
		}
	})
	t.Cleanup(heal)
	return heal
}
