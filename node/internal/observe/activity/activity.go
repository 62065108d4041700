// Package activity remembers a node's latest starts, and tracks its builds. Only a build that
// goes on without its caller, as E2B's do, outlives the node.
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
	maxEnded  = 100 // builds in a listing
)

// Recent is safe for concurrent use.
type Recent struct {
	Builds *Builds

	mu     sync.Mutex
	starts *fair.Ring[api.Start] // by tenant
}

// A Tenant is told from an earlier one of its name by when it was made.
type Tenant struct {
	Name  string    `json:"name"`
	Since time.Time `json:"since"`
}

func (t Tenant) owns(name string, at time.Time) bool { return name == t.Name && !at.Before(t.Since) }

// New returns a Recent that has no starts yet.
func New(builds *Builds) *Recent {
	return &Recent{Builds: builds, starts: fair.NewRing[api.Start](maxStarts)}
}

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
	a := api.Activity{Starts: []api.Start{}, Builds: []api.BuildLog{}}
	for _, b := range r.Builds.where(func(b record) bool { return t.owns(b.Tenant, b.StartedAt) }) {
		a.Builds = append(a.Builds, b.read().BuildLog)
	}
	a.Builds = latest(a.Builds)
	r.mu.Lock()
	defer r.mu.Unlock()
	for s := range r.starts.Of(t.Name) {
		if t.owns(t.Name, s.Time) {
			a.Starts = append(a.Starts, s)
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
	all.Builds = latest(all.Builds)
	return all
}

// latest drops all but the last maxEnded of the builds that have ended.
func latest(builds []api.BuildLog) []api.BuildLog {
	running := func(b api.BuildLog) bool { return b.State == api.BuildRunning }
	excess := len(slices.DeleteFunc(slices.Clone(builds), running)) - maxEnded
	return slices.DeleteFunc(builds, func(b api.BuildLog) bool {
		if running(b) {
			return false
		}
		excess--
		return excess >= 0
	})
}
