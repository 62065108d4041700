package node

import (
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/node/internal/network/inbound"
)

// descriptors is how many files the node may have open. The parts that guests and clients can
// make it open add up to less, so that some are left for VMs, snapshots and the store.
type descriptors int64

func openFileLimit() (descriptors, error) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return descriptors(limit.Cur), err
}

// flows is how many egress may have. Each holds two sockets and, while it is busy, up to two pipes.
func (d descriptors) flows() int64 { return int64(d / 10) }

// inbound allows two sockets for each request. A waiting connection has one, and may hold a header in memory.
func (d descriptors) inbound() inbound.Limits {
	return inbound.Limits{Requests: int64(d / 10), Passed: int64(d / 20), Waiting: int64(min(d/20, 8192))}
}
