package sysinit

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
func (s *System) SetClock(now time.Time) error {
	spec := unix.NsecToTimespec(now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &spec); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}

// maxSlew takes the kernel about four minutes, at half a millisecond a second.
const maxSlew = 128 * time.Millisecond

// AdjustClock moves the wall clock. A small change is gradual, so that time never runs back.
func (s *System) AdjustClock(by time.Duration) error {
	if by.Abs() > maxSlew {
		return s.SetClock(time.Now().Add(by))
	}
	if _, err := unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: by.Microseconds()}); err != nil {
		return fmt.Errorf("slew the clock: %w", err)
	}
	return nil
}

// Reseed credits entropy to the kernel's pool and rekeys its generator at once,
// which the kernel alone would do only within a minute.
func (s *System) Reseed(entropy []byte) error {
	// This is struct rand_pool_info: bits, bytes, data.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	if err := unix.IoctlSetInt(s.random, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed the random generator: %w", err)
	}
	return nil
}

// SetBootID changes what /proc/sys/kernel/random/boot_id shows.
func (s *System) SetBootID(id string) error {
	if id == s.bootID {
		return nil
	}
	if err := overwrite(s.bootIDFile, []byte(s.bootID+"\n"), []byte(id+"\n")); err != nil {
		return fmt.Errorf("set the boot id: %w", err)
	}
	s.bootID = id
	return nil
}

// SetHostname names the guest, unless it was given this name last time. The
// files in /etc follow if they can: the disk may be full or read-only.
func (s *System) SetHostname(name string) error {
	if name == s.hostname {
		return nil
	}
	if err := unix.Sethostname([]byte(name)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	s.hostname = name
	warn(writeHostname("/etc", name))
	return nil
}

// Trust installs a CA, unless that was done last time. What a full or read-only
// disk prevents is tried again by the next call.
func (s *System) Trust(certificate string) {
	if certificate == s.trusted {
		return
	}
	s.trusted = ""
	err := trust.Install("/", certificate)
	if warn(err); err == nil {
		s.trusted = certificate
	}
}

// Sync writes the private disk's dirty data out.
func (s *System) Sync() error {
	if err := unix.Syncfs(s.disk); err != nil {
		return fmt.Errorf("sync the private disk: %w", err)
	}
	return nil
}

// Frozen says that the workload has stopped. If it has no socket now, it can
// have none in a snapshot, and the Wake that follows need not look.
func (s *System) Frozen() {
	sockets, err := tcpSockets()
	s.noSockets = err == nil && len(sockets) == 0
}

// Thawing precedes the workload's running again. After a restore it resets the
// connections that led out of the guest, so that their owners find out at once.
func (s *System) Thawing(restored bool) {
	if restored && !s.noSockets {
		warn(destroyConnections(socket.leadsOutside))
	}
	s.noSockets = false
	s.releaseSystemd() // whose services need the name and the CA
}
