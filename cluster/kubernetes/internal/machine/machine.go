// Package machine has `kubectl drain` move sandboxes off a machine whose Kiln node is a DaemonSet's Pod.
//
// A drain passes such Pods over, and would return with the sandboxes still there. So each machine has a
// guard: a Pod that does nothing, and that a disruption budget keeps from being evicted. When the machine
// is cordoned, the controller drains its Kiln node, and only then deletes the guard.
package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

const (
	// machineLabel is the label of a Kiln node that names its machine.
	machineLabel = "machine"
	// drainedAnnotation marks a guard whose node the controller has cordoned.
	drainedAnnotation = podspec.Prefix + "drained"
	// A node that has been down for this long is not merely being replaced, and holds up no drain.
	givenUp = 5 * time.Minute
)

type reconciler struct {
	backend *backend.Backend
	events  report.Events
	cluster client.Client
	// live reads Pods, which are not cached.
	live client.Reader
	// template names the PodTemplate of the guards.
	template client.ObjectKey
	life     context.Context
	drains   map[string]*drain // by Kiln's node
}

// A drain has its error once done is closed.
type drain struct {
	done   chan struct{}
	cancel func()
	err    error
}

// Setup adds the controller of machines. Their guards are made from the named PodTemplate, and go with it.
func Setup(life context.Context, m manager.Manager, b *backend.Backend, events report.Events, template string) error {
	r := &reconciler{b, events, m.GetClient(), m.GetAPIReader(), client.ObjectKey{Namespace: b.Home, Name: template}, life, map[string]*drain{}}
	all := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []reconcile.Request { return []reconcile.Request{{}} })
	cordoned := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return e.ObjectOld.(*corev1.Node).Spec.Unschedulable != e.ObjectNew.(*corev1.Node).Spec.Unschedulable
	}}
	return builder.ControllerManagedBy(m).Named("machines").WithOptions(backend.Options(1)).
		Watches(&corev1.Node{}, all, builder.WithPredicates(cordoned)).
		Complete(r)
}

func (r *reconciler) Reconcile(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
	var template corev1.PodTemplate
	var pods corev1.PodList
	fleet, err := r.backend.Operator.Cluster(ctx)
	if err = cmp.Or(err, r.live.Get(ctx, r.template, &template)); err == nil {
		err = r.live.List(ctx, &pods, client.InNamespace(template.Namespace), client.MatchingLabels(template.Template.Labels))
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	guards := map[string]*corev1.Pod{}
	for _, pod := range pods.Items {
		if metav1.IsControlledBy(&pod, &template) {
			guards[pod.Spec.NodeName] = &pod
		}
	}
	var failures []error
	needed := map[string]bool{}
	for _, node := range fleet.Nodes {
		var machine corev1.Node
		name := node.Labels[machineLabel]
		if node.State == api.NodeDown && time.Since(node.DownSince) > givenUp || r.cluster.Get(ctx, client.ObjectKey{Name: name}, &machine) != nil {
			continue
		}
		if machine.Spec.Unschedulable {
			done, err := r.empty(ctx, node, guards[name])
			needed[name], failures = needed[name] || !done, append(failures, err)
		} else {
			needed[name], failures = true, append(failures, r.guard(ctx, node, guards[name], &template))
		}
	}
	for name, guard := range guards {
		// It has nothing to finish, and its machine may have no kubelet left to say so.
		if !needed[name] || guard.Status.Phase == corev1.PodFailed || guard.Status.Phase == corev1.PodSucceeded {
			failures = append(failures, client.IgnoreNotFound(r.cluster.Delete(ctx, guard, client.GracePeriodSeconds(0))))
		}
	}
	if err := errors.Join(failures...); err != nil {
		return reconcile.Result{}, err
	} else if len(r.drains) > 0 {
		return reconcile.Result{RequeueAfter: time.Second}, nil
	}
	return reconcile.Result{RequeueAfter: 15 * time.Second}, nil // no event tells of a new node
}

// empty drains a node, and reports whether that has been done.
func (r *reconciler) empty(ctx context.Context, node api.ClusterNode, guard *corev1.Pod) (done bool, _ error) {
	if d := r.drains[node.ID]; d != nil {
		select {
		case <-d.done:
			if delete(r.drains, node.ID); d.err != nil && guard != nil {
				r.events.Warn(guard, "DrainFailed", d.err.Error())
			}
			return d.err == nil, d.err
		default:
			return false, nil
		}
	} else if guard == nil && node.State != api.NodeReady {
		return true, nil
	}
	if guard != nil && !metav1.HasAnnotation(guard.ObjectMeta, drainedAnnotation) {
		unmarked := client.MergeFrom(guard.DeepCopy())
		metav1.SetMetaDataAnnotation(&guard.ObjectMeta, drainedAnnotation, "")
		if err := r.cluster.Patch(ctx, guard, unmarked); err != nil {
			return false, err
		}
	}
	draining, cancel := context.WithCancel(r.life)
	d := &drain{done: make(chan struct{}), cancel: cancel}
	r.drains[node.ID] = d
	go func() {
		defer close(d.done)
		defer cancel()
		d.err = r.backend.Operator.Drain(draining, node.ID, nil)
	}()
	return false, nil
}

// guard puts a machine back to work. A cordon that an operator has made in Kiln itself stays.
func (r *reconciler) guard(ctx context.Context, node api.ClusterNode, guard *corev1.Pod, template *corev1.PodTemplate) error {
	if d := r.drains[node.ID]; d != nil {
		d.cancel()
		<-d.done
		delete(r.drains, node.ID)
	}
	if guard != nil && !metav1.HasAnnotation(guard.ObjectMeta, drainedAnnotation) {
		return nil
	} else if err := r.backend.Operator.Uncordon(ctx, node.ID); err != nil {
		return fmt.Errorf("uncordon %s: %w", node.ID, err)
	} else if guard != nil {
		marked := client.MergeFrom(guard.DeepCopy())
		delete(guard.Annotations, drainedAnnotation)
		return r.cluster.Patch(ctx, guard, marked)
	}
	name := node.Labels[machineLabel]
	guard = &corev1.Pod{ObjectMeta: *template.Template.ObjectMeta.DeepCopy(), Spec: *template.Template.Spec.DeepCopy()}
	guard.Namespace, guard.Name, guard.Spec.NodeName = template.Namespace, template.Name+"-"+podspec.Digest(name)[:10], name
	guard.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "PodTemplate", Name: template.Name, UID: template.UID, Controller: new(true)}}
	return client.IgnoreAlreadyExists(r.cluster.Create(ctx, guard))
}
