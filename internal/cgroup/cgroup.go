// Package cgroup bounds VMs with cgroup v2, and reads the bounds that the node
// itself runs under.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// A Group is the path of a cgroup's folder.
type Group string

// Unit is the systemd unit whose cgroup is delegated to Kiln, for its VMs.
const Unit = "kiln-vms.service"

const delegated Group = mountPoint + "/kiln.slice/" + Unit

// NewRoot makes, or finds, a group whose children can be limited. It stands outside
// the node's own group, so that stopping the node's service leaves its VMs alone:
// in Unit if that runs, and else at the top.
func NewRoot(name string) (Group, error) {
	var mount unix.Statfs_t
	if err := unix.Statfs(mountPoint, &mount); err != nil || mount.Type != unix.CGROUP2_SUPER_MAGIC {
		return "", errors.New(mountPoint + " is not cgroup v2")
	}
	top := Group(mountPoint)
	// A root at the top may hold the VMs of a node that was started by hand.
	if delegated.exists() && !top.Child(name).exists() {
		top = delegated
		if err := top.moveProcesses(top.Child("keeper")); err != nil {
			return "", err
		}
	}
	if err := top.enableControllers(); err != nil {
		return "", err
	}
	root := top.Child(name)
	if err := root.Make(); err != nil {
		return "", err
	}
	if err := root.enableControllers(); err != nil {
		_ = root.Remove()
		return "", err
	}
	return root, nil
}

// enableControllers can do without io, which a unit that release 1 started was not delegated.
func (g Group) enableControllers() error {
	_ = g.Set("cgroup.subtree_control", "+io")
	return g.Set("cgroup.subtree_control", "+cpu +memory +pids")
}

func (g Group) exists() bool {
	_, err := os.Stat(string(g))
	return err == nil
}

// moveProcesses empties g, since a group with members can give its children no limits.
func (g Group) moveProcesses(to Group) error {
	err := to.Make()
	for _, pid := range g.Processes() {
		err = errors.Join(err, to.Set("cgroup.procs", pid))
	}
	return err
}

// Child names a group below g.
func (g Group) Child(name string) Group { return Group(filepath.Join(string(g), name)) }

// Make creates the group unless it exists.
func (g Group) Make() error {
	if err := os.Mkdir(string(g), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Remove deletes the group, which must be empty, if it exists.
func (g Group) Remove() error {
	if err := unix.Rmdir(string(g)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove %s: %w", g, err)
	}
	return nil
}

// Set writes one of the group's files.
func (g Group) Set(file string, value any) error {
	f, err := os.OpenFile(filepath.Join(string(g), file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = fmt.Fprint(f, value)
	return errors.Join(err, f.Close())
}

// Processes lists the group's members.
func (g Group) Processes() []int {
	var pids []int
	for field := range strings.FieldsSeq(g.read("cgroup.procs")) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// OutOfMemory reports whether the kernel has killed a member for lack of memory.
func (g Group) OutOfMemory() bool { return field(g.read("memory.events"), "oom_kill") > 0 }

// Populated reports that the group has a member.
func (g Group) Populated() bool { return field(g.read("cgroup.events"), "populated") > 0 }

// Charged is the memory that counts against the group, which the cache of its former members still does.
func (g Group) Charged() int64 {
	bytes, _ := strconv.ParseInt(strings.TrimSpace(g.read("memory.current")), 10, 64)
	return bytes
}

// Frozen reports that the group, or one above it, has been frozen.
func (g Group) Frozen() bool { return field(g.read("cgroup.events"), "frozen") > 0 }

// read returns one of the group's files, or nothing if it cannot be read.
func (g Group) read(file string) string {
	content, _ := os.ReadFile(filepath.Join(string(g), file))
	return string(content)
}

// field finds the number after key in a file of "key number" lines.
func field(content, key string) int64 {
	for line := range strings.Lines(content) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == key {
			n, _ := strconv.ParseInt(words[1], 10, 64)
			return n
		}
	}
	return 0
}
