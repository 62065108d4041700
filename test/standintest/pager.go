package standintest

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A pager is one node's microvm.Pager. What it serves belongs to a VM, and so outlives the node.
type pager struct {
	driver *Driver
	// output stands for the named pipe to which a slot is tied, and is a link to nothing. A read of a
	// pipe would stop synctest's clock, so it is KillPager that ends the VMs.
	output string

	mu      sync.Mutex // guards the rest
	listen  func(lazy.Fault)
	mounted map[*vmm.Slot]devices // until the slot's VM has them
}

func (d *Driver) openPager(dir string) (*pager, error) {
	p := &pager{driver: d, output: filepath.Join(dir, "pager"), mounted: map[*vmm.Slot]devices{}}
	if err := os.Symlink("nothing", p.output); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return p, nil
}

func (*pager) Warm() error { return nil }
func (p *pager) Close()    { p.hear(nil) }

func (p *pager) Listen(serve func(lazy.Fault)) {
	p.hear(serve)
	p.driver.host.pager.Store(p)
}

func (p *pager) hear(serve func(lazy.Fault)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listen = serve
}

// ask passes a fault to the node that listens, if one does.
func (h *Host) ask(fault lazy.Fault) {
	p := h.pager.Load()
	p.mu.Lock()
	serve := p.listen
	p.mu.Unlock()
	if serve != nil && p.driver.life.Err() == nil {
		serve(fault)
	}
}

// Serve returns the partial file itself, which the VM does not use.
func (p *pager) Serve(slot *vmm.Slot, file, disk string) (mount *os.File, err error) {
	if err := errors.Join(context.Cause(p.driver.life), slot.TieTo(p.output)); err != nil {
		return nil, err
	}
	data, present, err := lazy.OpenFiles(file)
	if err != nil {
		return nil, err
	}
	lower, err := lazy.NewReader(data, present, p.driver.host.ask)
	if err != nil {
		return nil, errors.Join(err, data.Close(), present.Close())
	}
	name, served := filepath.Base(file), device(lower)
	if disk != "" {
		name = filepath.Base(disk)
		if served, err = openOverlay(disk, lower); err != nil {
			return nil, err
		}
	}
	p.devicesOf(slot)[name] = served
	return os.Open(file)
}

func (p *pager) devicesOf(slot *vmm.Slot) devices {
	p.mu.Lock()
	mounted, known := p.mounted[slot]
	if !known {
		mounted = devices{}
		p.mounted[slot] = mounted
	}
	p.mu.Unlock()
	if !known {
		slot.Own(vmm.CloserFunc(func() { _ = p.take(slot).Close() }))
	}
	return mounted
}

// take returns what has been served for a slot, which may be nothing.
func (p *pager) take(slot *vmm.Slot) devices {
	if p == nil {
		return devices{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	mounted := p.mounted[slot]
	if delete(p.mounted, slot); mounted == nil {
		return devices{}
	}
	return mounted
}

// An overlay is a private disk that the pager serves, and merges.
type overlay struct {
	*lazy.Overlay
	stop    context.CancelFunc
	merging sync.WaitGroup
	closing sync.Once
}

func openOverlay(path string, lower *lazy.Reader) (writable, error) {
	disk, own, err := lazy.OpenOverlayFiles(path)
	if err != nil {
		lower.Close()
		return nil, err
	}
	o := &overlay{}
	if o.Overlay, err = lazy.NewOverlay(disk, own, lower); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	o.stop = stop
	o.merging.Go(func() {
		for o.Merge(ctx) != nil && ctx.Err() == nil {
			_ = retry.Sleep(ctx, time.Second)
		}
	})
	return o, nil
}

func (*overlay) Discard(sparse.Range) error { return nil }

// Close has nothing to flush, since the guest does that after each write.
func (o *overlay) Close() {
	o.closing.Do(func() {
		o.stop()
		o.merging.Wait()
		o.Overlay.Close()
	})
}

func isPaged(d device) bool {
	_, direct := d.(*plain)
	return d != nil && !direct
}

// Paged reports that the VM has a file of the pager's.
func (vm *VM) Paged() bool {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(vm.devices)), isPaged)
}

// PagerDied is in the reason for which KillPager ends a VM.
const PagerDied = "its pager has died"

// KillPager ends the VMs that have a file of the pager's, and returns their names.
func (h *Host) KillPager() (names []string) {
	for _, vm := range h.VMs() {
		if vm.Paged() {
			names = append(names, vm.Hostname())
			vm.exit(PagerDied)
		}
	}
	return names
}

// LeavePager does as Firecracker: it opens the disks anew, and keeps the memory that it has mapped.
func (m *machine) LeavePager(ctx context.Context, dir string) (left bool, err error) {
	err = m.call(ctx, func() error {
		whole := devices{}
		if err := whole.open(dir); err != nil {
			return errors.Join(err, whole.Close())
		}
		old := m.vm.devices
		if memory := old[vmm.MemoryFile]; memory != nil {
			whole[vmm.MemoryFile] = memory
			delete(old, vmm.MemoryFile)
		}
		m.vm.devices, left = whole, !isPaged(whole[vmm.MemoryFile])
		return m.vm.wait(old.Close)
	})
	return left, err
}
