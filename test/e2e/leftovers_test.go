package e2e

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cgroup"
)

// vmPIDs finds the node's VMMs that have a guest.
func (n *testNode) vmPIDs() []int {
	pids, _ := n.vmms()
	return pids
}

// vmms finds the node's VMMs, by the pipe that each prints to. The idle ones are those
// of spare slots.
func (n *testNode) vmms() (busy, idle []int) {
	links, _ := filepath.Glob("/proc/[0-9]*/fd/1")
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.HasPrefix(target, filepath.Join(n.dataDir, "slots")+"/") {
			pid, _ := strconv.Atoi(strings.Split(link, "/")[2])
			if _, err := os.Lstat(filepath.Join(filepath.Dir(target), "machine")); err == nil {
				busy = append(busy, pid)
			} else {
				idle = append(idle, pid)
			}
		}
	}
	return busy, idle
}

func (n *testNode) killVMs() { killAll(n.vmPIDs) }

func killAll(find func() []int) {
	for deadline := time.Now().Add(patience); len(find()) > 0 && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		for _, pid := range find() {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

// cgroups lists the node's parent cgroup, if it has one, and then its slots'.
func (n *testNode) cgroups() []string {
	parent := fmt.Sprintf("/sys/fs/cgroup/kiln-%.4x", sha256.Sum256([]byte(filepath.Join(n.dataDir, "slots"))))
	slots, _ := filepath.Glob(parent + "/slot-*")
	return append([]string{parent}, slots...)
}

func (n *testNode) removeCgroups() {
	groups := n.cgroups()
	for _, group := range append(groups[1:], groups[0]) {
		_ = cgroup.Group(group).Remove()
	}
}

func (n *testNode) entries(folder string) int {
	entries, _ := os.ReadDir(filepath.Join(n.dataDir, folder))
	return len(entries)
}

// vacantSlots counts those that wait for their next VM: a cgroup, a namespace and an empty folder.
func (n *testNode) vacantSlots(t testing.TB) (count int) {
	slots, _ := os.ReadDir(filepath.Join(n.dataDir, "slots"))
	for _, slot := range slots {
		if n.entries(filepath.Join("slots", slot.Name())) == 0 {
			count++
		}
	}
	// A spare slot is as empty, unless it has an idle VMM.
	_, idle := n.vmms()
	return max(count+len(idle)-must(n.Node(context.Background()))(t).Spares.Ready, 0)
}

// descriptors counts what the node holds open that belongs to a VM.
func (n *testNode) descriptors() map[string]int {
	held := map[string]int{}
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", n.process.Process.Pid))
	for _, link := range links {
		target, _ := os.Readlink(link)
		for _, kind := range []string{"net:[", "pidfd", "socket:", "/slots/", "/machines/", "/snapshots/", "/builds/"} {
			if strings.HasPrefix(target, n.dataDir+kind) || kind[0] != '/' && strings.Contains(target, kind) {
				held[kind]++
			}
		}
	}
	// Its own API's sockets, and those to a store, are in its own namespace.
	for _, table := range []string{"tcp", "tcp6"} {
		content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", n.process.Process.Pid, table))
		for _, link := range links {
			target, _ := os.Readlink(link)
			if inode, ok := strings.CutPrefix(target, "socket:["); ok && strings.Contains(string(content), " "+strings.TrimSuffix(inode, "]")+" ") {
				held["socket:"]--
			}
		}
	}
	// So are those by which it passes files to the threads that start VMMs.
	unix, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", n.process.Process.Pid))
	for _, match := range regexp.MustCompile(`(?m) 0005 \d\d +(\d+)$`).FindAllSubmatch(unix, -1) {
		if slices.ContainsFunc(links, func(link string) bool {
			target, _ := os.Readlink(link)
			return target == "socket:["+string(match[1])+"]"
		}) {
			held["socket:"]--
		}
	}
	held["pidfd"] -= len(n.pagers())
	if slices.Contains(n.args, "--gossip") {
		held["socket:"]-- // for UDP
	}
	return held
}

// strays says what is on the host that the node's listings do not account for.
func (n *testNode) strays(t testing.TB) error {
	// A test's own context has ended by the time it cleans up.
	ctx := context.WithoutCancel(t.Context())
	snapshots := 0
	for _, build := range must(n.ListBuilds(ctx, ""))(t) {
		snapshots += max(len(build.Sizes), 1)
	}
	count := map[api.State]int{}
	var memory int64
	for s, err := range n.Sandboxes(ctx, api.ListOptions{}) {
		check(t, err)
		count[s.State]++
		checkpoints, _ := n.ListCheckpoints(ctx, s.ID)
		snapshots += len(checkpoints)
		if s.State == api.StateRunning {
			memory += s.MemoryBytes
		}
	}
	running, described := count[api.StateRunning], must(n.Node(ctx))(t)
	for _, pool := range must(n.ListPools(ctx))(t) {
		running += pool.Ready
	}
	spares, vacant := described.Spares.Ready, n.vacantSlots(t)
	_, idle := n.vmms()
	var strays []error
	compare := func(what string, got, want int) {
		if got != want {
			strays = append(strays, fmt.Errorf("%s: %d, want %d", what, got, want))
		}
	}
	compare("VMM processes", len(n.vmPIDs()), running)
	compare("idle VMMs beyond the spares", max(len(idle)-spares, 0), 0)
	compare("slots", n.entries("slots"), running+spares+vacant)
	compare("machines", n.entries("machines"), running+count[api.StateFailed])
	forServers, _ := filepath.Glob(filepath.Join(n.dataDir, "builds", "empty-*"))
	compare("builds", n.entries("builds"), min(len(forServers), 1))
	compare("snapshots beyond those listed", max(n.entries("snapshots")-snapshots-count[api.StatePaused], 0), 0)
	compare("reserved MiB", int(described.Capacity.Memory.Reserved>>20), int(memory>>20))
	compare("cgroups beyond those in use", max(len(n.cgroups())-1-running-spares-vacant, 0), 0)
	if mounts, _ := os.ReadFile("/proc/self/mounts"); strings.Contains(string(mounts), n.dataDir+"/") {
		strays = append(strays, errors.New("something is mounted in the data folder"))
	}
	if running == 0 && n.process != nil {
		// With no process in it and no descriptor of it, a namespace and its taps are gone.
		ofSpares := map[string]int{}
		if described.Platform.Network == "tap" {
			ofSpares = map[string]int{"net:[": spares + vacant, "socket:": 2*spares + len(idle), "pidfd": len(idle), "/slots/": 2 * len(idle)}
		}
		for kind, held := range n.descriptors() {
			compare("descriptors of the kind "+kind, held, ofSpares[kind])
		}
	}
	return errors.Join(strays...)
}

// wantNoStrays waits for the node to finish what it does in the background.
func (n *testNode) wantNoStrays(t testing.TB) {
	t.Helper()
	eventually(t, func() error { return n.strays(t) })
}

// wantNothingLeft deletes all sandboxes, and checks that nothing of them remains.
func (n *testNode) wantNothingLeft(t testing.TB) {
	t.Helper()
	ctx := context.WithoutCancel(t.Context())
	for _, s := range must(n.ListSandboxes(ctx, api.ListOptions{Limit: 1000}))(t).Sandboxes {
		if err := n.DeleteSandbox(ctx, s.ID); !goneFromHere(err) {
			t.Errorf("delete %s: %v", s.ID, err)
		}
	}
	n.wantNoStrays(t)
}

func (n *testNode) storeDir() string { return cmp.Or(n.store, filepath.Join(n.dataDir, "store")) }

// storeFiles lists the objects in the node's own folder store, with their sizes.
func (n *testNode) storeFiles() map[string]int64 {
	files := map[string]int64{}
	_ = filepath.WalkDir(n.storeDir(), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return nil
		}
		if info, err := entry.Info(); err == nil {
			files[path] = info.Size()
		}
		return nil
	})
	return files
}
