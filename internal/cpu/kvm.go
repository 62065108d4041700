package cpu

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Host is what a host's KVM can give a guest.
type Host struct {
	Features
	// leaves has each leaf and subleaf of CPUID that a template may change.
	leaves map[[2]uint32]bool
}

// From linux/kvm.h.
const (
	getMSRIndexList   = 0xc004ae02
	getSupportedCPUID = 0xc008ae05
	getMSRs           = 0xc008ae88
)

type cpuidEntry struct {
	leaf, subleaf, flags uint32
	registers            [4]uint32
	_                    [3]uint32
}

// ThisHost asks KVM, as Firecracker does before it boots a guest.
func ThisHost() (Host, error) {
	kvm, err := os.Open("/dev/kvm")
	if err != nil {
		return Host{}, err
	}
	defer kvm.Close()
	cpuid := struct {
		count, _ uint32
		entries  [256]cpuidEntry
	}{count: 256}
	list := struct {
		count   uint32
		indexes [1024]uint32
	}{count: 1024}
	capabilities := struct {
		count, _, index, _ uint32
		value              uint64
	}{count: 1, index: archCapabilities}
	for request, argument := range map[uintptr]unsafe.Pointer{
		getSupportedCPUID: unsafe.Pointer(&cpuid), getMSRIndexList: unsafe.Pointer(&list), getMSRs: unsafe.Pointer(&capabilities),
	} {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, kvm.Fd(), request, uintptr(argument)); errno != 0 {
			return Host{}, fmt.Errorf("ask KVM for the CPU's features: %w", errno)
		}
	}
	return newHost(cpuid.entries[:cpuid.count], list.indexes[:list.count], capabilities.value), nil
}

func newHost(entries []cpuidEntry, listedMSRs []uint32, capabilities uint64) Host {
	h, values := Host{leaves: map[[2]uint32]bool{}}, map[register]uint64{}
	for _, e := range entries {
		h.leaves[[2]uint32{e.leaf, e.subleaf}] = true
		for i, name := range []string{"eax", "ebx", "ecx", "edx"} {
			values[register{e.leaf, e.subleaf, name}] = uint64(e.registers[i])
		}
	}
	for i, w := range words {
		h.Features[firstWord+i] = values[w.register] &^ w.ignored
	}
	h.Features[addressBits] = 1<<(values[addressWidth]&0xff) - 1
	// Firecracker hides that MSR on other processors.
	if values[register{0, 0, "ebx"}] == 'G'|'e'<<8|'n'<<16|'u'<<24 {
		h.Features[immunities] = capabilities ^ weaknesses | 1<<63
	}
	for bit, index := range savedMSRs {
		if slices.Contains(listedMSRs, index) {
			h.Features[msrs] |= 1 << bit
		}
	}
	return h
}

// AllowAMX has KVM tell this process of AMX's registers, as it tells Firecracker. It comes too
// late once the process has made a virtual CPU, and fails where there is no AMX.
func AllowAMX() {
	const archPrctl, requestGuestPermission, tileData = 158, 0x1025, 18
	if runtime.GOARCH == "amd64" {
		_, _, _ = unix.Syscall(archPrctl, requestGuestPermission, tileData, 0)
	}
}
