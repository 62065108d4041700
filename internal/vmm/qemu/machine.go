package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A machine's memory is saved in one of two ways. After a boot it is the shared
// memory file, and the state holds only devices. After a restore the file stays
// the one that was restored, and the state also holds every non-zero page.
type machine struct {
	slot      *vmm.Slot
	monitor   *monitor
	stall     stall
	forwarded string // the agent's address on loopback, under user networking
}

func attach(ctx context.Context, slot *vmm.Slot) (*machine, error) {
	serial, err := vmm.DialSocket(ctx, filepath.Join(slot.Dir, serialSocket))
	if err != nil {
		return nil, err
	}
	slot.Own(serial)
	slot.Process.Console.Follow(serial)

	m := &machine{slot: slot}
	if m.monitor, err = dialMonitor(ctx, slot, m.diskError); err != nil {
		return nil, err
	}
	// Events come only from here on.
	if err := m.monitor.call(ctx, "qmp_capabilities", nil, nil); err != nil {
		return nil, err
	}
	capabilities := object{"capabilities": []object{
		{"capability": "x-ignore-shared", "state": true},
		{"capability": "events", "state": true},
	}}
	// A node that died in mid-capture may have left one under way.
	if err := m.awaitNoMigration(ctx); err != nil {
		return nil, err
	}
	if err := m.monitor.call(ctx, "migrate-set-capabilities", capabilities, nil); err != nil {
		return nil, err
	}
	if slot.Net == nil {
		err = m.findForward(ctx)
	}
	return m, err
}

// awaitNoMigration waits until no migration is under way. One whose reader has gone fails
// by itself.
func (m *machine) awaitNoMigration(ctx context.Context) error {
	for {
		var migration struct{ Status string }
		if err := m.monitor.call(ctx, "query-migrate", nil, &migration); err != nil {
			return err
		}
		switch migration.Status {
		case "", "none", "completed", "failed", "cancelled":
			return nil
		}
		time.Sleep(10 * time.Millisecond)
	}
}

var forwardRow = regexp.MustCompile(`HOST_FORWARD\]\s+\d+\s+127\.0\.0\.1\s+(\d+)`)

// findForward asks which port the kernel gave the forward to the agent.
func (m *machine) findForward(ctx context.Context) error {
	var table string
	if err := m.monitor.call(ctx, "human-monitor-command", object{"command-line": "info usernet"}, &table); err != nil {
		return err
	}
	row := forwardRow.FindStringSubmatch(table)
	if row == nil {
		return fmt.Errorf("QEMU lists no forward to the guest agent: %q", table)
	}
	m.forwarded = "127.0.0.1:" + row[1]
	return nil
}

func (m *machine) Dial(ctx context.Context) (net.Conn, error) {
	if m.slot.Net != nil {
		return m.slot.Net.DialAgent(ctx)
	}
	// Once QEMU has gone, its port may be somebody else's.
	if err := m.slot.Process.Err(); err != nil {
		return nil, err
	}
	return new(net.Dialer).DialContext(ctx, "tcp", m.forwarded)
}

func (m *machine) Ping(ctx context.Context) error { return m.monitor.ping(ctx) }

func (m *machine) Pause(ctx context.Context) error {
	m.stall.setPaused(true)
	return m.monitor.call(ctx, "stop", nil, nil)
}

func (m *machine) Resume(ctx context.Context) error {
	if err := m.awaitNoMigration(ctx); err != nil {
		return err
	}
	m.stall.setPaused(false)
	return m.monitor.call(ctx, "cont", nil, nil)
}

// LeavePager does nothing, since QEMU keeps the descriptors that it was started with.
func (*machine) LeavePager(context.Context, string) (bool, error) { return false, nil }

// load lets edit change the end of the state, where the devices are, just before QEMU gets that.
func (m *machine) load(ctx context.Context, edit func(devices []byte) error) error {
	state, err := os.Open(filepath.Join(m.slot.Dir, vmm.StateFile))
	if err != nil {
		return err
	}
	defer state.Close()
	info, err := state.Stat()
	if err != nil {
		return err
	}
	return m.migrate(ctx, "migrate-incoming", func(qemu io.ReadWriter) error {
		if _, err := io.CopyN(qemu, state, max(info.Size()-vmm.StateSize, 0)); err != nil {
			return err
		}
		devices, err := io.ReadAll(state)
		if err = errors.Join(err, edit(devices)); err == nil {
			_, err = qemu.Write(devices)
		}
		return err
	})
}

// Save knows nothing of pages, since a restored machine's are in its state.
func (m *machine) Save(ctx context.Context, dir string) (vmm.Pages, error) {
	return vmm.Pages{}, m.save(ctx, dir)
}

func (m *machine) save(ctx context.Context, dir string) error {
	state, err := os.OpenFile(filepath.Join(dir, vmm.StateFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	defer state.Close()
	if err := m.Pause(ctx); err != nil {
		return err
	}
	if err := m.monitor.call(ctx, "migrate-set-parameters", object{"max-bandwidth": 1 << 40}, nil); err != nil {
		return err
	}
	err = m.migrate(ctx, "migrate", func(qemu io.ReadWriter) error {
		_, err := io.Copy(state, qemu)
		return err
	})
	if err == nil {
		err = m.saveAdded(dir)
	}
	if err != nil {
		return err
	}
	_ = unix.Unlink(filepath.Join(dir, vmm.MemoryFile)) // if there is one
	if m.wasRestored() {
		return vmm.Link(dir, m.slot.Dir, vmm.MemoryFile) // which is never written
	}
	return clone.Path(filepath.Join(dir, vmm.MemoryFile), filepath.Join(m.slot.Dir, vmm.MemoryFile))
}

func (m *machine) wasRestored() bool {
	_, err := os.Stat(filepath.Join(m.slot.Dir, vmm.StateFile))
	return err == nil
}

func (m *machine) SaveSize(memory int64, usage vmm.Usage) vmm.SaveSize {
	file, added := sparse.Allocated(filepath.Join(m.slot.Dir, vmm.MemoryFile)), sparse.Allocated(m.addedFile())
	if !m.wasRestored() {
		return vmm.SaveSize{Written: vmm.StateSize, Cloned: file + added}
	}
	// The stream gives every page a header, also those of zeros.
	return vmm.SaveSize{Written: min(file+usage.Private, memory) + memory/256 + vmm.StateSize, Cloned: added}
}

// migrate runs a migration over a socket, which every QEMU release accepts.
func (m *machine) migrate(ctx context.Context, command string, transfer func(qemu io.ReadWriter) error) error {
	stream, err := m.monitor.passSocket(ctx, "stream")
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	m.monitor.migration = ""
	if err := m.monitor.call(ctx, command, object{"uri": "fd:stream"}, nil); err != nil {
		return err
	}
	err = transfer(stream)
	_ = stream.Close() // so that QEMU does not wait for more of a short file
	return errors.Join(err, m.monitor.awaitMigration(ctx))
}
