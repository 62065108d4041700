package sandbox

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/supervisor"
)

// A pass is one reconciliation of one Sandbox. It changes the status in s.
type pass struct {
	*reconciler
	status
	key  client.ObjectKey
	kiln *api.Client
	// With invalid set, workload is as much as could be read.
	workload *podspec.Workload
	invalid  error

	// again, if not zero, is the time until a pass that no event will bring.
	again time.Duration
	// released means that the finalizer can go.
	released bool
}

func (r *reconciler) newPass(s *agents.Sandbox) *pass {
	p := &pass{reconciler: r, status: statusOf(s, r.Events), key: client.ObjectKeyFromObject(s), kiln: r.Backend.For(s.Namespace)}
	p.workload, p.invalid = podspec.Read(&s.Spec.SandboxBlueprint, s.Annotations)
	return p
}

func (p *pass) againAfter(d time.Duration) {
	if d = max(d, time.Millisecond); p.again == 0 || d < p.again {
		p.again = d
	}
}

func (p *pass) run(ctx context.Context) error {
	box, err := p.find(ctx)
	if err != nil {
		return err
	}
	if deleted := p.s.DeletionTimestamp; deleted != nil {
		return p.release(ctx, box, deleted.Time)
	}
	if at := p.s.Spec.ShutdownTime; at != nil && !at.After(time.Now()) {
		return p.expire(ctx, box, at.Time)
	} else if at != nil {
		p.againAfter(time.Until(at.Time))
	}
	if box != nil {
		return p.steer(ctx, box)
	}

	if backend.SandboxID(p.s) != "" {
		p.supervisors.Stop(p.key)
		p.Events.Warn(p.s, "SandboxLost", "its sandbox has been deleted in Kiln")
	}
	p.absent(agents.SandboxReasonPodAbsent)
	switch {
	case p.s.Spec.OperatingMode == agents.SandboxOperatingModeSuspended:
		p.suspended()
	case p.isFinal():
		p.stayFinished()
	default:
		return p.create(ctx)
	}
	return nil
}

// find returns nil only if Kiln says that the recorded sandbox is gone. A node that does not answer gives an error.
func (p *pass) find(ctx context.Context) (*api.Sandbox, error) {
	id := backend.SandboxID(p.s)
	if id == "" {
		return nil, nil
	}
	box, err := p.kiln.GetSandbox(ctx, id)
	if api.CodeOf(err) == api.CodeSandboxNotFound {
		box, err = p.search(ctx, id)
	}
	if backend.Ignore(err, api.CodeTenantNotFound) != nil {
		return nil, &unknownError{err}
	} else if box == nil {
		return nil, nil
	}
	// A status may have been copied from another cluster, as by the restore of a backup.
	if uid, labelled := box.Labels[backend.UIDLabel]; labelled && uid != string(p.s.UID) {
		return nil, nil
	}
	p.followers.follow(p.s.Namespace)
	return box, nil
}

// search makes sure that a sandbox which is not found is gone. Its node may have died before the
// store heard of it. Or the status may be from a time when the controller was given another fleet.
func (p *pass) search(ctx context.Context, id string) (*api.Sandbox, error) {
	history, err := p.kiln.History(ctx, id)
	if backend.Ignore(err, api.CodeSandboxNotFound) != nil || err == nil && history.Deletion() != nil {
		return nil, err
	}
	list, err := p.kiln.ListSandboxes(ctx, api.ListOptions{Labels: map[string]string{backend.UIDLabel: string(p.s.UID)}})
	if err != nil {
		return nil, err
	}
	for _, box := range list.Sandboxes {
		if p.Backend.Made(&box) {
			backend.SetSandboxID(p.s, box.ID)
			return &box, nil
		}
	}
	if node := p.s.Status.NodeName; slices.Contains(list.Unanswered, node) {
		return nil, api.Errorf(api.CodeNodeUnreachable, "its node, %s, does not answer", node)
	}
	return nil, nil
}

// isFinal reports that the command has ended, and is not to run again.
func (p *pass) isFinal() bool {
	finished := p.Get(agents.SandboxConditionFinished)
	return finished.Status == metav1.ConditionTrue &&
		(finished.Reason == agents.SandboxReasonPodSucceeded || p.s.Spec.FailedPodPolicy != agents.FailedPodPolicyRecreate)
}

// steer takes a sandbox that exists towards its spec.
func (p *pass) steer(ctx context.Context, box *api.Sandbox) (err error) {
	if box.State == api.StateUnavailable {
		return &unknownError{api.Errorf(api.CodeSandboxUnavailable, "its node, %s, is out of touch", box.Node)}
	}
	if err := p.apply(ctx, box); err != nil {
		return err
	}
	suspend := p.s.Spec.OperatingMode == agents.SandboxOperatingModeSuspended
	if suspend || p.isFinal() || box.State != api.StateRunning {
		p.supervisors.Stop(p.key)
	}
	switch {
	case suspend || p.isFinal():
		if box.State == api.StateRunning {
			if suspend {
				p.suspending()
			}
			if _, err := p.kiln.Pause(ctx, box.ID, api.PauseRequest{}); err != nil {
				return err
			}
		}
		if suspend {
			p.suspended()
		} else {
			p.stayFinished()
		}
		return nil
	case box.State == api.StatePaused && box.Pressure != nil:
		p.notReady(agents.SandboxReasonDependenciesNotReady, "its node has paused it for lack of "+string(box.Pressure.Cause))
		return nil
	case box.State == api.StatePaused:
		box, err = p.kiln.Resume(ctx, box.ID, api.ResumeRequest{})
	case box.State == api.StateFailed && p.workload.Restart == corev1.RestartPolicyNever:
		return p.ended(ctx, box, true, "its VM has failed: "+box.Failure.Reason)
	case box.State == api.StateFailed:
		if !p.mayRevive("its VM has failed: " + box.Failure.Reason) {
			return nil
		}
		box, err = p.kiln.Resume(ctx, box.ID, api.ResumeRequest{Boot: true})
	}
	if err != nil {
		return err
	}
	state := p.supervisors.Supervise(p.key, p.task(box), p.commandState())
	if state.Ended {
		return p.ended(ctx, box, state.Failed, state.Message)
	}
	p.running(box, state)
	return nil
}

// mayRevive reports whether a sandbox that has failed may be started again now.
func (p *pass) mayRevive(why string) bool {
	p.notReady(agents.SandboxReasonDependenciesNotReady, why)
	uid, now := string(p.s.UID), time.Now()
	if p.revivals.IsInBackOffSinceUpdate(uid, now) {
		p.againAfter(5 * time.Second)
		return false
	}
	p.revivals.Next(uid, now)
	p.Events.Warn(p.s, "Restarting", why)
	return true
}

// ended records the end of the command, or replaces the sandbox. One that has finished is paused
// by the next pass, and so gives back its memory.
func (p *pass) ended(ctx context.Context, box *api.Sandbox, failed bool, message string) error {
	if !failed || p.s.Spec.FailedPodPolicy != agents.FailedPodPolicyRecreate {
		p.finished(failed, message)
		return nil
	} else if !p.mayRevive(message) {
		return nil
	}
	return p.remove(ctx, box, agents.SandboxReasonPodAbsent)
}

func (p *pass) task(box *api.Sandbox) supervisor.Task {
	// The supervisor outlives this pass, which goes on changing its Sandbox.
	s := &agents.Sandbox{ObjectMeta: *p.s.ObjectMeta.DeepCopy()}
	return supervisor.Task{
		Kiln: p.kiln, Sandbox: box.ID, Workload: p.workload,
		Changed: func() { p.wake(p.key) },
		Warn:    func(reason, message string) { p.Events.Warn(s, reason, message) },
		Argv: func(ctx context.Context) ([]string, error) {
			template, err := p.kiln.GetTemplate(ctx, box.BuildID)
			if err != nil {
				return nil, err
			}
			v, err := p.Variables.Resolve(ctx, s, p.workload)
			if err != nil {
				return nil, err
			}
			return p.workload.Argv(template.Config, v.Env)
		},
	}
}

// unknownError means that nothing can be said of a sandbox.
type unknownError struct{ error }

func (e *unknownError) Unwrap() error { return e.error }
