package command

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/alarm"
	"github.com/kilnvm/kiln/internal/guest/cgroup"
	"github.com/kilnvm/kiln/internal/guest/outputlog"
)

// What a process in the wrong state answers.
var (
	ErrEnded       = errors.New("the process has ended")
	ErrInputClosed = errors.New("the process's standard input is closed, or was not asked for at its start")
	ErrNoTerminal  = errors.New("the process has no terminal")
)

// A Process is a command that was started. Its exported fields never change.
type Process struct {
	ID       string
	PID      int
	Argv     []string
	User     string
	Tag      string
	Terminal bool
	Started  time.Time
	// Output is closed only after Exit has an answer.
	Output *outputlog.Log

	table  *Table
	digest digest
	group  *cgroup.Group // nil without a workload
	io     *stdio
	timer  *alarm.Alarm // nil without a timeout

	// Guarded by table.mu.
	spec     *Spec // nil once ended
	timedOut bool

	done chan struct{}
	exit Exit // valid once done is closed
}

// An Exit is how a process ended.
type Exit struct {
	Code     int // the exit status, or 128 plus the signal
	Signal   unix.Signal
	TimedOut bool
	// OutOfMemory means that the command failed, and that the kernel had killed
	// it or one of its descendants for lack of memory.
	OutOfMemory bool
	Time        time.Time
}

// Exit returns how the process ended, if it has.
func (p *Process) Exit() (Exit, bool) {
	select {
	case <-p.done:
		return p.exit, true
	default:
		return Exit{}, false
	}
}

// Spec returns what was asked for, as long as the process runs.
func (p *Process) Spec() (Spec, bool) {
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	if p.spec == nil {
		return Spec{}, false
	}
	return *p.spec, true
}

func (p *Process) finish(status unix.WaitStatus, timedOut bool) {
	if p.timer != nil {
		p.timer.Stop()
	}
	exit := Exit{Code: status.ExitStatus(), Time: time.Now()}
	if status.Signaled() {
		exit.Signal, exit.Code = status.Signal(), 128+int(status.Signal())
		exit.TimedOut = timedOut
	}
	if p.group != nil {
		exit.OutOfMemory = exit.Code != 0 && p.group.OutOfMemory()
		p.table.groups.retire(p.group)
	}
	p.Output.LiftLimits()
	p.io.drain()
	p.table.retire(p, exit)
}

func (p *Process) expire() {
	p.table.mu.Lock()
	running := p.table.unreaped[p.PID] == p
	p.timedOut = running
	p.table.mu.Unlock()
	if running {
		_ = p.SignalGroup(unix.SIGKILL) // there is nobody to tell
	}
}

// Signal signals the process alone.
func (p *Process) Signal(signal unix.Signal) error {
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	if p.table.unreaped[p.PID] != p {
		return ErrEnded
	}
	return unix.Kill(p.PID, signal)
}

// SignalGroup signals the process and all that it started, even after its end.
func (p *Process) SignalGroup(signal unix.Signal) error {
	if p.group == nil {
		if err := unix.Kill(-p.PID, signal); !errors.Is(err, unix.ESRCH) {
			return err
		}
		return nil
	}
	err := p.group.Signal(signal)
	if signal == unix.SIGKILL {
		_ = p.Signal(signal) // root can move itself to another cgroup
	}
	return err
}

// Write sends input, waiting while the process's input is full.
func (p *Process) Write(ctx context.Context, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	if _, ended := p.Exit(); ended {
		return ErrEnded
	}
	return p.io.write(ctx, data)
}

// CloseInput ends standard input, and may be repeated. A terminal gets its EOF
// character instead.
func (p *Process) CloseInput(ctx context.Context) error {
	if _, ended := p.Exit(); ended {
		return nil
	}
	return p.io.closeInput(ctx)
}

// Resize changes the size of the process's terminal.
func (p *Process) Resize(size Size) error {
	if !p.Terminal {
		return ErrNoTerminal
	}
	if _, ended := p.Exit(); ended {
		return ErrEnded
	}
	return resize(p.io.input, size)
}

// feed gives the process all of its input. The process need not read it.
func (p *Process) feed(input []byte) {
	if p.Write(context.Background(), input) == nil {
		_ = p.CloseInput(context.Background())
	}
}
