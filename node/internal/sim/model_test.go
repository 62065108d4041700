package sim

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/kilnvm/kiln/api"
)

// An outcome is what a client knows of its call.
type outcome int

const (
	acknowledged outcome = iota
	refused              // it has changed nothing
	uncertain            // it is over, and may have taken effect
	pending              // it may take effect even later
)

func outcomeOf(err error) outcome {
	problem, answered := errors.AsType[*api.Error](err)
	switch {
	case err == nil:
		return acknowledged
	case !answered || problem.Code == api.CodeNodeUnreachable:
		return pending
	case problem.Status >= http.StatusInternalServerError || problem.Code == api.CodeInterrupted || problem.Code == api.CodeSandboxElsewhere:
		return uncertain
	default:
		return refused
	}
}

// A register holds the values that something may have.
type register[T comparable] struct {
	now  []T // the last acknowledged, and those that were uncertain since
	late []T // those of calls that are pending
}

func holding[T comparable](values ...T) register[T] { return register[T]{now: slices.Clone(values)} }

func (r *register[T]) set(o outcome, values ...T) {
	switch o {
	case acknowledged:
		r.now = slices.Clone(values)
	case uncertain:
		r.now = append(r.now, values...)
	case pending:
		r.late = append(r.late, values...)
	}
}

func (r *register[T]) values() []T { return slices.Concat(r.now, r.late) }

func (r *register[T]) check(what string, found T) error {
	if !slices.Contains(r.values(), found) {
		return fmt.Errorf("its %s is %v, and should be among %v", what, found, r.values())
	}
	return nil
}

// A sandbox is what the model knows of one, by docs/guarantees.md and docs/fleet.md.
type sandbox struct {
	id, name string
	node     string // where it was last seen
	recovers bool
	wakes    bool

	state register[api.State]
	// stored means that it is paused, and the store has that pause.
	stored bool
	// doomed means that a delete was sent, deleted that one was acknowledged, and gone that
	// no node can have missed that.
	doomed, deleted, gone bool

	label, egress register[string]
	timeout       register[int64]
	token         register[string] // has unseen for a token that no client was told
	revoked       []string

	// data is the serial of the last write, which is on the disk and, but after a boot, in memory.
	data   register[int]
	booted bool
	// ever has all that was written. fallback has what a recovery may go back to, and
	// recoverable means that there is something.
	ever, fallback []int
	recoverable    bool

	checkpoints map[string]*checkpoint
}

const unseen = "unseen"

type checkpoint struct {
	exists register[bool]
	stored bool
	data   []int
}

func newSandbox(name string, view *api.Sandbox, data []int) *sandbox {
	label, egress := settingsOf(view)
	return &sandbox{
		id: view.ID, name: name, node: view.Node, recovers: view.Recover, wakes: view.AutoResume, state: holding(api.StateRunning),
		label: holding(label), egress: holding(egress), timeout: holding(view.TimeoutSeconds), token: holding(unseen),
		data: holding(data...), ever: slices.Clone(data), fallback: slices.Clone(data), checkpoints: map[string]*checkpoint{},
	}
}

func settingsOf(view *api.Sandbox) (label, egress string) {
	if view.Egress != nil {
		egress = fmt.Sprint(view.Egress.Allow)
	}
	return view.Labels["serial"], egress
}

// checkSettings is for a view from the sandbox's owner.
func (s *sandbox) checkSettings(view *api.Sandbox) error {
	s.node = view.Node
	label, egress := settingsOf(view)
	return errors.Join(s.label.check("label", label), s.egress.check("egress", egress), s.timeout.check("timeout", view.TimeoutSeconds))
}

func (s *sandbox) checkToken(token string) error {
	if slices.Contains(s.revoked, token) {
		return errors.New("a revoked token is back")
	}
	if slices.Contains(s.token.values(), unseen) {
		return nil
	}
	return s.token.check("token", token)
}

func (s *sandbox) rotated(token string) {
	s.revoked = append(s.revoked, s.token.now...)
	s.token.set(acknowledged, token)
}

func (s *sandbox) checkCheckpoints(found []api.Checkpoint) (err error) {
	for _, name := range slices.Sorted(maps.Keys(s.checkpoints)) {
		exists := slices.ContainsFunc(found, func(c api.Checkpoint) bool { return c.Name == name })
		err = errors.Join(err, s.checkpoints[name].exists.check("having the checkpoint "+name, exists))
	}
	return err
}

// pick returns the name of a checkpoint, and prefers those that may exist.
func (s *sandbox) pick(choice int) (string, *checkpoint) {
	names := slices.Sorted(maps.Keys(s.checkpoints))
	likely := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !slices.Contains(s.checkpoints[name].exists.now, true) })
	if len(likely) > 0 && choice > 0 {
		names = likely
	}
	if len(names) == 0 {
		return "none", &checkpoint{exists: holding(false)}
	}
	return names[choice%len(names)], s.checkpoints[names[choice%len(names)]]
}

// mayHold returns the data that the guest may have. After a fault, one that recovers may
// have gone back.
func (s *sandbox) mayHold(shaken bool) []int {
	if s.recovers && shaken {
		return slices.Concat(s.data.values(), s.fallback)
	}
	return s.data.values()
}

func (s *sandbox) wrote(o outcome, data ...int) {
	if s.data.set(o, data...); o != refused {
		s.ever, s.fallback = append(s.ever, data...), append(s.fallback, data...)
	}
}

// secured notes that the store has a snapshot of data, behind which no recovery goes.
func (s *sandbox) secured(data []int) {
	s.fallback, s.recoverable = slices.Concat(data, s.data.late), true
}

// unsecured notes that this snapshot may be gone.
func (s *sandbox) unsecured() { s.fallback, s.recoverable = slices.Clone(s.ever), false }

func (s *sandbox) started(o outcome, boot bool) {
	if s.state.set(o, api.StateRunning); o != refused {
		s.stored, s.booted = false, s.booted || boot
	}
}

// readScript prints the disk's serial, and then the memory's.
const readScript = "cat /data /dev/shm/data"

func writeScript(serial int) string {
	return fmt.Sprintf("echo %d >/data; echo %[1]d >/dev/shm/data", serial)
}

// checkData takes what readScript has printed.
func (s *sandbox) checkData(printed string, shaken bool) error {
	var disk, memory int // zero for none
	_, _ = fmt.Sscan(printed, &disk, &memory)
	if !slices.Contains(s.mayHold(shaken), disk) {
		return fmt.Errorf("its disk has the write #%d, and should have one of %v", disk, s.mayHold(shaken))
	}
	if memory != disk && (memory != 0 || !s.booted) {
		return fmt.Errorf("its disk has the write #%d, and its memory #%d", disk, memory)
	}
	s.data.set(acknowledged, disk)
	return nil
}

func (s *sandbox) dataOf(c *checkpoint) []int {
	if c.data == nil {
		return s.ever
	}
	return c.data
}
