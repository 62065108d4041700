package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const numaDir = "/sys/devices/system/node"

// numa counts the memory of the VMs on each of a host's NUMA nodes.
type numa struct {
	mu    sync.Mutex
	nodes []*numaNode // none if there is no choice
}

type numaNode struct {
	cpus             unix.CPUSet // those that this process may use
	memory, promised int64
}

func readNUMA(dir string) *numa {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed)
	folders, _ := filepath.Glob(dir + "/node[0-9]*")
	var nodes []*numaNode
	for _, folder := range folders {
		var node numaNode
		var number int
		info, _ := os.ReadFile(folder + "/meminfo")
		_, _ = fmt.Sscanf(string(info), "Node %d MemTotal: %d kB", &number, &node.memory)
		node.memory <<= 10
		cpus, _ := filepath.Glob(folder + "/cpu[0-9]*")
		for _, cpu := range cpus {
			if _, err := fmt.Sscanf(filepath.Base(cpu), "cpu%d", &number); err == nil && allowed.IsSet(number) {
				node.cpus.Set(number)
			}
		}
		if node.memory > 0 && node.cpus.Count() > 0 {
			nodes = append(nodes, &node)
		}
	}
	if len(nodes) < 2 {
		return &numa{}
	}
	return &numa{nodes: nodes}
}

// Place keeps a VMM that is yet to start its machine on the CPUs of the NUMA node with the least of
// its memory promised. The kernel takes pages from the node on which they are first touched, and
// from others once that is full, so no guest runs out while the host has room. A VM that is larger
// than any node is left to the kernel.
func (s *Slot) Place(shape Shape) {
	s.countOn(shape, func(nodes []*numaNode) *numaNode {
		nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *numaNode) bool { return n.cpus.Count() < shape.CPUs || n.memory < shape.Memory })
		var best *numaNode
		for _, n := range nodes {
			if best == nil || float64(n.promised)/float64(n.memory) < float64(best.promised)/float64(best.memory) {
				best = n
			}
		}
		// The threads that it makes inherit this.
		if best == nil || unix.SchedSetaffinity(s.Process.PID(), &best.cpus) != nil {
			return nil
		}
		return best
	})
}

// CountPlace is Place for a machine that has a new size, or that an earlier node has started. It
// stays where it is.
func (s *Slot) CountPlace(shape Shape) {
	s.countOn(shape, func(nodes []*numaNode) *numaNode {
		var cpus unix.CPUSet
		_ = unix.SchedGetaffinity(s.Process.PID(), &cpus)
		if i := slices.IndexFunc(nodes, func(n *numaNode) bool { return n.cpus == cpus }); i >= 0 {
			return nodes[i]
		}
		return nil
	})
}

func (s *Slot) countOn(shape Shape, choose func([]*numaNode) *numaNode) {
	if s.unplace != nil {
		s.unplace()
		s.unplace = nil
	}
	all := s.slots.numa
	if len(all.nodes) == 0 || s.Process == nil || s.Process.PID() == 0 {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if node := choose(all.nodes); node != nil {
		node.promised += shape.Memory
		s.unplace = func() {
			all.mu.Lock()
			defer all.mu.Unlock()
			node.promised -= shape.Memory
		}
	}
}
