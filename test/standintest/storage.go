package standintest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/kilnvm/kiln/internal/vmm"
)

// All methods in this file need the VM to have been entered.

// systemFile is on each disk and in each memory, is written once, and has no path. So every snapshot
// has blocks of its template's, which a start does not touch.
const systemFile = "system"

type diskHead struct {
	Base  extent // all of the base disk
	Files table
}

func inMemory(path string) bool {
	return strings.HasPrefix(path, "/dev/") || strings.HasPrefix(path, "/proc/")
}

// wait does what may wait for a block. Meanwhile the VM can be looked at, and not entered.
func (vm *VM) wait(work func() error) error {
	vm.mu.Unlock()
	defer vm.mu.Lock()
	err := work()
	if corrupted := vm.host.Corrupted; errors.Is(err, errCorrupt) && corrupted != nil {
		corrupted(err)
	}
	return err
}

func (vm *VM) fetch(from device, e extent, name string) (content []byte, err error) {
	err = vm.wait(func() (err error) {
		content, err = e.read(vm.life, from, name)
		return err
	})
	return content, err
}

// load reads the heads of the disks and of any memory.
func (vm *VM) load(ctx context.Context) error {
	vm.memory.Files, vm.memory.Mounts, vm.pages, vm.heads = table{}, map[string]string{}, map[string][]byte{}, map[string]diskHead{}
	return vm.wait(func() error {
		if vm.devices[vmm.MemoryFile] != nil {
			return vm.restore(ctx)
		}
		vm.memory.Files[systemFile], vm.pages[systemFile] = extent{}, []byte(rand.Text())
		if err := vm.readHead(ctx, vmm.DiskFile); err != nil || len(vm.heads[vmm.DiskFile].Files) > 0 {
			return err
		}
		return vm.format(ctx)
	})
}

// readHead takes a disk that no guest has written for an empty one.
func (vm *VM) readHead(ctx context.Context, disk string) error {
	var front [sealSize]byte
	head := diskHead{Files: table{}}
	err := vm.devices[disk].Read(ctx, front[:], 0)
	if err == nil && front != [sealSize]byte{} {
		_, err = unseal(ctx, vm.devices[disk], disk, &head)
	}
	vm.heads[disk] = head
	return err
}

// A deviceState ties a memory to the disks of the same instant, by the checksums of their heads.
type deviceState struct{ Memory, Disks uint32 }

func (vm *VM) restore(ctx context.Context) error {
	state, err := openPlain(filepath.Join(vm.dir, vmm.StateFile), os.O_RDONLY)
	if err != nil {
		return err
	}
	defer state.Close()
	var saved, found deviceState
	if _, err = unseal(ctx, state, vmm.StateFile, &saved); err == nil {
		found.Memory, err = unseal(ctx, vm.devices[vmm.MemoryFile], vmm.MemoryFile, &vm.memory)
	}
	for _, disk := range append(slices.Collect(maps.Values(vm.memory.Mounts)), vmm.DiskFile) {
		if err == nil && vm.devices[disk] == nil {
			err = fmt.Errorf("%w: it has lost its %s", errCorrupt, disk)
		} else if err == nil {
			err = vm.readHead(ctx, disk)
		}
	}
	if found.Disks = crc32.ChecksumIEEE(seal(vm.heads)); err == nil && found != saved {
		return fmt.Errorf("%w: its memory and its disks are of different instants", errCorrupt)
	}
	return err
}

func (vm *VM) format(ctx context.Context) error {
	base := make([]byte, vm.devices[vmm.BaseFile].Size())
	if err := vm.devices[vmm.BaseFile].Read(ctx, base, 0); err != nil {
		return err
	}
	vm.heads[vmm.DiskFile] = diskHead{extent{0, int64(len(base)), crc32.ChecksumIEEE(base)}, table{}}
	return vm.commit(vmm.DiskFile, systemFile, []byte(rand.Text()))
}

// commit writes a file to a disk, or with nil removes it. As a journal would, it flushes the
// content before the head.
func (vm *VM) commit(name, path string, content []byte) error {
	if drive, _ := vmm.DriveOf(name); drive.ReadOnly {
		return errors.New("read-only file system")
	}
	was := vm.heads[name]
	disk, old, head := vm.devices[name].(writable), was.Files[path], diskHead{was.Base, maps.Clone(was.Files)}
	if delete(head.Files, path); content != nil {
		e := was.Files.place(content)
		if head.Files[path] = e; e.blocks().End > disk.Size() {
			return errors.New("no space left on device")
		}
		if err := errors.Join(disk.Write(vm.life, slices.Concat(content, make([]byte, e.blocks().Len()-e.Size)), e.At), disk.Flush()); err != nil {
			return err
		}
	}
	sealed := seal(head)
	if len(sealed) > headRoom {
		return errors.New("too many files")
	}
	if err := disk.Write(vm.life, sealed, 0); err != nil {
		return err
	}
	vm.heads[name] = head
	if err := disk.Flush(); err != nil || old.Size == 0 {
		return err
	}
	return disk.Discard(old.blocks())
}

// locate returns the disk that a path is on, and the path there.
func (vm *VM) locate(path string) (disk, inner string) {
	for at, disk := range vm.memory.Mounts {
		if inner, ok := strings.CutPrefix(path, at+"/"); ok {
			return disk, "/" + inner
		}
	}
	return vmm.DiskFile, path
}

func (vm *VM) tableOf(path string) table {
	if inMemory(path) {
		return vm.memory.Files
	}
	disk, _ := vm.locate(path)
	return vm.heads[disk].Files
}

func (vm *VM) readFile(path string) ([]byte, error) {
	disk, inner := vm.locate(path)
	switch e, found := vm.tableOf(path)[inner]; {
	case path == "/proc/sys/kernel/random/boot_id":
		return []byte(vm.memory.BootID + "\n"), nil
	case !found:
		return nil, fmt.Errorf("%s: no such file", path)
	case inMemory(path):
		return vm.readMemory(path)
	default:
		return vm.fetch(vm.devices[disk], e, path)
	}
}

func (vm *VM) readMemory(path string) ([]byte, error) {
	if content, written := vm.pages[path]; written {
		return content, nil
	}
	return vm.fetch(vm.devices[vmm.MemoryFile], vm.memory.Files[path], path)
}

// writeFile removes the file if content is nil.
func (vm *VM) writeFile(path string, content []byte) error {
	switch {
	case !inMemory(path):
		disk, inner := vm.locate(path)
		return vm.wait(func() error { return vm.commit(disk, inner, content) })
	case content == nil:
		delete(vm.memory.Files, path)
		delete(vm.pages, path)
	default:
		vm.memory.Files[path], vm.pages[path] = extent{Size: int64(len(content))}, content
	}
	return nil
}

// check reads the base disk, and each file of the disks and the memory.
func (vm *VM) check() error {
	_, err := vm.fetch(vm.devices[vmm.BaseFile], vm.heads[vmm.DiskFile].Base, vmm.BaseFile)
	for _, disk := range slices.Sorted(maps.Keys(vm.heads)) {
		for _, path := range slices.Sorted(maps.Keys(vm.heads[disk].Files)) {
			if err == nil {
				_, err = vm.fetch(vm.devices[disk], vm.heads[disk].Files[path], path)
			}
		}
	}
	for _, path := range slices.Sorted(maps.Keys(vm.memory.Files)) {
		if err == nil {
			_, err = vm.readMemory(path)
		}
	}
	return err
}

// save writes the memory and the device state.
func (vm *VM) save(dir string) error {
	_ = syscall.Unlink(filepath.Join(dir, vmm.MemoryFile)) // which the VM may be reading
	f, err := os.OpenFile(filepath.Join(dir, vmm.MemoryFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	defer f.Close()
	head := vm.memory
	head.Files = table{}
	for _, path := range slices.Sorted(maps.Keys(vm.memory.Files)) {
		content, err := vm.readMemory(path)
		if err != nil {
			return err
		}
		head.Files[path] = head.Files.place(content)
		if _, err := f.WriteAt(content, head.Files[path].At); err != nil {
			return err
		}
	}
	sealed := seal(head)
	if len(sealed) > headRoom {
		return errors.New("too many files")
	}
	_, err = f.WriteAt(sealed, 0)
	state := deviceState{crc32.ChecksumIEEE(sealed[sealSize:]), crc32.ChecksumIEEE(seal(vm.heads))}
	return errors.Join(err, os.WriteFile(filepath.Join(dir, vmm.StateFile), seal(state), 0o644))
}
