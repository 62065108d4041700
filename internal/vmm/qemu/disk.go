package qemu

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

// retryFullDisk is how soon a write that found no room is tried again.
const retryFullDisk = time.Second

// A stall is QEMU's own stop of a guest whose write has found the host's disk full. The write
// is repeated when the CPUs start again, so the guest never learns of it.
type stall struct {
	mu      sync.Mutex
	stalled bool
	paused  bool // by the node, which then says when to go on
}

func (m *machine) Stalled() bool {
	m.stall.mu.Lock()
	defer m.stall.mu.Unlock()
	return m.stall.stalled
}

// setPaused comes before the command that stops or starts the CPUs.
func (s *stall) setPaused(paused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused, s.stalled = paused, s.stalled && paused
}

// diskError hears QEMU's event BLOCK_IO_ERROR.
func (m *machine) diskError(action, reason string) {
	if action != "stop" {
		for _, errno := range slices.Concat(vmm.HostErrors, vmm.PagerErrors) {
			if strings.EqualFold(reason, errno.Error()) { // the event has only the text
				m.slot.ReportDiskError(errno)
			}
		}
		return
	}
	m.stall.mu.Lock()
	defer m.stall.mu.Unlock()
	if !m.stall.stalled {
		m.stall.stalled = true
		time.AfterFunc(retryFullDisk, m.retry)
	}
}

func (m *machine) retry() {
	m.stall.mu.Lock()
	defer m.stall.mu.Unlock()
	if m.stall.stalled && !m.stall.paused {
		m.stall.stalled = m.monitor.send("cont", nil, noReply) != nil
	}
}

// findPastErrors looks for the errors that no node was there to hear of. QEMU counts a guest's
// bad requests apart, except for its writes to a read-only disk.
func (m *machine) findPastErrors(ctx context.Context) error {
	var disks []struct {
		Device string
		Stats  struct {
			Reads   int `json:"failed_rd_operations"`
			Writes  int `json:"failed_wr_operations"`
			Flushes int `json:"failed_flush_operations"`
		}
	}
	err := m.monitor.call(ctx, "query-blockstats", nil, &disks)
	for _, d := range disks {
		writable := slices.ContainsFunc(m.slot.Drives(), func(drive vmm.Drive) bool { return drive.ID == d.Device && !drive.ReadOnly })
		if d.Stats.Reads > 0 || writable && d.Stats.Writes+d.Stats.Flushes > 0 {
			m.slot.ReportDiskError(unix.EIO)
		}
	}
	return err
}
