// Package activity remembers, in memory only, a node's latest starts and the logs of its
// latest builds.
package activity

import (
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
)

const (
	maxStarts = 1000
	maxEnded  = 100 // builds; admission bounds those that run
)

// Recent is safe for concurrent use.
type Recent struct {
	node string

	mu     sync.Mutex
	starts *fair.Ring[api.Start] // by tenant
	builds []*Build              // oldest first
}

// A Tenant is told from an earlier one of its name by when it was made.
type Tenant struct {
	Name  string    `json:"name"`
	Since time.Time `json:"since"`
}

func (t Tenant) owns(name string, at time.Time) bool { return name == t.Name && !at.Before(t.Since) }

// New is for the node with the given id.
func New(node string) *Recent { return &Recent{node: node, starts: fair.NewRing[api.Start](maxStarts)} }

// Started notes a create.
func (r *Recent) Started(s api.Sandbox, took time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.starts.Add(s.Tenant, api.Start{
		Time: s.CreatedAt, Sandbox: s.ID, Template: s.Template, StartedFrom: s.StartedFrom, Seconds: took.Seconds(),
	}, 1)
}

// Of returns a tenant's share.
func (r *Recent) Of(t Tenant) api.Activity {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := api.Activity{Starts: []api.Start{}, Builds: []api.BuildLog{}}
	for s := range r.starts.Of(t.Name) {
		if t.owns(t.Name, s.Time) {
			a.Starts = append(a.Starts, s)
		}
	}
	for _, b := range r.builds {
		if t.owns(b.tenant, b.view.StartedAt) {
			a.Builds = append(a.Builds, b.view)
		}
	}
	return a
}

// Merge joins several nodes' activity, and keeps as much as one node would.
func Merge(parts []api.Activity) api.Activity {
	all := api.Activity{Starts: []api.Start{}, Builds: []api.BuildLog{}}
	for _, part := range parts {
		all.Starts, all.Builds = append(all.Starts, part.Starts...), append(all.Builds, part.Builds...)
	}
	slices.SortFunc(all.Starts, func(a, b api.Start) int { return a.Time.Compare(b.Time) })
	slices.SortFunc(all.Builds, func(a, b api.BuildLog) int { return a.StartedAt.Compare(b.StartedAt) })
	all.Starts = all.Starts[max(len(all.Starts)-maxStarts, 0):]
	all.Builds = latest(all.Builds, func(b api.BuildLog) bool { return b.State == api.BuildRunning })
	return all
}

// latest drops all but the last maxEnded of the builds that have ended.
func latest[T any](builds []T, running func(T) bool) []T {
	excess := len(slices.DeleteFunc(slices.Clone(builds), running)) - maxEnded
	return slices.DeleteFunc(builds, func(b T) bool {
		if running(b) {
			return false
		}
		excess--
		return excess >= 0
	})
}
