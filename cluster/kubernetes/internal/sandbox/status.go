package sandbox

import (
	"cmp"
	"errors"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/bake"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/supervisor"
)

// The conditions that only Kiln has.
const (
	// conditionStarted holds once the command has been run in this sandbox.
	conditionStarted agents.ConditionType = "Started"
	// conditionApplied is there, and false, while the sandbox differs from its spec.
	conditionApplied      agents.ConditionType = "SpecApplied"
	conditionCheckpointed agents.ConditionType = "Checkpointed"
)

const (
	ready     = agents.SandboxConditionReady
	scheduled = agents.SandboxConditionPodScheduled
	suspended = agents.SandboxConditionSuspended
	finished  = agents.SandboxConditionFinished

	yes, no, unknown = metav1.ConditionTrue, metav1.ConditionFalse, metav1.ConditionUnknown
)

// retryRefused is how soon a refusal is tried again. Its cause may be in Kiln's settings or in a
// Secret, of whose changes no event tells.
const retryRefused = time.Minute

// status says in upstream's words how a Sandbox stands, and records an event where that is news.
type status struct {
	report.Conditions
	s      *agents.Sandbox
	events report.Events
}

func statusOf(s *agents.Sandbox, events report.Events) status {
	return status{report.Conditions{List: &s.Status.Conditions, Generation: s.Generation}, s, events}
}

func (t status) notReady(reason, message string) { t.Set(ready, no, reason, message) }

func (t status) commandState() supervisor.State {
	state := supervisor.State{Started: t.Holds(conditionStarted), Ready: t.Holds(ready)}
	if last := t.Get(ready); last.Reason == agents.SandboxReasonDependenciesNotReady && state.Started {
		state.Message = last.Message
	}
	return state
}

func (t status) running(box *api.Sandbox, command supervisor.State) {
	if t.Holds(suspended) {
		t.events.Tell(t.s, "Resumed", "it runs on the node "+box.Node)
	}
	t.s.Status.NodeName = box.Node
	t.Set(scheduled, yes, agents.SandboxReasonPodScheduled, "")
	t.Set(suspended, no, agents.SandboxReasonNotSuspended, "")
	if t.Get(finished).Type != "" {
		t.Set(finished, no, agents.SandboxReasonNotFinished, "")
	}
	if command.Started {
		t.Set(conditionStarted, yes, "CommandStarted", "")
	}
	if command.Ready {
		t.Set(ready, yes, agents.SandboxReasonDependenciesReady, "")
	} else {
		t.notReady(agents.SandboxReasonDependenciesNotReady, cmp.Or(command.Message, "its command is starting"))
	}
}

// absent forgets a sandbox that is gone, or was never made.
func (t status) absent(reason string) {
	backend.SetSandboxID(t.s, "")
	t.s.Status.NodeName = ""
	if t.Get(scheduled).Reason != unschedulable || reason != agents.SandboxReasonPodAbsent {
		t.Set(scheduled, no, reason, "")
	}
	if t.s.Spec.OperatingMode != agents.SandboxOperatingModeSuspended {
		t.Set(suspended, no, agents.SandboxReasonNotSuspended, "")
	}
	for _, kind := range []agents.ConditionType{conditionStarted, conditionApplied, conditionCheckpointed} {
		t.Remove(kind)
	}
}

const unschedulable = "Unschedulable"

func (t status) suspending() { t.Set(suspended, no, agents.SandboxReasonSuspendedPodTerminating, "") }

func (t status) suspended() {
	if !t.Holds(suspended) {
		t.events.Tell(t.s, "Suspended", "it has no VM, and keeps its memory and its disk")
	}
	t.s.Status.NodeName = ""
	t.Set(scheduled, no, agents.SandboxReasonPodAbsent, "")
	t.Set(suspended, yes, agents.SandboxReasonSuspendedPodTerminated, "")
	t.notReady(agents.SandboxReasonSuspended, "")
}

func (t status) finished(failed bool, message string) {
	reason := agents.SandboxReasonPodSucceeded
	if failed {
		reason = agents.SandboxReasonPodFailed
	}
	t.events.Tell(t.s, reason, message)
	t.Set(finished, yes, reason, message)
	t.stayFinished()
}

func (t status) stayFinished() {
	last := t.Get(finished)
	t.Set(finished, yes, last.Reason, last.Message)
	t.Set(suspended, no, agents.SandboxReasonNotSuspended, "")
	t.notReady(last.Reason, last.Message)
}

func (t status) expired() {
	if t.Get(ready).Reason != agents.SandboxReasonExpired {
		t.events.Tell(t.s, agents.SandboxReasonExpired, "its shutdownTime has passed")
	}
	t.notReady(agents.SandboxReasonExpired, "")
}

func (t status) applied(unapplied error) {
	if unapplied == nil {
		t.Remove(conditionApplied)
		return
	}
	t.warnOnce(conditionApplied, no, agents.SandboxReasonInvalidConfiguration, unapplied)
}

func (t status) warnOnce(kind agents.ConditionType, holds metav1.ConditionStatus, reason string, err error) {
	if t.Get(kind).Reason != reason || t.Get(kind).Message == baking {
		t.events.Warn(t.s, reason, err.Error())
	}
	t.Set(kind, holds, reason, err.Error())
}

var baking = bake.ErrBaking.Error()

// explain puts the error that ended a pass into the status. It returns the error if the pass
// should soon be tried again.
func (p *pass) explain(err error) error {
	reason := report.Reason(err)
	switch _, isUnknown := errors.AsType[*unknownError](err); {
	case isUnknown:
		p.warnOnce(ready, unknown, agents.SandboxReasonSuspendedPodStateUnknown, err)
		p.Set(scheduled, unknown, agents.SandboxReasonPodSchedulingUnknown, "")
		return err
	case api.CodeOf(err) == api.CodeRevisionMismatch:
		return err // another client's update came first, which says nothing of the sandbox's health
	case errors.Is(err, bake.ErrBaking):
		// A failure stays on show while it is tried again.
		if last := p.Get(ready); last.Reason != reason || last.ObservedGeneration != p.Generation {
			p.notReady(reason, baking)
		}
		return nil
	case report.IsUnschedulable(err):
		p.Set(scheduled, no, unschedulable, string(api.CodeOf(err)))
	}
	if p.warnOnce(ready, no, reason, err); reason == agents.SandboxReasonInvalidConfiguration {
		p.againAfter(retryRefused)
		return nil
	}
	return err
}
