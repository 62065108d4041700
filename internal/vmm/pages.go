package vmm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

// Touched returns the offsets, in order, of the pages of a file that the process
// has in its page tables, whether it has only read them or made copies of its own.
func (p *Process) Touched(path string) (offsets []int64, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.PID))
	if err != nil {
		return nil, err
	}
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", p.PID))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()

	const entrySize, present = 8, 1 << 63
	page, entries := int64(os.Getpagesize()), make([]byte, 64<<10)
	err = fs.ErrNotExist
	for line := range strings.Lines(string(maps)) {
		var start, end, offset int64
		var permissions, device string
		var inode uint64
		_, _ = fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &permissions, &offset, &device, &inode)
		if inode != info.Sys().(*syscall.Stat_t).Ino || !strings.HasSuffix(line, "/"+info.Name()+"\n") {
			continue
		}
		for err = nil; start < end; {
			batch := entries[:min(int64(len(entries)), (end-start)/page*entrySize)]
			if _, err := pagemap.ReadAt(batch, start/page*entrySize); err != nil {
				return nil, err
			}
			for ; len(batch) > 0; batch, start, offset = batch[entrySize:], start+page, offset+page {
				if binary.NativeEndian.Uint64(batch)&present != 0 {
					offsets = append(offsets, offset)
				}
			}
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the VMM has not mapped %s", path)
	}
	return offsets, nil
}
