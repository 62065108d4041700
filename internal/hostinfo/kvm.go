package hostinfo

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	features "github.com/kilnvm/kiln/internal/cpu"
)

// From linux/kvm.h.
const (
	kvmGetAPIVersion = 0xae00
	kvmCreateVM      = 0xae01
	kvmCreateVCPU    = 0xae41
	kvmAPIVersion    = 12
)

const probeTimeout = 5 * time.Second

// UsableKVM returns nil if this process can run guests on KVM, and else the
// reason why not. It answers within a few seconds.
func UsableKVM() error {
	// Some cloud VMs have a /dev/kvm that accepts every call, yet has no
	// hardware behind it and cannot run an ordinary kernel.
	if runtime.GOARCH == "amd64" {
		if err := readCPU().virtualizes(); err != nil {
			return err
		}
	}
	result := make(chan error, 1)
	go func() { result <- probeKVM("/dev/kvm") }()
	select {
	case err := <-result:
		return err
	case <-time.After(probeTimeout):
		return fmt.Errorf("/dev/kvm did not create a virtual machine within %v", probeTimeout)
	}
}

func (c cpu) virtualizes() error {
	flags := strings.Fields(c["flags"])
	switch {
	case slices.Contains(flags, "vmx"), slices.Contains(flags, "svm"):
		return nil
	case len(flags) == 0:
		return errors.New("the CPU's flags cannot be read from /proc/cpuinfo")
	case slices.Contains(flags, "hypervisor"):
		return errors.New("this is a virtual machine without nested virtualization (no vmx or svm CPU flag)")
	}
	return errors.New("the CPU has no vmx or svm flag: virtualization may be off in the firmware")
}

// probeKVM makes a machine with one processor and discards it.
func probeKVM(device string) error {
	kvm, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s is missing: load kvm_intel or kvm_amd, or pass the device to this container", device)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("this user may not open %s: run as root or join the group kvm", device)
	case err != nil:
		return fmt.Errorf("open %s: %w", device, err)
	}
	defer unix.Close(kvm)

	version, err := ioctl(kvm, kvmGetAPIVersion)
	if err != nil {
		return fmt.Errorf("%s is not a KVM device: %w", device, err)
	}
	if version != kvmAPIVersion {
		return fmt.Errorf("%s speaks KVM API %d, not %d", device, version, kvmAPIVersion)
	}
	features.AllowAMX()
	vm, err := ioctl(kvm, kvmCreateVM)
	if err != nil {
		return fmt.Errorf("KVM cannot create a virtual machine (is another hypervisor running?): %w", err)
	}
	defer unix.Close(vm)
	vcpu, err := ioctl(vm, kvmCreateVCPU)
	if err != nil {
		return fmt.Errorf("KVM cannot create a virtual CPU: %w", err)
	}
	return unix.Close(vcpu)
}

// ioctl retries, because any signal, even the Go runtime's own, interrupts
// KVM_CREATE_VM.
func ioctl(fd int, request uint) (int, error) {
	for {
		n, err := unix.IoctlRetInt(fd, request)
		if !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
