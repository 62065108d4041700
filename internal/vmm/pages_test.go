package vmm

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
)

// This process stands for a VMM, and frees memory as Firecracker does.
func TestFreedPagesAreThoseThatReadAsZeros(t *testing.T) {
	const mib = 1 << 20
	path := filepath.Join(t.TempDir(), MemoryFile)
	f, err := os.Create(path)
	check(t, err)
	defer f.Close()
	check(t, f.Truncate(16*mib))
	slot := &Slot{}
	slot.Attach(&pidHandle{pid: os.Getpid()})
	self := slot.Process
	if _, err := self.Pages(path); err == nil {
		t.Error("a file that is not mapped has pages")
	}
	memory, err := unix.Mmap(int(f.Fd()), 0, 16*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	check(t, err)
	defer unix.Munmap(memory) //nolint:errcheck // it is mapped
	for _, freed := range []sparse.Range{{Start: 0, End: mib}, {Start: 3 * mib, End: 4 * mib}, {Start: 8 * mib, End: 9 * mib}, {Start: 15 * mib, End: 16 * mib}} {
		_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&memory[freed.Start]), uintptr(freed.End-freed.Start), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_FIXED|unix.MAP_ANONYMOUS|unix.MAP_PRIVATE)
		check(t, err)
	}
	page := int64(os.Getpagesize())
	memory[5*mib], memory[8*mib+page] = 1, 1

	got, err := self.Pages(path)
	check(t, err)
	want := Pages{
		Touched: []sparse.Range{{Start: 5 * mib, End: 5*mib + page}, {Start: 8*mib + page, End: 8*mib + 2*page}},
		// The ends cannot be told from what lies beyond them.
		Freed: []sparse.Range{{Start: 3 * mib, End: 4 * mib}, {Start: 8 * mib, End: 8*mib + page}, {Start: 8*mib + 2*page, End: 9 * mib}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("the pages are %v, want %v", got, want)
	}
}
