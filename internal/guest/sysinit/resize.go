package sysinit

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// SetCPUs has the first so many online, and the rest offline.
func (s *System) SetCPUs(count int) error {
	for cpu := 1; ; cpu++ {
		file, want := fmt.Sprintf("/sys/devices/system/cpu/cpu%d/online", cpu), "0\n"
		if cpu < count {
			want = "1\n"
		}
		is, err := os.ReadFile(file)
		if errors.Is(err, os.ErrNotExist) && cpu >= count {
			return nil
		}
		if err == nil && string(is) != want {
			err = os.WriteFile(file, []byte(want), 0)
		}
		if err != nil {
			return fmt.Errorf("switch CPU %d: %w", cpu, err)
		}
	}
}

// SetAddedMemory fits the workload's limits to so much beside the boot memory, once the kernel has
// that. It refuses a size that the workload could be brought to only by killing.
func (s *System) SetAddedMemory(ctx context.Context, added int64) error {
	if added == s.added {
		return nil
	}
	err := await(ctx, changePatience, func() error {
		now, err := Memory()
		if has := now.Total - s.bootMemory.Total; err == nil && has < added {
			return fmt.Errorf("the kernel has taken %d MiB of the %d that were added", has>>20, added>>20)
		}
		return err
	})
	if err != nil {
		return err
	}
	p := planFor(s.bootMemory).with(added)
	if err := s.Workload.SetLimits(p.workload); err != nil {
		return err
	}
	s.added = added
	warn(unix.Mount("", "/dev/shm", "", unix.MS_REMOUNT|noDevices, tmpfsOptions("1777", p.shm)))
	return setTaskLimit(p)
}

var (
	deviceRange  = regexp.MustCompile(`(?m)^[0-9a-f]+-([0-9a-f]+) : virtio\d+$`)
	physicalBits = regexp.MustCompile(`(\d+) bits physical`)
)

// takesMemory reports that the kernel drives a virtio-mem device, and that the CPU can address that.
func takesMemory() bool {
	iomem, _ := os.ReadFile("/proc/iomem")
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	device, cpu := deviceRange.FindSubmatch(iomem), physicalBits.FindSubmatch(cpuinfo)
	if device == nil || cpu == nil {
		return false
	}
	last, _ := strconv.ParseUint(string(device[1]), 16, 64)
	width, _ := strconv.Atoi(string(cpu[1]))
	return bits.Len64(last) <= width
}

// TakesMemory reports that the guest can use memory that is added to it.
func (s *System) TakesMemory() bool { return s.takesMemory }

const ext4IocResizeFS = 0x40086610

// GrowDisk has the private disk's file system fill a size, once the kernel knows that the disk has it.
func (s *System) GrowDisk(ctx context.Context, size int64) (err error) {
	_, private, err := findDisks()
	if err == nil {
		err = awaitSize(ctx, private, size)
	}
	if err != nil {
		return err
	}
	// Otherwise the kernel writes zeros over the new inode tables, which are holes: 3% of the growth.
	if err := s.setDiskOption("init_itable"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.setDiskOption("noinit_itable")) }()
	blocks := size / 4096
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s.disk), ext4IocResizeFS, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return fmt.Errorf("grow the private disk's file system: %w", errno)
	}
	return nil
}

func (s *System) setDiskOption(option string) error {
	fs, err := unix.Fspick(s.disk, "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fspick", err)
	}
	defer unix.Close(fs)
	return os.NewSyscallError("fsconfig", errors.Join(unix.FsconfigSetFlag(fs, option), unix.FsconfigReconfigure(fs)))
}

// growUnmounted is GrowDisk for a file system that the kernel cannot grow, if the node has sent the
// tools for that. They do nothing if it fills its disk.
func growUnmounted(device string) error {
	loaders, _ := filepath.Glob(protocol.ToolsDir + "/ld-*")
	if len(loaders) == 0 {
		return nil
	}
	defer os.RemoveAll(protocol.ToolsDir) // the initramfs is memory
	// This replays the journal.
	if err := errors.Join(mountAll([]mount{{device, "/private", "ext4", 0, "noinit_itable"}}), unix.Unmount("/private", 0)); err != nil {
		return err
	}
	// It writes to the console. No process table reaps children yet.
	tool, err := os.StartProcess(loaders[0], []string{loaders[0], "--library-path", protocol.ToolsDir, protocol.ToolsDir + "/resize2fs", "-f", device},
		&os.ProcAttr{Env: []string{"EXT2FS_NO_MTAB_OK=1", "RESIZE2FS_FORCE_LAZY_ITABLE_INIT=1"}, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}})
	if err != nil {
		return err
	}
	state, err := tool.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("resize2fs: %v", state)
	}
	return err
}
