package sandbox

import (
	"context"
	"time"

	"k8s.io/utils/ptr"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// terminate gives a running command its grace, which began at since, and then deletes the
// sandbox. A sleeper is not woken for that.
func (p *pass) terminate(ctx context.Context, box *api.Sandbox, since time.Time, reason string) (gone bool, _ error) {
	left := time.Until(since.Add(p.workload.Grace))
	if box != nil && box.State == api.StateRunning && !box.Asleep && left > 0 && !p.supervisors.Terminate(p.key, p.task(box)) {
		p.againAfter(left)
		return false, nil
	}
	err := p.remove(ctx, box, reason)
	return err == nil, err
}

func (p *pass) remove(ctx context.Context, box *api.Sandbox, reason string) error {
	if box != nil {
		if err := p.kiln.DeleteSandbox(ctx, box.ID); backend.Ignore(err, api.CodeSandboxNotFound) != nil {
			return err
		}
	}
	p.supervisors.Stop(p.key)
	p.absent(reason)
	return nil
}

// release ends all that a deleted Sandbox has.
func (p *pass) release(ctx context.Context, box *api.Sandbox, deleted time.Time) error {
	p.notReady(agents.SandboxReasonPodTerminating, "it is being deleted")
	if gone, err := p.terminate(ctx, box, deleted, agents.SandboxReasonPodAbsent); !gone {
		return err
	}
	for _, v := range p.workload.Volumes {
		err := p.kiln.DeleteVolume(ctx, p.Backend.VolumeName(p.s.UID, v.Name))
		// No volume can have a name that is refused.
		if backend.Ignore(err, api.CodeVolumeNotFound, api.CodeTenantNotFound, api.CodeInvalidRequest) != nil {
			return err
		}
	}
	p.released = true
	return nil
}

// expire ends the sandbox. Its volumes stay for as long as the resource does.
func (p *pass) expire(ctx context.Context, box *api.Sandbox, at time.Time) error {
	p.expired()
	if gone, err := p.terminate(ctx, box, at, agents.SandboxReasonExpired); !gone {
		return err
	}
	if ptr.Deref(p.s.Spec.ShutdownPolicy, agents.ShutdownPolicyRetain) == agents.ShutdownPolicyDelete {
		return client.IgnoreNotFound(p.cluster.Delete(ctx, p.s, client.Preconditions{UID: &p.s.UID, ResourceVersion: &p.s.ResourceVersion}))
	}
	return nil
}
