package firecracker

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

func TestOnlyTheHostsErrorsAreFoundInTheLog(t *testing.T) {
	const log = `T [vm:main] Failed to execute Out virtio block request: FileEngine(Sync(Transfer(IOError(Os { code: 28, kind: StorageFull, message: "No space left on device" }))))
T [vm:main] Failed to execute Out virtio block request: FileEngine(Sync(Transfer(IOError(Os { code: 9, kind: Uncategorized, message: "Bad file descriptor" }))))
T [vm:main] Failed to execute In virtio block request: FileEngine(Sync(Transfer(InvalidGuestAddress(GuestAddress(5)))))
T [vm:main] Failed to parse available descriptor chain: InvalidOffset
T [vm:main] Received unsupported virtio block request: 5
T [vm:main] Failed to write to tap: Os { code: 5, kind: Uncategorized, message: "I/O error" }
T [vm:main] Failed to execute Flush virtio block request: FileEngine(Sync(SyncAll(Os { code: 5, kind: Uncategorized, message: "I/O error" })))
T [vm:main] Failed to drain ops and flush block data: Sync(SyncAll(Os { code: 30, kind: ReadOnlyFilesystem, message: "Read-only file system" }))
`
	for size := 1; size <= len(log); size++ {
		var found []unix.Errno
		finder := errorFinder{report: func(errno unix.Errno) {
			if slices.Contains(vmm.HostErrors, errno) {
				found = append(found, errno)
			}
		}}
		for piece := range slices.Chunk([]byte(log), size) {
			_, _ = finder.Write(piece)
		}
		if want := []unix.Errno{unix.ENOSPC, unix.EIO, unix.EROFS}; !slices.Equal(found, want) {
			t.Fatalf("in pieces of %d bytes: found %v, want %v", size, found, want)
		}
	}
}
