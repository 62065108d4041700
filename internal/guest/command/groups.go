package command

import (
	"os"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/guest/cgroup"
)

// tidyDelay lets a command's reply leave before the cgroup work that follows it.
const tidyDelay = 50 * time.Millisecond

// groups keeps the making and removing of cgroups, which costs as much as a
// short command, away from the moments when a client waits.
type groups struct {
	workload *cgroup.Workload

	mu       sync.Mutex
	spare    *cgroup.Group
	spareDir *os.File
	retired  []*cgroup.Group // their command has ended, though its children may not have
	timer    *time.Timer     // nil unless a tidy is due
}

func newGroups(w *cgroup.Workload) *groups {
	g := &groups{workload: w}
	g.tidy()
	return g
}

// take returns an unused group, and its folder for the caller to close.
func (g *groups) take() (*cgroup.Group, *os.File, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	group, dir := g.spare, g.spareDir
	if group == nil {
		return g.workload.NewGroup()
	}
	g.spare, g.spareDir = nil, nil
	return group, dir, nil
}

// retire has the group removed once it is empty.
func (g *groups) retire(group *cgroup.Group) {
	g.mu.Lock()
	g.retired = append(g.retired, group)
	g.mu.Unlock()
	g.tidySoon()
}

// tidySoon follows every reaping: the last process of a retired group is an
// orphan, so the agent learns of its end without watching the group.
func (g *groups) tidySoon() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.timer == nil {
		g.timer = time.AfterFunc(tidyDelay, g.tidy)
	}
}

func (g *groups) tidy() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
	g.retired = slices.DeleteFunc(g.retired, (*cgroup.Group).Remove)
	if g.spare == nil {
		// On failure, take tries again and has someone to tell.
		g.spare, g.spareDir, _ = g.workload.NewGroup()
	}
}
