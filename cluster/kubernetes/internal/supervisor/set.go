// Package supervisor does for a sandbox's command what a kubelet does for a container: it starts it,
// probes it, restarts it and ends it. It stores nothing. Each run of the command is a process with
// a name, so the guest's own list says where an earlier controller left off.
package supervisor

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
)

// A Task is one sandbox's command.
type Task struct {
	Kiln    *api.Client
	Sandbox string
	*podspec.Workload
	// Baked says that the sandbox is new, and has its template's run, which so need not be looked for.
	Baked bool
	// Argv is asked only if the guest remembers no run.
	Argv func(context.Context) ([]string, error)
	// Changed is called when the State has changed, or the sandbox may have.
	Changed func()
	// Warn hears why the command is restarted.
	Warn func(reason, message string)
}

// State is what is known of a command.
type State struct {
	// Started means that it has been run in this sandbox.
	Started bool
	Ready   bool
	// Ended means that it will not run again.
	Ended, Failed bool
	// Message says why it is not ready.
	Message string
}

// A Set has at most one supervisor for each Sandbox.
type Set struct {
	life context.Context
	mu   sync.Mutex
	all  map[types.NamespacedName]*supervisor
}

// NewSet returns a set whose supervisors end with life.
func NewSet(life context.Context) *Set {
	return &Set{life: life, all: map[types.NamespacedName]*supervisor{}}
}

// Supervise looks after a task from now on, unless that is being done, and returns its state.
// A new supervisor begins with the one that was last recorded.
func (s *Set) Supervise(key types.NamespacedName, task Task, last State) State {
	return s.ensure(key, &supervisor{Task: task, state: last})
}

// Terminate sends the command SIGTERM, once, and reports whether it has ended.
func (s *Set) Terminate(key types.NamespacedName, task Task) bool {
	return s.ensure(key, &supervisor{Task: task, terminates: true}).Ended
}

// Stop leaves a command to itself.
func (s *Set) Stop(key types.NamespacedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.all[key]; old != nil {
		old.stop()
		delete(s.all, key)
	}
}

func (s *Set) ensure(key types.NamespacedName, wanted *supervisor) State {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.all[key]; old != nil && old.Sandbox == wanted.Sandbox && old.terminates == wanted.terminates {
		return old.get()
	} else if old != nil {
		old.stop()
	}
	ctx, stop := context.WithCancel(s.life)
	state := wanted.state
	wanted.stop, s.all[key] = stop, wanted
	go wanted.run(ctx)
	return state
}
