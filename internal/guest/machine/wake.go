package machine

import (
	"encoding/binary"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/trust"
)

// defaultHostname stands until the first Wake.
const defaultHostname = "sandbox"

// SetClock sets the wall clock.
func (m *Machine) SetClock(now time.Time) error {
	spec := unix.NsecToTimespec(now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &spec); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}

// Reseed credits entropy to the kernel's pool and rekeys its generator at once,
// which the kernel alone would do only within a minute.
func (m *Machine) Reseed(entropy []byte) error {
	// This is struct rand_pool_info: bits, bytes, data.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	if err := unix.IoctlSetInt(m.random, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed the random generator: %w", err)
	}
	return nil
}

// SetBootID changes what /proc/sys/kernel/random/boot_id shows.
func (m *Machine) SetBootID(id string) error {
	if id == m.bootID {
		return nil
	}
	if err := overwrite(m.bootIDFile, []byte(m.bootID+"\n"), []byte(id+"\n")); err != nil {
		return fmt.Errorf("set the boot id: %w", err)
	}
	m.bootID = id
	return nil
}

// SetHostname names the guest, unless it was given this name last time. The
// files in /etc follow if they can: the disk may be full or read-only.
func (m *Machine) SetHostname(name string) error {
	if name == m.hostname {
		return nil
	}
	if err := unix.Sethostname([]byte(name)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	m.hostname = name
	warn(writeHostname("/etc", name))
	return nil
}

// Trust installs a CA, unless that was done last time. What a full or read-only
// disk prevents is tried again by the next call.
func (m *Machine) Trust(certificate string) {
	if certificate == m.trusted {
		return
	}
	m.trusted = ""
	err := trust.Install("/", certificate)
	if warn(err); err == nil {
		m.trusted = certificate
	}
}

// Sync writes the private disk's dirty data out.
func (m *Machine) Sync() error {
	if err := unix.Syncfs(m.disk); err != nil {
		return fmt.Errorf("sync the private disk: %w", err)
	}
	return nil
}

// Frozen says that the workload has stopped. If it has no socket now, it can
// have none in a snapshot, and the Wake that follows need not look.
func (m *Machine) Frozen() {
	sockets, err := tcpSockets()
	m.noSockets = err == nil && len(sockets) == 0
}

// Thawing precedes the workload's running again. After a restore it resets the
// connections that led out of the guest, so that their owners find out at once.
func (m *Machine) Thawing(restored bool) {
	if restored && !m.noSockets {
		warn(destroyOutsideConnections())
	}
	m.noSockets = false
}
