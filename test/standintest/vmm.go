// Package standintest is a VMM for tests, whose guests are a few checksummed bytes in the
// test's own process. It opens no socket and starts no process, so it can run on the clock
// of testing/synctest.
package standintest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem/filesystemconnect"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Name is this VMM's name in platforms.
const Name = "stand-in"

// A Host holds the VMs of one machine, which outlive its nodes. The zero value is ready.
type Host struct {
	// Delay, if set, says how long each call to a VMM or a guest takes.
	Delay func() time.Duration
	// Woken, if set, hears that a guest has been woken for the first time, or under a new name.
	Woken func(*VM)
	// Reloaded, if set, hears which VM has the guest that another had before its sleep.
	Reloaded func(before, after *VM)
	// Ran, if set, hears of each command as it begins.
	Ran func(*VM)
	// Corrupted, if set, hears that a guest has read wrong bytes.
	Corrupted func(error)
	// Refusal, if it holds an error, fails each start.
	Refusal atomic.Pointer[error]
	// Sleepless gives the guests an agent that knows nothing of sleep, like release 1's.
	Sleepless atomic.Bool
	// Paging gives a pager to the nodes that start from now on.
	Paging bool

	boots atomic.Int64
	pager atomic.Pointer[pager] // of the node that last listened

	mu   sync.Mutex
	vms  map[string]*VM // by their slots' folders
	last map[string]*VM // likewise, and those that have ended too
}

// VMs lists the living VMs, in the order of their slots.
func (h *Host) VMs() (vms []*VM) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, dir := range slices.Sorted(maps.Keys(h.vms)) {
		vms = append(vms, h.vms[dir])
	}
	return vms
}

// Sleepers names the guests that sleep, by their slots' folders.
func (h *Host) Sleepers() (names []string) {
	h.mu.Lock()
	last := maps.Clone(h.last)
	h.mu.Unlock()
	for _, dir := range slices.Sorted(maps.Keys(last)) {
		if marks, _ := filepath.Glob(filepath.Join(dir, vmm.SleepFolder, ".asleep-*")); len(marks) > 0 {
			names = append(names, last[dir].Hostname())
		}
	}
	return names
}

// Restart follows a power cut, which no sleeper outlasts.
func (h *Host) Restart() {
	h.boots.Add(1)
	h.mu.Lock()
	defer h.mu.Unlock()
	clear(h.last)
}

// A Driver is one node's access to the VMs of its host.
type Driver struct {
	host  *Host
	life  context.Context
	pager *pager // may be nil
}

// Driver returns a driver that dies with life, as with its node's process: its calls then
// fail, its connections break, and it can harm no VM.
func (h *Host) Driver(life context.Context) *Driver { return &Driver{host: h, life: life} }

// Open stands in for microvm.OpenHost.
func (d *Driver) Open(config microvm.HostConfig) (host *microvm.Host, err error) {
	host = microvm.NewHost(4)
	host.Driver, host.Acceleration, host.BootID = d, "emulator", fmt.Sprint(d.host.boots.Load())
	host.Slots, err = vmm.OpenSlots(vmm.SlotsConfig{Dir: filepath.Join(config.Dir, "slots"), Find: d.find})
	if err == nil && d.host.Paging {
		d.pager, err = d.openPager(config.Dir)
		host.Pager = d.pager
	}
	return host, err
}

// Platform implements vmm.Driver. It names taps, without which a node takes no egress policy.
func (*Driver) Platform() vmm.Platform {
	return vmm.Platform{VMM: Name, Version: "1", Format: "1", Network: "tap"}
}

// Overhead implements vmm.Driver.
func (*Driver) Overhead() int64 { return 0 }

// Clocksource implements vmm.Driver. A guest has the host's own clock.
func (*Driver) Clocksource() string { return "host" }

// CanSleep implements vmm.Driver.
func (*Driver) CanSleep(string, time.Time) error { return nil }

// Prepare implements vmm.Driver.
func (d *Driver) Prepare(_ context.Context, slot *vmm.Slot) (vmm.Start, error) {
	return func(ctx context.Context, spec vmm.Spec) (vmm.Machine, error) {
		vm := &VM{host: d.host, dir: slot.Dir, entered: make(chan struct{}, 1), changed: make(chan struct{}), stopped: spec.Halted, ran: !spec.Halted, woken: !spec.Asleep.IsZero()}
		vm.life, vm.end = context.WithCancelCause(context.Background())
		vm.devices = d.pager.take(slot)
		context.AfterFunc(vm.life, vm.closeDevices)
		if err := d.start(ctx, vm, slot, spec); err != nil {
			vm.end(err)
			return nil, err
		}
		d.host.mu.Lock()
		if d.host.vms == nil {
			d.host.vms, d.host.last = map[string]*VM{}, map[string]*VM{}
		}
		before := d.host.last[slot.Dir]
		d.host.vms[slot.Dir], d.host.last[slot.Dir] = vm, vm
		d.host.mu.Unlock()
		if vm.woken && d.host.Reloaded != nil {
			d.host.Reloaded(before, vm)
		}
		if d.find(slot); spec.Snapshot == "" {
			slot.Process.Console.Follow(strings.NewReader(protocol.ReadyLine + "\n"))
		}
		return d.Adopt(ctx, slot)
	}, nil
}

// start gives up with its node, since no other would find the VM.
func (d *Driver) start(ctx context.Context, vm *VM, slot *vmm.Slot, spec vmm.Spec) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.life, cancel)()
	if err := d.delay(ctx); err != nil {
		return err
	}
	if err := d.host.Refusal.Load(); err != nil {
		return *err
	}
	if err := slot.Stage(slot.Dir, spec); err != nil {
		return err
	}
	var memory []string
	if spec.Snapshot != "" {
		memory = []string{vmm.MemoryFile}
	}
	if err := vm.devices.open(slot.Dir, memory...); err != nil {
		return err
	}
	vm.mu.Lock()
	defer vm.mu.Unlock()
	vm.memory.CPUs, vm.memory.Boot = spec.CPUs, spec.Memory // which a restore reads over
	return vm.load(ctx)
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(ctx context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	m := slot.Process.Handle().(*machine)
	return m, m.call(ctx, func() error { m.vm.slot = slot; return nil })
}

func (d *Driver) find(slot *vmm.Slot) {
	d.host.mu.Lock()
	defer d.host.mu.Unlock()
	vm := d.host.vms[slot.Dir]
	if vm == nil {
		return
	}
	m := &machine{driver: d, vm: vm}
	m.held, m.forget = context.WithCancel(context.Background())
	ended := slot.Attach(m)
	m.unwatch = context.AfterFunc(vm.life, func() { ended(context.Cause(vm.life).Error()) })
	mux := http.NewServeMux()
	mux.Handle(guestv1connect.NewControlHandler(agent{machine: m}))
	mux.Handle(guestv1connect.NewExecHandler(agent{machine: m}))
	mux.Handle(filesystemconnect.NewFilesystemHandler(noFiles{}))
	m.server = &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.calls.Add(1)
		m.served.Add(1)
		defer m.calls.Add(-1)
		mux.ServeHTTP(w, r)
	})}
}

func (d *Driver) delay(ctx context.Context) error {
	if d.host.Delay != nil {
		time.Sleep(d.host.Delay())
	}
	return errors.Join(ctx.Err(), context.Cause(d.life))
}

// A machine is a VM as one node holds it.
type machine struct {
	driver *Driver
	vm     *VM
	server *http.Server
	calls  atomic.Int32 // to its agent, under way
	served atomic.Int64 // each of which takes a nanosecond of CPU

	unwatch func() bool
	held    context.Context
	forget  context.CancelFunc
}

func (*machine) PID() int { return 0 }

func (m *machine) Alive() bool { return m.vm.life.Err() == nil }

func (m *machine) Terminate() error {
	if err := errors.Join(m.held.Err(), m.driver.life.Err()); err != nil {
		return err
	}
	m.vm.Kill()
	return nil
}

func (m *machine) Forget() {
	m.forget()
	if m.Alive() {
		m.unwatch()
	}
}

// call runs f under the VM's lock.
func (m *machine) call(ctx context.Context, f func() error) error {
	if err := errors.Join(m.awaitVoice(ctx), m.driver.delay(ctx), context.Cause(m.vm.life)); err != nil {
		return err
	}
	if err := m.enter(ctx); err != nil {
		return err
	}
	defer m.vm.leave()
	close(m.vm.changed)
	m.vm.changed = make(chan struct{})
	return f()
}

func (m *machine) Pause(ctx context.Context) error {
	return m.call(ctx, func() error { m.vm.stopped = true; return nil })
}

func (m *machine) Resume(ctx context.Context) error {
	return m.call(ctx, func() error { m.vm.stopped, m.vm.ran = false, true; return nil })
}

func (m *machine) LimitDisks(ctx context.Context, _ vmm.DiskLimit) error {
	return m.call(ctx, func() error { return nil })
}

func (m *machine) Save(ctx context.Context, dir string) (vmm.Pages, error) {
	return vmm.Pages{}, m.call(ctx, func() error {
		m.vm.stopped = true
		return m.vm.save(dir)
	})
}

func (m *machine) Usage() vmm.Usage {
	memory := m.vm.Memory()
	return vmm.Usage{Private: memory, Resident: memory, CPU: time.Duration(m.served.Load())}
}

// SaveSize allows for the head, and for the rest of each last block.
func (*machine) SaveSize(_ int64, usage vmm.Usage) vmm.SaveSize {
	return vmm.SaveSize{Written: usage.Private*4/3 + 8192}
}

func (m *machine) Dial(context.Context) (net.Conn, error) {
	if err := errors.Join(context.Cause(m.driver.life), context.Cause(m.vm.life)); err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	unplug := context.AfterFunc(m.driver.life, func() { _ = far.Close() })
	context.AfterFunc(m.vm.life, func() {
		unplug()
		_ = far.Close()
	})
	_ = m.server.Serve(&oneConn{far}) // which returns at once, and serves on
	return near, nil
}

// oneConn is a listener that accepts one connection.
type oneConn struct{ conn net.Conn }

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (*oneConn) Close() error   { return nil }
func (*oneConn) Addr() net.Addr { return &net.TCPAddr{} }
