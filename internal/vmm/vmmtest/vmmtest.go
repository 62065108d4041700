// Package vmmtest boots real guests for tests:
//
//	host := vmmtest.NewHost(t)
//	vm := host.Boot(t, vmmtest.Shape, vmmtest.Busybox(t))
//	out := vmmtest.Shell(t, vm, "uname -r")
//
// The guest runs on the VMM that a node would choose, or on KILN_TEST_VMM, with
// the kernel that a node would choose, or KILN_TEST_KERNEL. vm.Exec and
// vm.Filesystem call its agent, and vm.Do sends it any request.
package vmmtest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/standintest"
	"github.com/kilnvm/kiln/test/testenv"
)

// Shape is big enough for most tests.
var Shape = vmm.Growing(1, 256<<20, 4, 8<<30)

// VMM is the VMM that the tests were asked to use. Without KVM it names the emulator, as
// a fleet's nodes must.
func VMM() string { return cmp.Or(os.Getenv("KILN_TEST_VMM"), unaskedVMM()) }

var unaskedVMM = sync.OnceValue(func() string {
	if hostinfo.UsableKVM() != nil {
		return qemu.Name
	}
	return microvm.Auto
})

// Host is a microvm.Host that cleans up after its test.
type Host struct {
	*microvm.Host
	Config microvm.HostConfig
	Dir    string
	// Open opens the same VMM again, as a later node would.
	Open func(microvm.HostConfig) (*microvm.Host, error)
}

// NewHost skips the test unless guests were asked for.
func NewHost(t testing.TB) *Host {
	t.Helper()
	testenv.Guests(t)
	return NewHostIn(t, t.TempDir())
}

// NewHostIn is NewHost in a chosen folder.
func NewHostIn(t testing.TB, dir string) *Host {
	t.Helper()
	return newHost(t, dir, microvm.OpenHost)
}

// NewStandIn returns a host whose guests are those of standintest.
func NewStandIn(t testing.TB) *Host {
	t.Helper()
	return newHost(t, t.TempDir(), new(standintest.Host).Driver(context.Background()).Open)
}

// StandInDisks makes the folder of a stand-in that has yet to boot.
func (h *Host) StandInDisks(t testing.TB) string {
	t.Helper()
	dir := h.NewDir(t)
	for _, name := range append([]string{vmm.DiskFile}, vmm.SharedFiles...) {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte{0}, 0o644))
	}
	must(t, os.Truncate(filepath.Join(dir, vmm.DiskFile), 64<<20))
	return dir
}

func newHost(t testing.TB, dir string, open func(microvm.HostConfig) (*microvm.Host, error)) *Host {
	t.Helper()
	h := &Host{Dir: dir, Open: open}
	h.Config = microvm.HostConfig{VMM: VMM(), Dir: h.Dir, FirstUID: 1_900_000}
	var err error
	h.Host, err = open(h.Config)
	must(t, err)
	t.Cleanup(h.Close)
	return h
}

// Binary returns one of Kiln's programs: from KILN_TEST_BIN, else freshly built.
func Binary(t testing.TB, name string) string {
	t.Helper()
	if dir := os.Getenv("KILN_TEST_BIN"); dir != "" {
		return filepath.Join(dir, name)
	}
	path := filepath.Join(t.TempDir(), name)
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "github.com/kilnvm/kiln/cmd/"+name)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", name, err, output)
	}
	return path
}

// Kernel returns the guest kernel for tests.
func Kernel(t testing.TB) *kernel.Kernel {
	t.Helper()
	k, err := kernel.Find(t.Context(), kernel.Options{})
	if path := os.Getenv("KILN_TEST_KERNEL"); path != "" {
		k, err = kernel.Open(path)
	}
	must(t, err)
	return k
}

// NewDir makes an empty folder on the host's file system.
func (h *Host) NewDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(h.Dir, "dir")
	must(t, err)
	return dir
}

// Disks makes a machine's folder from an image, with a private disk of 256 MiB.
func (h *Host) Disks(t testing.TB, image string) string {
	t.Helper()
	return h.DisksWith(t, image, Kernel(t))
}

// DisksWith is Disks with a chosen kernel.
func (h *Host) DisksWith(t testing.TB, image string, k *kernel.Kernel) string {
	t.Helper()
	dir := h.NewDir(t)
	_, err := rootfs.Build(t.Context(), image, filepath.Join(dir, vmm.BaseFile), rootfs.Options{CacheDir: t.TempDir()})
	must(t, err)
	must(t, os.Chmod(filepath.Join(dir, vmm.BaseFile), 0o644))
	must(t, rootfs.Blank(t.Context(), filepath.Join(dir, vmm.DiskFile), 256<<20))
	elf, err := os.ReadFile(k.Path)
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, vmm.KernelFile), elf, 0o644))
	var initramfs bytes.Buffer
	must(t, kernel.WriteInitramfs(&initramfs, Binary(t, "kiln-guest"), k))
	must(t, os.WriteFile(filepath.Join(dir, vmm.InitramfsFile), initramfs.Bytes(), 0o644))
	return dir
}

// Boot starts a guest from an image.
func (h *Host) Boot(t testing.TB, shape vmm.Shape, image string) *microvm.VM {
	t.Helper()
	return h.Run(t, microvm.Spec{Shape: shape, Dir: h.Disks(t, image)})
}

// Restore starts a clone of a snapshot.
func (h *Host) Restore(t testing.TB, s *snapshot.Snapshot) *microvm.VM {
	t.Helper()
	dir := h.NewDir(t)
	must(t, snapshot.CopyDisks(dir, s.Dir))
	return h.Run(t, microvm.Spec{Shape: s.Shape, Dir: dir, Snapshot: s})
}

// Run starts a guest, with a new identity unless spec has one, until the test ends.
func (h *Host) Run(t testing.TB, spec microvm.Spec) *microvm.VM {
	t.Helper()
	if spec.Identity.Token == "" {
		spec.Identity = spec.Identity.Renamed("guest-" + strings.ToLower(rand.Text()[:8]))
	}
	vm, err := h.Start(t.Context(), spec)
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("console:\n%s", vm.Slot.Process.Console.Tail(40))
		}
		must(t, vm.Stop())
	})
	return vm
}

// Capture takes a snapshot and lets the guest go on.
func (h *Host) Capture(t testing.TB, vm *microvm.VM) *snapshot.Snapshot {
	t.Helper()
	seal, err := vm.Capture(t.Context(), h.NewDir(t), microvm.CaptureOptions{})
	must(t, err)
	must(t, vm.Resume(t.Context()))
	s, err := seal()
	must(t, err)
	return s
}

// Shell runs a script that must succeed, and returns its trimmed output.
func Shell(t testing.TB, vm *microvm.VM, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	stream, err := vm.Exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{
		Id: rand.Text(), Attach: true, Command: &guestv1.Command{Argv: []string{"/bin/sh", "-c", script}},
	}))
	must(t, err)
	defer stream.Close()
	var output []byte
	var exit *guestv1.Exit
	for stream.Receive() {
		output = append(output, stream.Msg().GetOutput().GetData()...)
		exit = stream.Msg().GetExit()
	}
	if stream.Err() != nil || exit == nil || exit.Code != 0 {
		t.Fatalf("%s: exit %v, error %v, output:\n%s", script, exit, stream.Err(), output)
	}
	return strings.TrimSpace(string(output))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
