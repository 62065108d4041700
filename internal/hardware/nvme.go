package hardware

import (
	"encoding/binary"
	"math"
	"os"
	"path"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
)

// criticalWarnings are the bits of the health log's first byte.
var criticalWarnings = []string{
	"its spare blocks are running out", "it is too hot or too cold", "it is no longer reliable", "it has become read-only", "its backup of volatile memory has failed",
}

func (h host) drives() (drives []api.Drive) {
	const percentUsed, mediaErrors = 5, 160 // their places in the log
	for _, dir := range h.glob("sys/class/nvme/nvme*") {
		log, err := h.healthLog(path.Base(dir))
		if err != nil {
			continue
		}
		var critical []string
		for bit, warning := range criticalWarnings {
			if log[0]>>bit&1 == 1 {
				critical = append(critical, warning)
			}
		}
		drives = append(drives, api.Drive{
			Name: path.Base(dir), Model: h.text(dir + "/model"), Serial: h.text(dir + "/serial"), Critical: strings.Join(critical, ", and "),
			PercentUsed: int(log[percentUsed]), MediaErrors: int64(min(binary.LittleEndian.Uint64(log[mediaErrors:]), math.MaxInt64)),
		})
	}
	return drives
}

// adminCommand is struct nvme_passthru_cmd of linux/nvme_ioctl.h.
type adminCommand struct {
	opcode         uint8
	_              [3]uint8
	namespace      uint32
	_              [2]uint64
	address        uint64
	_              uint32
	length, word10 uint32
	_              [7]uint32
}

func healthLog(controller string) ([]byte, error) {
	const adminIoctl, getLogPage, healthPage, allNamespaces, size = 0xc0484e41, 0x02, 0x02, math.MaxUint32, 512
	device, err := os.Open("/dev/" + controller)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	log := new([size]byte)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(log)
	// The kernel resets a controller that misses the timeout, so that is left at its default.
	command := adminCommand{
		opcode: getLogPage, namespace: allNamespaces, address: uint64(uintptr(unsafe.Pointer(log))), length: size, word10: (size/4-1)<<16 | healthPage,
	}
	status, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), adminIoctl, uintptr(unsafe.Pointer(&command)))
	if errno == 0 && status != 0 {
		errno = unix.EIO
	}
	if errno != 0 {
		return nil, errno
	}
	return log[:], nil
}
