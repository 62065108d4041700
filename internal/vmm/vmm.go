// Package vmm is the boundary between Kiln and a virtual machine monitor. It
// holds what the two drivers share: the slot that a VM lives in, its process,
// and the names of its files.
package vmm

import (
	"context"
	"net"
	"os"
)

// The files of a machine, named alike in a sandbox's folder, in a snapshot and
// in a jail. Device state records the disks' names, so these never change.
const (
	KernelFile    = "kernel"
	InitramfsFile = "initramfs"
	BaseFile      = "base.ext4" // the image, read-only
	DiskFile      = "disk.ext4" // the private disk
	MemoryFile    = "memory"
	StateFile     = "state"
)

// SharedFiles never change, so all their users hold hard links to one copy and
// the file system counts the references.
var SharedFiles = []string{KernelFile, InitramfsFile, BaseFile}

// PagedFiles are those that a VMM reads only as its guest touches them.
var PagedFiles = []string{BaseFile, DiskFile, MemoryFile}

// A Driver starts machines on one VMM.
type Driver interface {
	// Platform describes the snapshots that this driver makes and accepts.
	Platform() Platform
	// Overhead is the memory that the VMM needs beside its guest's, whatever the guest's size.
	Overhead() int64
	// Prepare does to an unused slot all that does not depend on what will run in
	// it. After any failure, here or in Start, the caller still releases the slot.
	Prepare(ctx context.Context, slot *Slot) (Start, error)
	// Adopt takes charge of the VMM that an earlier node left running in a slot.
	Adopt(ctx context.Context, slot *Slot) (Machine, error)
}

// A Start boots or restores the one machine of a prepared slot.
type Start func(ctx context.Context, spec Spec) (Machine, error)

// A Machine is a running VM. Its process belongs to its slot. Only Dial, Ping and Stalled
// may be called concurrently.
type Machine interface {
	// Dial connects to the guest agent.
	Dial(ctx context.Context) (net.Conn, error)
	// Ping returns once the VMM has answered, which may be only after a call that is under way.
	Ping(ctx context.Context) error
	// Stalled reports that the VMM has stopped the CPUs at a write for which the host has no
	// room. It tries the write again each second, or after a Pause at the next Resume.
	Stalled() bool
	// Pause stops the CPUs.
	Pause(ctx context.Context) error
	// Save stops the CPUs and writes MemoryFile and StateFile into dir. Even
	// after a failure they stay stopped, and the private disk still, until Resume.
	// It returns what it knows of MemoryFile's pages.
	Save(ctx context.Context, dir string) (Pages, error)
	// SaveSize estimates a Save of a guest with so much memory, from what its VMM uses.
	SaveSize(memory int64, usage Usage) SaveSize
	// Resume starts the CPUs if they are stopped.
	Resume(ctx context.Context) error
	// LimitDisks replaces the limit on each disk.
	LimitDisks(ctx context.Context, limit DiskLimit) error
	// LeavePager has the VMM use the files in dir in the place of Spec.Paged, which are now the
	// same, as far as it can. It reports that none is left. It may be repeated.
	LeavePager(ctx context.Context, dir string) (left bool, err error)
}

// Shape is a machine's size. A snapshot restores only into its own shape.
type Shape struct {
	CPUs   int   `json:"cpus"`
	Memory int64 `json:"memory"` // bytes, a multiple of 1 MiB
	// DiskLimit alone can change while the machine runs. It is zero if there is
	// none, or if it is not known.
	DiskLimit DiskLimit `json:"disk_limit,omitzero"`
}

// DiskLimit bounds the reads and writes of one disk together. Zero is no bound.
type DiskLimit struct {
	BytesPerSecond int64 `json:"bytes_per_second"`
	OpsPerSecond   int64 `json:"ops_per_second"`
}

// Disks names a machine's disks as its VMM knows them.
var Disks = []string{"base", "disk"}

// Spec says what to start.
type Spec struct {
	Shape
	// Dir holds SharedFiles and DiskFile, on the same file system as the slot.
	Dir string
	// Snapshot is a folder that Save wrote. Empty means a cold boot.
	Snapshot string
	// Halted leaves a restored machine's CPUs stopped, until Resume.
	Halted bool
	// Paged has mounts of the pager's, which stand in for the files of those names.
	Paged map[string]*os.File
}

// BootArgs is the part of the kernel's command line that both VMMs use. The
// console shows only errors, since each character costs an exit to the VMM.
const BootArgs = "console=ttyS0 quiet loglevel=4 panic=-1 swiotlb=noforce " +
	"i8042.noaux i8042.nomux i8042.dumbkbd i8042.nopnp random.trust_cpu=on"
