// Package snapshot is the on-disk form of a VM at one instant. Templates,
// pauses, checkpoints and forks all use it.
//
// A snapshot is a folder that never changes and needs no other: a manifest, the
// private disk and any volumes, hard links to the base disk, kernel and initramfs, and, unless it
// is of the disks alone, the memory and device state. Whoever still uses one of
// its files holds a link to it, so deleting a snapshot harms nobody.
package snapshot

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Format is the version of the folder's layout and of Manifest. The second added vmm.Hardware and
// volumes, and a snapshot that has neither is written in the first.
const Format = 2

// ManifestFile is the manifest's name in the folder.
const ManifestFile = "snapshot.json"

// PartialManifestFile is the manifest's only name until all of a fetched folder has arrived. So
// whoever does not know of partial files finds no snapshot there.
const PartialManifestFile = ".partial-v1.json"

// IsSidecar tells the files that a node keeps beside a snapshot's own, such as their sums.
func IsSidecar(name string) bool { return strings.HasPrefix(name, ".") }

// ErrDamaged marks a snapshot whose files are not as they were written.
var ErrDamaged = errors.New("the snapshot is damaged")

// Manifest describes a snapshot.
type Manifest struct {
	Format   int          `json:"format"`
	Taken    time.Time    `json:"taken"`
	Shape    vmm.Shape    `json:"shape"`
	Platform vmm.Platform `json:"platform"`
	// Unsynced says that the guest was not asked to sync its disks, or did not. They are then as after a
	// power cut.
	Unsynced bool `json:"unsynced,omitempty"`
	// Token is what the guest agent in the memory image answers to.
	Token string `json:"token,omitempty"`
	// Sizes lists the files.
	Sizes map[string]int64 `json:"sizes"`
	// StateCRC is the CRC-32 of the device state.
	StateCRC uint32 `json:"state_crc,omitempty"`
	// WorkingSet is only a hint, and may be empty.
	WorkingSet WorkingSet `json:"working_set,omitempty"`
	// First is, by file name, what a restore and its first command touch. It too is only a hint.
	First map[string]WorkingSet `json:"first,omitempty"`
}

func (m *Manifest) encode() []byte {
	content, _ := json.Marshal(m) // nothing in it can fail
	return content
}

// HasMemory is false for a snapshot of the disk alone, which can only be booted.
func (m *Manifest) HasMemory() bool {
	_, ok := m.Sizes[vmm.MemoryFile]
	return ok
}

// IsPaged reports that a VMM reads a file only as its guest touches it. QEMU goes through all the
// memory if the state has pages of it.
func (m *Manifest) IsPaged(name string) bool {
	_, isDrive := vmm.DriveOf(name)
	return isDrive || name == vmm.MemoryFile && m.Sizes[vmm.StateFile] <= vmm.StateSize
}

// Files lists those that a boot needs, or with memory all.
func (m *Manifest) Files(memory bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.Sizes)), func(name string) bool {
		return !memory && (name == vmm.MemoryFile || name == vmm.StateFile || name == vmm.AddedFile)
	})
}

// OwnFiles lists those that are not shared.
func (m *Manifest) OwnFiles() []string { return slices.DeleteFunc(m.Files(true), vmm.IsShared) }

// A Snapshot is an opened folder.
type Snapshot struct {
	Dir string
	Manifest
	// Partial means that some of its files may be, as package lazy has it. Only a VM may then use them.
	Partial bool

	manifestFile string
}

// Seal is Describe, and then flushes everything to disk.
func Seal(dir string, m Manifest) (*Snapshot, error) {
	s, err := Describe(dir, m)
	if err != nil {
		return nil, err
	}
	return s, durable.SyncDir(dir)
}

// Describe completes a folder that holds a VM's files: it writes the manifest, with its sizes and
// checksum filled in.
func Describe(dir string, m Manifest) (*Snapshot, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	m.Sizes = map[string]int64{}
	for _, entry := range entries {
		if IsSidecar(entry.Name()) {
			continue
		}
		info, err := entry.Info()
		if err != nil {
			return nil, err
		}
		m.Sizes[entry.Name()] = info.Size()
	}
	if m.Format = Format; m.Shape.Hardware.Fixed() && m.Sizes[vmm.BaseFile] > 0 {
		m.Format = 1
	}
	if m.HasMemory() {
		if m.StateCRC, err = checksum(filepath.Join(dir, vmm.StateFile)); err != nil {
			return nil, err
		}
	}
	return &Snapshot{Dir: dir, Manifest: m, manifestFile: ManifestFile}, os.WriteFile(filepath.Join(dir, ManifestFile), m.encode(), 0o600)
}

// Open reads a snapshot's manifest.
func Open(dir string) (*Snapshot, error) { return open(dir, ManifestFile) }

// OpenPartial is Open for a folder that is being fetched.
func OpenPartial(dir string) (*Snapshot, error) { return open(dir, PartialManifestFile) }

func open(dir, manifestFile string) (*Snapshot, error) {
	content, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	s := &Snapshot{Dir: dir, manifestFile: manifestFile}
	if err := json.Unmarshal(content, &s.Manifest); err != nil {
		return nil, fmt.Errorf("%w: %s: %w", ErrDamaged, ManifestFile, err)
	}
	if s.Format > Format {
		return nil, fmt.Errorf("the snapshot has format %d and this Kiln reads up to %d; upgrade Kiln", s.Format, Format)
	}
	return s, nil
}

// Check makes sure that the files needed for a boot, or with memory for a
// restore, are whole. It reads only the device state, so it is cheap.
func (s *Snapshot) Check(memory bool) error {
	names := s.Files(memory)
	if s.Format < 2 || len(names) == 0 { // since then, some have only volumes
		names = append(append(names, vmm.DiskFile), vmm.SharedFiles...)
	}
	if memory {
		names = append(names, vmm.MemoryFile, vmm.StateFile)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		info, err := os.Stat(filepath.Join(s.Dir, name))
		if err != nil {
			return fmt.Errorf("%w: its %s is missing", ErrDamaged, name)
		}
		if info.Size() != s.Sizes[name] {
			return fmt.Errorf("%w: its %s has %d bytes, not %d", ErrDamaged, name, info.Size(), s.Sizes[name])
		}
	}
	if !memory {
		return nil
	}
	sum, err := checksum(filepath.Join(s.Dir, vmm.StateFile))
	if err == nil && sum != s.StateCRC {
		return fmt.Errorf("%w: its %s fails its checksum", ErrDamaged, vmm.StateFile)
	}
	return err
}

// CopyDisks gives dst, a new folder, what a VM or a snapshot in src boots
// from: links to the shared files, and disks of its own.
func CopyDisks(dst, src string) error {
	if err := LinkFiles(dst, src, vmm.KernelFile, vmm.InitramfsFile); err != nil {
		return err
	}
	return copyDrives(dst, src, vmm.DrivesIn(src))
}

// CopyVolumes is CopyDisks for the writable volumes alone.
func CopyVolumes(dst, src string) error {
	return copyDrives(dst, src, slices.DeleteFunc(vmm.DrivesIn(src), func(d vmm.Drive) bool { return d.ReadOnly || d == vmm.PrivateDrive }))
}

func copyDrives(dst, src string, drives []vmm.Drive) error {
	for _, d := range drives {
		if err := CopyDisk(dst, d, filepath.Join(src, d.File)); err != nil {
			return err
		}
	}
	return nil
}

// CopyDisk gives a folder a drive's file: a link to src if the drive is read-only, and else a clone.
func CopyDisk(dir string, d vmm.Drive, src string) error {
	if d.ReadOnly {
		return LinkFile(filepath.Join(dir, d.File), src)
	}
	return clone.Path(filepath.Join(dir, d.File), src)
}

// LinkFile makes a hard link to a file, and to its sums.
func LinkFile(dst, src string) error {
	if err := os.Link(src, dst); err != nil {
		return err
	}
	return blocksum.Link(dst, src)
}

// LinkFiles is LinkFile for the named files of a folder.
func LinkFiles(dst, src string, names ...string) error {
	for _, name := range names {
		if err := LinkFile(filepath.Join(dst, name), filepath.Join(src, name)); err != nil {
			return err
		}
	}
	return nil
}

// LinkManifest makes the manifest one that Open finds in dir.
func (s *Snapshot) LinkManifest(dir string) error {
	return os.Link(filepath.Join(s.Dir, cmp.Or(s.manifestFile, ManifestFile)), filepath.Join(dir, ManifestFile))
}

func checksum(path string) (uint32, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	return sum.Sum32(), err
}

// LinkInto makes dir, an empty folder, a second snapshot of the same files.
func (s *Snapshot) LinkInto(dir string) error {
	if err := errors.Join(LinkFiles(dir, s.Dir, slices.Collect(maps.Keys(s.Sizes))...), s.LinkManifest(dir)); err != nil {
		return err
	}
	return durable.SyncAll(dir, filepath.Dir(dir))
}
