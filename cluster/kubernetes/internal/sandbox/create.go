package sandbox

import (
	"context"
	"fmt"

	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/bake"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/supervisor"
)

// create makes the sandbox. A command that is not in its template starts only in a later pass, once
// the status names the sandbox, so it cannot run in one that is then deleted as a stray.
func (p *pass) create(ctx context.Context) error {
	if p.invalid != nil {
		return p.invalid
	}
	egress, err := p.egress(ctx)
	if err != nil {
		return err
	}
	w := p.workload
	request := api.CreateRequest{
		IdempotencyKey: "kubernetes/" + string(p.s.UID), NoWait: true, Placement: api.Placement{Labels: w.NodeLabels},
		Lifecycle: api.Lifecycle{SleepAfterSeconds: w.SleepAfterSeconds, RetentionSeconds: api.KeepForever}, Access: api.Access{Egress: egress},
	}
	recipe := bake.Recipe{Namespace: p.s.Namespace, Workload: w, Egress: egress}
	recipe.Started = w.From == nil && w.Bakeable() && p.s.Labels[agents.SandboxLaunchTypeLabel] == agents.SandboxLaunchTypeWarm
	var parent string
	if w.From != nil {
		if parent, err = p.source(ctx); err != nil {
			return err
		}
		request.Checkpoint, request.Size = &api.CheckpointRef{Sandbox: parent, Checkpoint: w.From.Checkpoint}, w.Size
	} else if request.Template, err = p.template(recipe); err != nil {
		return err
	}
	request.Labels = p.labels(nil, parent, w.Fixed())
	if !recipe.Started {
		v, err := p.Variables.Resolve(ctx, p.s, w)
		if err != nil {
			return err
		}
		request.Env, request.Secrets = v.Env, v.Bindings()
	}
	if request.Volumes, err = p.createVolumes(ctx); err != nil {
		return err
	}

	p.followers.follow(p.s.Namespace)
	box, err := p.kiln.CreateSandbox(ctx, request)
	switch api.CodeOf(err) {
	case api.CodeTemplateNotFound, api.CodeTenantNotFound:
		p.Templates.Forget(p.s.Namespace)
	case api.CodeCheckpointNotFound:
		return report.Waiting("%v", err)
	case api.CodeIdempotencyMismatch:
		return report.Waiting("a sandbox that was made for an earlier spec is about to be adopted")
	}
	if err != nil {
		return err
	}
	backend.SetSandboxID(p.s, box.ID)
	var command supervisor.State
	if recipe.Started {
		task := p.task(box)
		task.Baked = true
		command = p.supervisors.Supervise(p.key, task, supervisor.State{Started: true, Ready: w.Readiness == nil && w.Startup == nil})
		p.checkpoint(ctx, box)
	}
	p.running(box, command)
	return nil
}

func (p *pass) template(recipe bake.Recipe) (name string, _ error) {
	template, err := p.Templates.Get(recipe, func() { p.wake(p.key) })
	if err != nil {
		return "", err
	}
	_, err = recipe.Argv(template.Config, nil)
	return template.Name, err
}

// source returns the id of the sandbox whose checkpoint this one starts from.
func (p *pass) source(ctx context.Context) (string, error) {
	var from agents.Sandbox
	name := p.workload.From.Sandbox
	if err := p.cluster.Get(ctx, client.ObjectKey{Namespace: p.s.Namespace, Name: name}, &from); err != nil || backend.SandboxID(&from) == "" {
		return "", report.Waiting("the Sandbox %s, whose checkpoint it starts from, is not there", name)
	}
	theirs := p.newPass(&from).workload
	if len(theirs.Volumes) > 0 {
		return "", report.Invalid("the Sandbox %s has volumes, so no other can start from its checkpoint", name)
	} else if w := p.workload; theirs.Image != w.Image || theirs.User != w.User || theirs.Workdir != w.Workdir {
		return "", report.Invalid("a checkpoint has the image, the user and the working folder of its Sandbox; give this one those of %s", name)
	}
	return backend.SandboxID(&from), nil
}

func (p *pass) createVolumes(ctx context.Context) (mounts []api.Mount, _ error) {
	for _, v := range p.workload.Volumes {
		name := p.Backend.VolumeName(p.s.UID, v.Name)
		if _, err := p.kiln.CreateVolume(ctx, api.VolumeRequest{Name: name, SizeBytes: v.SizeBytes}); backend.Ignore(err, api.CodeAlreadyExists) != nil {
			return nil, fmt.Errorf("the volume %s: %w", v.Name, err)
		}
		mounts = append(mounts, api.Mount{Volume: name, Path: v.Path, ReadOnly: v.ReadOnly})
	}
	return mounts, nil
}
