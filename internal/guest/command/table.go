// Package command runs a guest's processes, and remembers their output and
// exits for clients that come back.
package command

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/alarm"
	"github.com/kilnvm/kiln/internal/guest/cgroup"
	"github.com/kilnvm/kiln/internal/guest/outputlog"
)

// The table's limits.
const (
	// OutputLogSize is how much of one process's output is kept.
	OutputLogSize = 4 << 20
	// MaxRunning bounds the commands that run at once, not their children.
	MaxRunning = 1024
	// MaxFinished is how many finished processes are remembered.
	MaxFinished = 256
	// maxFinishedArgs bounds the bytes that their arguments take.
	maxFinishedArgs = 4 << 20
)

// ErrConflict reports an id that another command already has.
var ErrConflict = errors.New("the id belongs to a different command")

// Config is what a Table needs.
type Config struct {
	Accounts *account.DB
	// OutputMemory is shared by all output logs.
	OutputMemory int
	// Workload makes the table PID 1's: it confines commands and reaps every
	// orphan. With nil, it waits for its own children only, a command's group is
	// its process group, and Freeze merely holds back new commands.
	Workload *cgroup.Workload
	// BeforeStart, if set, is given the variables of each command that is about to start.
	BeforeStart func(env []string)
}

// A Table is the set of running and remembered processes.
type Table struct {
	accounts   *account.DB
	outputLogs *outputlog.Pool
	groups     *groups // nil without a workload
	sigchld    chan os.Signal
	before     func(env []string)

	// mu is held from a fork until the child is in the table, and from a wait
	// until it is out. A pid in unreaped is therefore safe to signal.
	mu       sync.Mutex
	unreaped map[int]*Process
	all      []*Process    // by start
	finished []*Process    // by exit
	thawed   chan struct{} // nil unless frozen
	serial   int
}

// NewTable returns an empty table.
func NewTable(c Config) *Table {
	t := &Table{
		accounts:   c.Accounts,
		outputLogs: outputlog.NewPool(OutputLogSize, c.OutputMemory),
		sigchld:    make(chan os.Signal, 1),
		before:     c.BeforeStart,
		unreaped:   map[int]*Process{},
	}
	if c.Workload != nil {
		t.groups = newGroups(c.Workload)
	}
	signal.Notify(t.sigchld, unix.SIGCHLD)
	go func() {
		for range t.sigchld {
			t.reap()
		}
	}()
	return t
}

// Close kills the running commands and waits for them. The table must not be
// used afterwards.
func (t *Table) Close() {
	for _, p := range t.List() {
		_ = p.SignalGroup(unix.SIGKILL)
		<-p.done
	}
	signal.Stop(t.sigchld)
	close(t.sigchld)
}

// Start runs a command, once the workload is not frozen. The reader is attached
// before the first byte of output, and the caller closes it. If spec.ID is
// known, Start returns that process instead. Ending ctx never ends a process.
func (t *Table) Start(ctx context.Context, spec Spec) (*Process, *outputlog.Reader, error) {
	digest := spec.digest()
	var ready *launch
	for {
		t.mu.Lock()
		known, thawed := t.find(spec.ID), t.thawed
		if known == nil && thawed == nil && ready != nil && ctx.Err() == nil {
			defer t.mu.Unlock()
			p, reader, err := t.start(spec, digest, ready)
			if err == nil && len(spec.Input) > 0 {
				go p.feed(spec.Input)
			}
			return p, reader, err
		}
		t.mu.Unlock()

		switch {
		case ctx.Err() != nil:
			return nil, nil, ctx.Err()
		case known != nil && known.digest != digest:
			return nil, nil, fmt.Errorf("process %q: %w", spec.ID, ErrConflict)
		case known != nil:
			return known, known.Output.Attach(0), nil
		case thawed != nil:
			// The fork must wait: its parent thread is suspended until the child
			// execs, which a frozen child never does, and the runtime cannot run
			// without that thread. The defaults may be new after the thaw.
			ready = nil
			select {
			case <-thawed:
			case <-ctx.Done():
			}
		default:
			// This touches the workload's file systems, so it holds no lock.
			var err error
			if ready, err = prepare(t.accounts, spec); err != nil {
				return nil, nil, err
			}
			if t.before != nil {
				t.before(ready.env)
			}
		}
	}
}

// start is called with t.mu held.
func (t *Table) start(spec Spec, digest digest, l *launch) (*Process, *outputlog.Reader, error) {
	if len(t.unreaped) >= MaxRunning {
		return nil, nil, failure(Exhausted, "%d commands are running already; wait for one to end", MaxRunning)
	}
	io, err := openStdio(spec, l.user)
	if err != nil {
		return nil, nil, failure(Exhausted, "open the standard streams: %v", err)
	}
	pid, group, err := t.spawn(l, io)
	if err != nil {
		io.close()
		return nil, nil, err
	}
	io.closeChildEnds()
	if spec.ID == "" {
		t.serial++
		spec.ID = "envd" + strconv.Itoa(t.serial)
	}
	p := &Process{
		ID: spec.ID, PID: pid, Argv: spec.Argv, User: l.user.Name, Tag: spec.Tag,
		Terminal: spec.Terminal != nil, Started: time.Now(), Output: t.outputLogs.New(),
		table: t, digest: digest, group: group, io: io, spec: &spec,
		done: make(chan struct{}),
	}
	t.unreaped[pid] = p
	t.all = append(t.all, p)
	if spec.Timeout > 0 {
		// Timers follow the monotonic clock, which Wake does not set.
		p.timer = alarm.Set(spec.Timeout, p.expire)
	}
	reader := p.Output.Attach(0)
	io.record(p.Output)
	return p, reader, nil
}

// reap collects every child that has ended. It is the agent's only wait, but
// for the one with which ForkExec cleans up after a failure, also under t.mu.
func (t *Table) reap() {
	if t.groups != nil {
		for t.wait(-1) {
		}
		t.groups.tidySoon()
		return
	}
	for _, p := range t.List() {
		t.wait(p.PID)
	}
}

func (t *Table) wait(pid int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pid > 0 && t.unreaped[pid] == nil {
		return false
	}
	var status unix.WaitStatus
	pid, _ = unix.Wait4(pid, &status, unix.WNOHANG|unix.WALL, nil)
	if p := t.unreaped[pid]; p != nil && (status.Exited() || status.Signaled()) {
		delete(t.unreaped, pid)
		go p.finish(status, p.timedOut)
	}
	return pid > 0
}

// retire publishes a process's exit, and forgets the oldest beyond the limits.
func (t *Table) retire(p *Process, exit Exit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.exit, p.spec = exit, nil
	close(p.done)
	p.Output.Close()

	t.finished = append(t.finished, p)
	size := 0
	for i, old := range slices.Backward(t.finished) {
		if len(t.finished)-i > MaxFinished || size > maxFinishedArgs {
			t.forget(i + 1)
			break
		}
		for _, arg := range old.Argv {
			size += len(arg)
		}
	}
}

// forget drops the n processes that finished first.
func (t *Table) forget(n int) {
	for _, p := range t.finished[:n] {
		p.Output.Release()
		t.all = slices.DeleteFunc(t.all, func(other *Process) bool { return other == p })
	}
	t.finished = slices.Delete(t.finished, 0, n)
}

// ForgetFinished drops every process that has ended.
func (t *Table) ForgetFinished() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget(len(t.finished))
}

// Get returns the process with this id, or nil.
func (t *Table) Get(id string) *Process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.find(id)
}

func (t *Table) find(id string) *Process {
	for _, p := range t.all {
		if p.ID == id {
			return p
		}
	}
	return nil
}

// List returns the running and the remembered processes, oldest first.
func (t *Table) List() []*Process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.all)
}

// Freeze holds back new commands and stops the workload. It reports whether
// all of it had stopped within patience. Even a Freeze that fails needs a Thaw,
// and the two must not overlap.
func (t *Table) Freeze(patience time.Duration) (bool, error) {
	t.mu.Lock()
	if t.thawed == nil {
		t.thawed = make(chan struct{})
	}
	t.mu.Unlock()
	if t.groups == nil {
		return true, nil
	}
	t.groups.tidy() // now, so that no restored guest has to
	return t.groups.workload.Freeze(patience)
}

// Thaw lets the workload and new commands run. It does nothing unless frozen.
func (t *Table) Thaw() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.thawed == nil {
		return nil
	}
	if t.groups != nil {
		if err := t.groups.workload.Thaw(); err != nil {
			return err
		}
	}
	close(t.thawed)
	t.thawed = nil
	return nil
}
