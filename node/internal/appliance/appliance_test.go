package appliance

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/node/internal/sandbox/shutdown"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A rig is an appliance with real slots. It notes what is done to its sandboxes and
// asked of its systemd.
type rig struct {
	*Appliance
	hostsetup.System
	t       *testing.T
	machine *bootslottest.Machine

	records    []*state.Sandbox
	hold       *api.Error
	pauseFault error
	steps      []string

	earlier []string // kernels
	// noSentinel is why none can be made, and deadSentinel why the last does not restore.
	noSentinel, deadSentinel error
	waived                   string
}

func (r *rig) Renew(context.Context) error { return r.noSentinel }

func (r *rig) Waive(release string) error { r.waived = release; return nil }

func (r *rig) Verdict(release string) error {
	if release == r.waived {
		return nil
	}
	return r.deadSentinel
}

func (r *rig) Hold(why *api.Error) { r.hold = why }

func (r *rig) Held() error { return r.hold }

func (r *rig) PauseAll(context.Context, shutdown.Progress) error {
	r.steps = append(r.steps, "pause")
	return r.pauseFault
}

func (r *rig) ResumeMarked(context.Context) { r.steps = append(r.steps, "resume") }

func (r *rig) Run(_ context.Context, argv ...string) (string, error) {
	r.steps = append(r.steps, argv[len(argv)-1])
	return "", nil
}

func release(version string) bootslot.Release {
	return bootslot.Release{Version: version, StateFormat: state.Format, HostKernel: "6.12"}
}

func newRig(t *testing.T, first bootslot.Release) *rig {
	r := &rig{t: t, machine: bootslottest.New(t, first)}
	r.boot()
	return r
}

func (r *rig) boot() {
	a, err := Open(&hostsetup.Host{Machine: hostsetup.Machine{System: r, Root: r.machine.Root}}, r.machine.Boot(r.t))
	if err != nil {
		r.t.Fatal(err)
	}
	a.Sandboxes, a.Platform, a.Log = r, api.Platform{HostKernel: "6.12"}, slog.New(slog.DiscardHandler)
	a.Records = func() ([]*state.Sandbox, error) { return r.records, nil }
	a.BeyondRelease1 = func() ([]string, error) { return nil, nil }
	a.Sentinel, a.EarlierKernels = r, func() []string { return r.earlier }
	r.Appliance, r.hold, r.steps = a, a.Trial(), nil
}

func (r *rig) update(next bootslot.Release, force bool) (api.HostChange, error) {
	return r.Update(r.t.Context(), bytes.NewReader(r.machine.Bundle(r.t, next, []byte("root"))), force)
}

// try boots a release, whose self-test has the given outcome.
func (r *rig) try(next bootslot.Release, outcome error) bool {
	if _, err := r.update(next, false); err != nil {
		r.t.Fatal(err)
	}
	r.boot()
	return r.EndTrial(r.t.Context(), func(context.Context) error {
		if r.hold == nil {
			r.t.Error("the sandboxes are not held during the trial")
		}
		return outcome
	})
}

func (r *rig) want(slots string, steps ...string) {
	r.t.Helper()
	running, other, err := r.Slots.Status()
	got := strings.Join(strings.Fields(strings.Join([]string{running.Release.Version, string(running.State), other.Release.Version, string(other.State)}, " ")), " ")
	if err != nil || got != slots || !slices.Equal(r.steps, steps) {
		r.t.Errorf("the slots are %q (%v) after %q; want %q after %q", got, err, r.steps, slots, steps)
	}
}

func TestOnlyAScratchSandboxMakesABootGood(t *testing.T) {
	r := newRig(t, release("A"))
	if r.try(release("B"), errors.New("no KVM")) || r.hold == nil || !strings.Contains(r.Trial().Detail, "no KVM") {
		t.Errorf("a failed trial leaves the hold %v", r.hold)
	}
	r.want("B trial A good", "reboot")
	r.boot()
	r.want("A good B failed")

	if !r.try(release("C"), nil) || r.hold != nil || r.Trial() != nil {
		t.Errorf("a good boot leaves the hold %v", r.hold)
	}
	r.want("C good A good")
}

func TestARollbackThatCouldNotReadTheStateIsRefused(t *testing.T) {
	old := release("A")
	old.StateFormat--
	r := newRig(t, old)
	r.try(release("B"), nil)
	_, rollback := r.Rollback(t.Context(), true)
	_, downgrade := r.update(old, true)
	for _, err := range []error{rollback, downgrade} {
		if api.CodeOf(err) != api.CodeHostRefused || !strings.Contains(err.Error(), "the release A reads the node's state up to format") {
			t.Errorf("got %v", err)
		}
	}
	r.want("B good A good")
}

func TestARollbackThatCouldNotOpenAVolumeNeedsForce(t *testing.T) {
	r := newRig(t, release("A"))
	r.try(release("B"), nil)
	r.BeyondRelease1 = func() ([]string, error) { return []string{"the volume work"}, nil }
	if _, err := r.Rollback(t.Context(), false); api.CodeOf(err) != api.CodeHostRefused || !strings.Contains(err.Error(), "the volume work") {
		t.Errorf("got %v", err)
	}
	r.want("B good A good")
	if change, err := r.Rollback(t.Context(), true); err != nil || len(change.Warnings) != 1 {
		t.Errorf("with force: %+v, %v", change, err)
	}
}

func TestAReleaseThatStrandsMemoryNeedsForce(t *testing.T) {
	r := newRig(t, release("A"))
	under := func(kernel string) api.Platform { return api.Platform{HostKernel: kernel} }
	r.records = []*state.Sandbox{
		{ID: "running", State: api.StateRunning, Platform: under("6.12")},
		{ID: "paused", State: api.StatePaused, Pause: &state.Snapshot{Platform: under("6.12")}},
		{ID: "checkpointed", State: api.StateFailed, Checkpoints: []state.Checkpoint{{Snapshot: state.Snapshot{Platform: under("6.12")}}}},
		{ID: "disk", State: api.StatePaused, Pause: &state.Snapshot{DiskOnly: true, Platform: under("6.12")}},
		{ID: "already", State: api.StatePaused, Pause: &state.Snapshot{Platform: under("6.1")}},
	}
	next := release("B")
	next.HostKernel = "6.18"
	if _, err := r.update(next, false); api.CodeOf(err) != api.CodePlatformMismatch || !strings.Contains(err.Error(), ": running, paused, checkpointed;") {
		t.Errorf("got %v", err)
	}
	r.want("A good empty")
	if change, err := r.update(next, true); err != nil || len(change.Warnings) != 1 || change.Next.Version != "B" {
		t.Errorf("with force: %+v, %v", change, err)
	}
	if change, err := r.Rollback(t.Context(), false); err != nil || change.Next.Version != "A" {
		t.Errorf("withdrawing the update: %+v, %v", change, err)
	}
	r.want("A good empty")
}

func TestASentinelDecidesOnANewKernel(t *testing.T) {
	r := newRig(t, release("A"))
	r.records = []*state.Sandbox{{ID: "paused", State: api.StatePaused, Pause: &state.Snapshot{Platform: r.Platform}}}
	with := func(version, kernel string) bootslot.Release {
		return bootslot.Release{Version: version, StateFormat: state.Format, HostKernel: kernel, Sentinel: true}
	}
	refused := func(why string, next bootslot.Release) {
		t.Helper()
		if _, err := r.update(next, false); api.CodeOf(err) != api.CodePlatformMismatch {
			t.Errorf("%s: %v", why, err)
		}
	}
	refused("an earlier series", with("B", "6.9"))
	r.noSentinel = errors.New("the disk is full")
	refused("with no sentinel", with("B", "6.18"))
	if change, err := r.update(with("B", "6.12"), false); err != nil || len(change.Warnings) != 1 {
		t.Errorf("the same series with no sentinel: %+v, %v", change, err)
	}

	r.noSentinel, r.deadSentinel = nil, errors.New("it does not restore")
	if r.try(with("B", "6.18"), nil) {
		t.Error("the trial has passed")
	}
	r.want("B trial A good", "reboot")
	r.boot()
	_, err := r.update(with("B", "6.18"), true)
	if r.boot(); err != nil || !r.EndTrial(t.Context(), func(context.Context) error { return nil }) {
		t.Errorf("a forced update has failed: %v", err)
	}

	r.earlier, r.records[0].Pause.Platform.HostKernel = []string{"6.1"}, "6.1"
	refused("a release that would not try an earlier series", release("C"))
}

func TestARebootPausesFirstOrDoesNotHappen(t *testing.T) {
	r := newRig(t, release("A"))
	r.pauseFault = errors.New("the disk is full")
	if err := r.Reboot(t.Context(), false); api.CodeOf(err) != api.CodeHostRefused || r.hold != nil {
		t.Errorf("got %v, with the hold %v", err, r.hold)
	}
	r.want("A good empty", "pause", "resume")
	if err := r.Reboot(t.Context(), true); err != nil || r.hold == nil {
		t.Errorf("with force: %v, with the hold %v", err, r.hold)
	}
	r.want("A good empty", "pause", "resume", "pause", "reboot")
}

func TestJournalEntriesOfAnyBytes(t *testing.T) {
	var got []api.HostLogEntry
	_ = sendEntries(strings.NewReader(`{"__REALTIME_TIMESTAMP":"1000000","PRIORITY":"3","SYSLOG_IDENTIFIER":"kiln","MESSAGE":"plain"}
{"MESSAGE":[27,104,105]}
{"MESSAGE":null}`), func(e api.HostLogEntry) bool { got = append(got, e); return true })
	if len(got) != 3 || got[0].Time.Unix() != 1 || got[0].Priority != 3 || got[0].Source != "kiln" || got[0].Message != "plain" || got[1].Message != "\x1bhi" {
		t.Errorf("got %+v", got)
	}
}
