package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/netpolicy"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

const (
	// fixedLabel has the digest of what the sandbox was made from.
	fixedLabel = podspec.Prefix + "spec"
	// ownLabel lists the labels that came from the Pod's, so that others' are left alone.
	ownLabel = podspec.Prefix + "labels"
)

// labels returns those that a sandbox should have, given those that it has.
func (p *pass) labels(present map[string]string, parent, fixed string) map[string]string {
	labels := map[string]string{}
	maps.Copy(labels, present)
	for key := range strings.FieldsSeq(present[ownLabel]) {
		delete(labels, key)
	}
	maps.Copy(labels, p.workload.Labels)
	maps.Copy(labels, map[string]string{
		backend.ClusterLabel: p.Backend.Cluster, backend.NameLabel: p.s.Name, backend.UIDLabel: string(p.s.UID), backend.ParentLabel: parent,
		fixedLabel: fixed, ownLabel: strings.Join(slices.Sorted(maps.Keys(p.workload.Labels)), " "),
	})
	return labels
}

// egress returns nil if the policy is not the controller's, or its template is gone.
func (p *pass) egress(ctx context.Context) (*api.EgressPolicy, error) {
	name := TemplateName(p.s)
	if name == "" {
		return nil, nil
	}
	var template extensions.SandboxTemplate
	if err := p.cluster.Get(ctx, client.ObjectKey{Namespace: p.s.Namespace, Name: name}, &template); err != nil {
		return nil, report.Waiting("its network policy is not known: %v", err)
	}
	return netpolicy.Read(&template, p.Backend.Home)
}

// apply changes what can be changed in a sandbox that exists. What cannot is reported by a
// condition, and is no error: the sandbox must still be suspended and resumed.
func (p *pass) apply(ctx context.Context, box *api.Sandbox) error {
	var unapplied []error
	update := func(request api.UpdateRequest) (refused bool, _ error) {
		request.IfRevision = box.Revision
		updated, err := p.kiln.UpdateSandbox(ctx, box.ID, request)
		if err == nil {
			*box = *updated
		} else if api.CodeOf(err) != api.CodeRevisionMismatch && api.RetryOf(err) == api.RetryNever || report.IsUnschedulable(err) {
			unapplied = append(unapplied, err)
			return true, nil
		}
		return false, err
	}

	egress, err := p.egress(ctx)
	if egress != nil {
		unapplied = append(unapplied, err)
	}
	// The old policy may be wider than one that is refused.
	for _, policy := range []*api.EgressPolicy{egress, {Mode: api.EgressClosed}} {
		if policy == nil || reflect.DeepEqual(policy, box.Egress) {
			break
		} else if refused, err := update(api.UpdateRequest{Access: api.Access{Egress: policy}}); err != nil {
			return err
		} else if !refused {
			break
		}
	}

	w := p.workload
	if unapplied = append(unapplied, p.invalid); p.invalid == nil {
		var changes []api.UpdateRequest
		labels := p.labels(box.Labels, box.Parent, cmp.Or(box.Labels[fixedLabel], w.Fixed()))
		if !maps.Equal(labels, box.Labels) || w.SleepAfterSeconds != box.SleepAfterSeconds {
			changes = append(changes, api.UpdateRequest{Labels: labels, SleepAfterSeconds: &w.SleepAfterSeconds})
		}
		if w.Size != box.Size && box.State != api.StateFailed {
			changes = append(changes, api.UpdateRequest{Size: w.Size})
		}
		for _, change := range changes {
			if _, err := update(change); err != nil {
				return err
			}
		}
		if labels[fixedLabel] != w.Fixed() {
			unapplied = append(unapplied, errors.New("a sandbox keeps its container through a suspend; to change more than its resources, make a new Sandbox"))
		}
		p.checkpoint(ctx, box)
	}
	p.applied(errors.Join(unapplied...))
	return nil
}

// checkpoint takes the one that is asked for, once. Names are unique within a sandbox.
func (p *pass) checkpoint(ctx context.Context, box *api.Sandbox) {
	name := p.workload.Checkpoint
	if name == "" {
		p.Remove(conditionCheckpointed)
		return
	} else if p.Holds(conditionCheckpointed) && p.Get(conditionCheckpointed).Message == name {
		return
	}
	_, err := p.kiln.CreateCheckpoint(ctx, box.ID, api.CheckpointRequest{Name: name})
	if backend.Ignore(err, api.CodeAlreadyExists) == nil {
		p.Set(conditionCheckpointed, metav1.ConditionTrue, "CheckpointTaken", name)
		return
	}
	p.Set(conditionCheckpointed, metav1.ConditionFalse, report.Reason(err), err.Error())
	p.againAfter(retryRefused)
}
