package sim

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"sync"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/seam"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/test/standintest"
)

// The nodes' lease is short, since fake time costs real time in ticks.
const lease, leaseMargin = 6 * time.Second, time.Second

// A host is a machine, on which one node runs at a time.
type host struct {
	world   *world
	name    string
	address netip.Addr
	disk    *disk
	memory  memory
	vms     *standintest.Host
	id, key string
	// adjust, if set, changes the config of the nodes that start from now on.
	adjust func(*node.Config)
	// reflink has the nodes that start from now on believe that their disk has it.
	reflink bool
	// uncached, if set, says which files are not in the page cache, and so are checked before or under a VM.
	uncached func(name string) bool

	mu      sync.Mutex // guards the rest
	process *process   // the latest
	// storeFault may change the fate of each call to the store.
	storeFault func(storetest.Call, *storetest.Fate)
	// commitFault may delay or fail each commit to the database.
	commitFault func() error
}

// A process is one run of a node.
type process struct {
	life context.Context
	die  context.CancelCauseFunc
	nic  *nic

	node    *node.Node    // nil if its start has failed
	started chan struct{} // closed when node is set
	gone    chan struct{} // closed when another may start
	leaving bool          // guarded by the host's lock
	plugIn  []func()      // end the silence of a host that has no power
}

func newHost(w *world, i int) *host {
	name := string(rune('A' + i))
	return &host{
		world: w, name: name, address: netip.AddrFrom4([4]byte{127, 0, 1, byte(i + 1)}), disk: &disk{dir: filepath.Join(scratch, name)},
		vms: &standintest.Host{
			Delay: func() time.Duration { return w.upTo(4 * time.Millisecond) }, Paging: w.lazy,
			Corrupted: func(err error) { w.failf("a guest on %s has met damage: %v", name, err) },
		},
	}
}

func (h *host) String() string { return h.name }

func (h *host) port(number int) string { return fmt.Sprint(h.address, ":", number) }

func (h *host) config() node.Config {
	c := node.DefaultConfig()
	c.DataDir, c.Listen = h.disk.dir, h.port(7070)
	c.Kernel, c.Guest = filepath.Join(scratch, "kernel"), filepath.Join(scratch, "kiln-guest")
	c.Pool = node.PoolConfig{Standby: c.Pool.Standby}
	c.Sandbox.Memory, c.Sandbox.Disk = 128<<20, 64<<20
	c.Cluster.Secret = "the-secret-of-a-simulation"
	if !h.world.private {
		c.Store = "s3://simulated"
	}
	if h.world.inFleet() {
		c.Cluster.Gossip, c.Cluster.Join = h.port(7946), []string{h.world.hosts[0].port(7946)}
		c.Cluster.Lease.Duration, c.Cluster.LeaseMargin.Duration = lease, leaseMargin
	}
	if h.adjust != nil {
		h.adjust(&c)
	}
	return c
}

// start has a node start as soon as the last one is gone. It does nothing if one is up.
func (h *host) start() {
	h.mu.Lock()
	defer h.mu.Unlock()
	last, w := h.process, h.world
	if last != nil && !last.leaving {
		return
	}
	p := &process{nic: &nic{network: w.network, address: h.address}, started: make(chan struct{}), gone: make(chan struct{})}
	p.life, p.die = context.WithCancelCause(context.Background())
	h.process = p
	go func() {
		defer close(p.started)
		if last != nil {
			<-last.gone
			for _, mend := range last.plugIn {
				mend()
			}
		}
		config := h.config()
		api, _ := p.nic.listen("tcp", config.Listen)
		config.Sockets = []net.Listener{api}
		var err error
		if p.node, err = node.Start(h.standIns(p), config, slog.New(nodeLog{h, p.life})); err != nil && p.life.Err() == nil {
			w.failf("%s does not start: %v", h, err)
		}
	}()
}

func (h *host) standIns(p *process) context.Context {
	ctx := seam.With(p.life, func(config microvm.HostConfig) (*microvm.Host, error) {
		opened, err := h.vms.Driver(p.life).Open(config)
		if err == nil {
			opened.Reflink = h.reflink
		}
		return opened, err
	})
	ctx = seam.With(ctx, snapshots.Threshold(1))
	ctx = seam.With(ctx, snapshots.PageCache(h.isCached))
	ctx = seam.With(ctx, p.nic.listen)
	ctx = seam.With(ctx, p.nic.dial)
	ctx = seam.With(ctx, p.nic.gossip(h.port(7946)))
	ctx = seam.With(ctx, h.measure)
	ctx = seam.With(ctx, func() admission.Usage { return h.measure().Disk })
	if h.world.private {
		return ctx
	}
	return seam.With(ctx, func(string, store.S3Options) (store.Store, error) {
		return storetest.Faulty{Store: h.world.store, Decide: func(call storetest.Call) storetest.Fate { return h.decide(p, call) }}, nil
	})
}

func (h *host) isCached(file string) bool {
	return h.uncached == nil || !h.uncached(filepath.Base(file))
}

func (h *host) decide(p *process, call storetest.Call) storetest.Fate {
	fate := storetest.Fate{Out: h.world.upTo(3 * time.Millisecond), Back: h.world.upTo(3 * time.Millisecond)}
	h.mu.Lock()
	fault := h.storeFault
	h.mu.Unlock()
	if p.life.Err() != nil {
		fate.Outcome = storetest.Refused
	} else if fault != nil {
		fault(call, &fate)
	}
	return fate
}

func (h *host) onStore(fault func(storetest.Call, *storetest.Fate)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.storeFault = fault
}

func (h *host) onCommit(fault func() error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.commitFault = fault
}

func (h *host) beforeCommit() error {
	h.mu.Lock()
	fault := h.commitFault
	h.mu.Unlock()
	if fault == nil {
		return nil
	}
	return fault()
}

func (h *host) latest() *process {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.process
}

// up reports that a node serves.
func (h *host) up() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	select {
	case <-h.process.started:
		return !h.process.leaving
	default:
		return false
	}
}

func (h *host) awaitStart() {
	p := h.latest()
	if <-p.started; p.node == nil {
		h.world.t.FailNow()
	}
	if h.id == "" {
		var err error
		_, h.key, _, err = node.Locate(h.disk.dir)
		h.world.must(err)
		described, err := h.api().Node(h.world.ctx())
		h.world.must(err)
		h.id = described.ID
	}
}

// leave returns the latest node, and whether it falls to the caller to end it. It lets one
// that is starting finish that first.
func (h *host) leave() (p *process, mine bool) {
	if p = h.latest(); p == nil {
		return nil, false
	}
	<-p.started
	h.mu.Lock()
	defer h.mu.Unlock()
	mine, p.leaving = !p.leaving, true
	return p, mine
}

func (p *process) close() {
	if p.node != nil {
		_ = p.node.Close()
	}
}

// stop ends the node in good order, and returns when it is gone. Its VMs run on.
func (h *host) stop() {
	p, mine := h.leave()
	if mine {
		p.close()
		p.die(errDead)
		p.nic.unplug()
		close(p.gone)
	}
	if p != nil {
		<-p.gone
	}
}

// crash kills the node's process. Its VMs run on.
func (h *host) crash() { h.kill(false) }

// cutPower also ends the VMs, and loses all that was not flushed.
func (h *host) cutPower() { h.kill(true) }

// kill cannot end goroutines. So at an instant when all of them wait, it cuts the node off
// from its files, VMs, network and store, and then stops what is left. It returns the
// names of the guests that have ended.
func (h *host) kill(powerCut bool) (ended []string) {
	w := h.world
	p, mine := h.leave()
	if !mine {
		return nil
	}
	synctest.Wait()
	sleepers := h.vms.Sleepers()
	bringBack, err := h.disk.hide(powerCut)
	w.must(err)
	p.die(errDead)
	if powerCut {
		w.logf("%s loses power", h)
		for _, other := range w.hosts {
			if other != h {
				p.plugIn = append(p.plugIn, w.network.cut(h.address, other.address))
			}
		}
	} else {
		w.logf("%s crashes", h)
	}
	if p.nic.unplug(); powerCut {
		ended = append(h.killVMs(), sleepers...)
		h.vms.Restart()
	}
	go func() {
		defer close(p.gone)
		p.close()
		if err := bringBack(); err != nil {
			w.failf("bring back the disk of %s: %v", h, err)
		}
	}()
	return ended
}

func (h *host) killVMs() (names []string) {
	for _, vm := range h.vms.VMs() {
		names = append(names, vm.Hostname())
		vm.Kill()
	}
	return names
}

// api calls the fleet through this host's node.
func (h *host) api() *api.Client {
	client, err := api.NewClient("http://"+h.port(7070), h.key, api.WithHTTPClient(&http.Client{Transport: h.world.http}))
	if err != nil {
		panic(err)
	}
	return client
}

// itself calls this host's node for itself alone.
func (h *host) itself() *api.Client { return h.api().OnNode(h.id) }
