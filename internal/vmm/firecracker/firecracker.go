// Package firecracker runs guests on stock Firecracker, each under the jailer
// with a user id, cgroup and network namespace of its own.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/spawn"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Name is this VMM's name in platforms and in the API.
const Name = "firecracker"

const (
	jailID    = "vm"
	apiSocket = "api.sock"
)

// Driver implements vmm.Driver.
type Driver struct {
	binary   hostinfo.Firecracker
	template cpuTemplate
	platform vmm.Platform
}

// Platform implements vmm.Driver.
func (d *Driver) Platform() vmm.Platform { return d.platform }

// Overhead implements vmm.Driver. The VMM takes little of it; the rest is room for disk writes.
func (*Driver) Overhead() int64 { return 128 << 20 }

// ForgoHugePages switches transparent huge pages off for this process, and so for the VMMs that it
// starts. A guest whose dirty pages are tracked cannot use them. Yet two threads' stacks would get one
// each, which is half of an idle VM's memory.
func ForgoHugePages() error {
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0))
}

// Prepare implements vmm.Driver. It leaves a jailed Firecracker waiting for orders.
func (d *Driver) Prepare(ctx context.Context, slot *vmm.Slot) (vmm.Start, error) {
	// The jailer starts inside the namespace and cgroup, so it is told of neither.
	id := strconv.Itoa(slot.UID)
	if err := slot.Spawn(spawn.Command{Path: d.binary.Jailer, Args: []string{
		"--id", jailID, "--exec-file", d.binary.Path, "--uid", id, "--gid", id, "--chroot-base-dir", slot.Dir,
		"--", "--api-sock", "/" + apiSocket, "--level", "Warning", "--http-api-max-payload-size", strconv.Itoa(maxTemplate + 1),
	}}); err != nil {
		return nil, fmt.Errorf("start the jailer: %w", err)
	}
	m := newMachine(slot, filepath.Join(slot.Dir, filepath.Base(d.binary.Path), jailID, "root"))
	start := func(ctx context.Context, spec vmm.Spec) (vmm.Machine, error) {
		return m, m.start(ctx, spec, d.template)
	}
	if err := m.api.describe(ctx); err != nil {
		return nil, slot.Process.Explain(err)
	}
	readAhead(filepath.Join(m.jail, filepath.Base(d.binary.Path)))
	empty, err := m.createInJail(EmptyFile)
	if err != nil {
		return nil, err
	}
	_ = empty.Close()
	return start, slot.Process.Explain(m.startLog(ctx))
}

// readAhead brings a jail's copy of Firecracker into the cache. The copy is a reflink, so a load
// would else wait for the disk at each piece of code that it runs first.
func readAhead(path string) {
	if program, err := os.Open(path); err == nil {
		_, _ = io.Copy(io.Discard, program)
		_ = program.Close()
	}
}

func (m *machine) start(ctx context.Context, spec vmm.Spec, template cpuTemplate) error {
	var bootFiles []string
	if spec.Snapshot == "" {
		bootFiles = []string{vmm.KernelFile, vmm.InitramfsFile}
	}
	err := m.slot.Stage(m.jail, spec, bootFiles...)
	if err == nil {
		err = m.allowWrites(m.slot.Drives()...)
	}
	if err != nil {
		return err
	}
	if err := errors.Join(m.firstDiffBase(spec), m.mountPaged(spec.Paged)); err != nil {
		return err
	}
	ctx, cancel := m.slot.Process.Bind(ctx)
	defer cancel()
	defer m.api.Close()
	defer timers.confine(m.slot)
	if spec.Snapshot == "" {
		return m.slot.Process.Explain(m.api.boot(ctx, spec.Shape, m.slot.Drives(), template))
	}
	return m.slot.Process.Explain(m.api.load(ctx, spec))
}

// Adopt implements vmm.Driver. The VMM may be another release than d's.
func (d *Driver) Adopt(ctx context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	entries, err := os.ReadDir(slot.Dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != vmm.SleepFolder && slot.Net != nil {
			m := newMachine(slot, filepath.Join(slot.Dir, entry.Name(), jailID, "root"))
			defer timers.confine(slot)
			// The reply also shows that an earlier node's last call has ended.
			return m, slot.Process.Explain(errors.Join(m.followLog(), m.api.describe(ctx)))
		}
	}
	return nil, fmt.Errorf("slot %d holds no jail", slot.Index)
}

type machine struct {
	slot *vmm.Slot
	jail string // the VMM's root folder, which it can write to
	api  *client
	// listening says that the API's socket has been seen.
	listening atomic.Bool
}

func newMachine(slot *vmm.Slot, jail string) *machine {
	m := &machine{slot: slot, jail: jail}
	m.api = newClient(m.dialAPI)
	slot.Own(m.api)
	return m
}

// dialAPI waits for the socket, since Firecracker cannot inherit one.
func (m *machine) dialAPI(ctx context.Context) (net.Conn, error) {
	for start := time.Now(); ; {
		conn, err := vmm.DialSocket(ctx, filepath.Join(m.jail, apiSocket))
		if err == nil {
			m.listening.Store(true)
			return conn, nil
		}
		if m.listening.Load() || time.Since(start) > time.Minute {
			return nil, err
		}
		if !m.slot.Process.Alive() {
			return nil, m.slot.Process.Explain(err)
		}
		select {
		case <-time.After(max(200*time.Microsecond, time.Since(start)/8)):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (m *machine) Dial(ctx context.Context) (net.Conn, error) { return m.slot.Net.DialAgent(ctx) }

// Ping is answered by the thread that also serves the disks and the network.
func (m *machine) Ping(ctx context.Context) error {
	defer m.api.Close()
	return m.api.describe(ctx)
}

// Stalled is false, since Firecracker passes every error on to its guest.
func (*machine) Stalled() bool { return false }

func (m *machine) Pause(ctx context.Context) error { return m.api.setState(ctx, "Paused") }

func (m *machine) Resume(ctx context.Context) error { return m.api.setState(ctx, "Resumed") }

func (m *machine) AddMemory(ctx context.Context, bytes int64) error {
	return m.api.call(ctx, http.MethodPatch, hotplugPath, object{"requested_size_mib": bytes >> 20}, nil)
}

func (m *machine) AddedMemory(ctx context.Context) (int64, error) {
	var status struct {
		Plugged int64 `json:"plugged_size_mib"`
	}
	err := m.api.call(ctx, http.MethodGet, hotplugPath, nil, &status)
	return status.Plugged << 20, err
}
