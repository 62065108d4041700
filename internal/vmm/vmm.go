// Package vmm is the boundary between Kiln and a virtual machine monitor. It
// holds what the two drivers share: the slot that a VM lives in, its process,
// and the names of its files.
package vmm

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"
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
	AddedFile     = "added-memory" // only QEMU keeps that apart
)

// SharedFiles are a template's. They never change, so all their users hold hard links to one copy
// and the file system counts the references.
var SharedFiles = []string{KernelFile, InitramfsFile, BaseFile}

// A Driver starts machines on one VMM.
type Driver interface {
	// Platform describes the snapshots that this driver makes and accepts.
	Platform() Platform
	// Overhead is the memory that the VMM needs beside its guest's, whatever the guest's size.
	Overhead() int64
	// Clocksource is the kernel's name for the clock of a guest's that Spec.Asleep moves on.
	Clocksource() string
	// CanSleep says why that could not be done to the Save in dir, which began at some time.
	CanSleep(dir string, began time.Time) error
	// Prepare does to a slot with no VMM all that does not depend on what will run in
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
	// It returns what it knows of MemoryFile's pages. dir may have the MemoryFile of the guest's last
	// sleep, which it may write over.
	Save(ctx context.Context, dir string) (Pages, error)
	// SaveSize estimates a Save of a guest with so much memory, from what its VMM uses.
	SaveSize(memory int64, usage Usage) SaveSize
	// Resume starts the CPUs if they are stopped.
	Resume(ctx context.Context) error
	// LimitDisks replaces the limit on each disk.
	LimitDisks(ctx context.Context, limit DiskLimit) error
	// Load gives an empty bay the file that the machine's folder now has for it. paged is nil, or as
	// in Spec.
	Load(ctx context.Context, bay Drive, paged *os.File, limit DiskLimit) error
	// Regrown tells the guest that the file of its private disk has grown to a size.
	Regrown(ctx context.Context, size int64) error
	// AddMemory asks the guest to have so much beside its boot memory, and lets it take no more.
	AddMemory(ctx context.Context, bytes int64) error
	// AddedMemory is how much the guest has of that. It may be more than was last asked for.
	AddedMemory(ctx context.Context) (int64, error)
	// LeavePager has the VMM use the files in dir in the place of Spec.Paged, which are now the
	// same, as far as it can. It reports that none is left. It may be repeated.
	LeavePager(ctx context.Context, dir string) (left bool, err error)
}

// Spec says what to start.
type Spec struct {
	Shape
	// Dir holds SharedFiles, DiskFile and the files of the loaded bays, on the same file system as the slot.
	Dir string
	// Snapshot is a folder that Save wrote. Empty means a cold boot.
	Snapshot string
	// Halted leaves a restored machine's CPUs stopped, until Resume.
	Halted bool
	// Asleep, if set, is when Snapshot was saved from this slot. The guest's clock moves on by the time since.
	Asleep time.Time
	// Paged has mounts of the pager's, which stand in for the files of those names.
	Paged map[string]*os.File
}

// BootArgs is the part of the kernel's command line that both VMMs use.
func (s Shape) BootArgs() string {
	// The console shows only errors, since each character costs an exit to the VMM.
	const args = "console=ttyS0 quiet loglevel=4 panic=-1 swiotlb=noforce " +
		"i8042.noaux i8042.nomux i8042.dumbkbd i8042.nopnp random.trust_cpu=on"
	if s.Hardware.Fixed() {
		return args
	}
	// Added memory can be taken away only if it holds nothing of the kernel's. By this policy most of
	// it is so, and yet the kernel has a quarter of the whole. A kernel that has taken the locks out of
	// its code for one CPU would write all over that for the second.
	return fmt.Sprintf("%s maxcpus=%d noreplace-smp memhp_default_state=online memory_hotplug.online_policy=auto-movable", args, s.CPUs)
}
