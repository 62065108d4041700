package network

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newNamespace(t *testing.T) *Namespace {
	ns, err := New(os.Geteuid())
	if err != nil {
		t.Skipf("this needs root: %v", err)
	}
	t.Cleanup(ns.Close)
	return ns
}

// attach takes a tap, as a VMM does.
func attach(t *testing.T, ns *Namespace, name string) (tap *os.File) {
	check(t, ns.Do(func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		request, _ := unix.NewIfreq(name)
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		tap = os.NewFile(uintptr(fd), name)
		return err
	}))
	t.Cleanup(func() { _ = tap.Close() })
	return tap
}

// TCP's own repeat would come a second later, and from the same port.
func TestAnUnansweredDialIsMadeAfresh(t *testing.T) {
	ns := newNamespace(t)
	tap := attach(t, ns, ControlTap)
	ctx, cancel := context.WithCancel(t.Context())
	dialled := make(chan error)
	go func() {
		_, err := ns.DialAgent(ctx)
		dialled <- err
	}()
	const sourcePort = 14 + 20
	ports := map[uint16]bool{}
	for frame := make([]byte, 2048); len(ports) < 4; {
		_, err := tap.Read(frame)
		check(t, err)
		port := binary.BigEndian.Uint16(frame[sourcePort:])
		if ports[port] {
			t.Fatalf("the SYN of port %d came again, after %d fresh ones", port, len(ports))
		}
		ports[port] = true
	}
	if cancel(); !errors.Is(<-dialled, context.Canceled) {
		t.Error("the dial did not end with its context")
	}
}

func TestANamespaceIsReopenedOnlyWhenNothingIsLeftInIt(t *testing.T) {
	socket := func(domain, kind, protocol int) func(*testing.T, *Namespace) *os.File {
		return func(t *testing.T, ns *Namespace) (f *os.File) {
			check(t, ns.Do(func() error {
				fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC, protocol)
				f = os.NewFile(uintptr(fd), "socket")
				return err
			}))
			return f
		}
	}
	for name, leave := range map[string]func(*testing.T, *Namespace) *os.File{
		"TCP": socket(unix.AF_INET, unix.SOCK_STREAM, 0), "UDP": socket(unix.AF_INET, unix.SOCK_DGRAM, 0),
		"raw": socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP), "Unix": socket(unix.AF_UNIX, unix.SOCK_STREAM, 0),
		"a tap": func(t *testing.T, ns *Namespace) *os.File { return attach(t, ns, WorkloadTap) },
	} {
		t.Run(name, func(t *testing.T) {
			ns := reopened(t, newNamespace(t).Vacate())
			left := leave(t, ns)
			vacant := ns.Vacate()
			if vacant.Reopen() == nil {
				t.Error("it was reopened")
			}
			check(t, left.Close())
			diversion, err := reopened(t, vacant).Divert()
			check(t, errors.Join(err, diversion.Close()))
		})
	}
}

func TestAHalfOpenConnectionKeepsANamespaceFromBeingReopened(t *testing.T) {
	ns := reopened(t, newNamespace(t).Vacate())
	tap := attach(t, ns, WorkloadTap)
	// A SYN from the guest's port 4660 to 203.0.113.30:7001, with its checksums.
	syn, err := hex.DecodeString("5255a9fe01010600a9fe01020800" + "4500002800010000400693b0a9fe0102cb00711e" + "12341b590000000000000000500201009a360000")
	check(t, err)
	// The tap may drop the first answers.
	for answered := false; !answered; {
		_, err = tap.Write(syn)
		check(t, errors.Join(err, tap.SetReadDeadline(time.Now().Add(time.Second))))
		_, err = tap.Read(make([]byte, 2048))
		answered = err == nil
	}
	check(t, tap.Close())
	vacant := ns.Vacate()
	if vacant.Reopen() == nil {
		t.Error("it was reopened")
	}
	reopened(t, vacant)
}

// reopened allows for the sockets that the kernel frees a moment after they are closed.
func reopened(t *testing.T, vacant *Namespace) *Namespace {
	t.Helper()
	if vacant == nil {
		t.Skip("/proc/sys cannot be written, so no namespace is used again")
	}
	t.Cleanup(vacant.Close)
	for deadline := time.Now().Add(time.Minute); vacant.Reopen() != nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(vacant.Reopen())
		}
	}
	return vacant
}

func TestAFormerHolderCannotReachTheNextGuest(t *testing.T) {
	former := newNamespace(t)
	diversion, err := former.Divert()
	check(t, errors.Join(err, diversion.Close()))
	reopened(t, former.Vacate())
	_, dialErr := former.DialAgent(t.Context())
	_, sendErr := diversion.SendAs(Resolver)
	_, divertErr := former.Divert()
	for _, err := range []error{dialErr, sendErr, divertErr, diversion.Prohibit(Path{Resolver, Resolver})} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("a use of the former namespace gave %v", err)
		}
	}
	if former.Vacate() != nil {
		t.Error("it was vacated twice")
	}
}
