// Package claim gives each SandboxClaim a Sandbox of its name. It never calls Kiln: a warm pool's
// guests are no resources, so there is none to adopt, and the Sandbox's own create takes one.
package claim

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

var readySeconds = promauto.With(metrics.Registry).NewHistogramVec(prometheus.HistogramOpts{
	Name: "kiln_controller_claim_ready_seconds", Help: "From when the controller made a claim's Sandbox until the claim was ready.",
	Buckets: prometheus.ExponentialBuckets(0.005, 2, 16),
}, []string{"launch_type"})

const ready, finished = agents.SandboxConditionReady, agents.SandboxConditionFinished

type reconciler struct {
	cluster      client.Client
	live         client.Reader
	events       report.Events
	labelDomains []string
	waiting      stopwatches
}

// Setup adds the controller of claims, which may give their Pods labels of the given domains.
func Setup(m manager.Manager, events report.Events, labelDomains []string) error {
	r := &reconciler{cluster: m.GetClient(), live: m.GetAPIReader(), events: events, labelDomains: labelDomains}
	unmet, changed := handler.EnqueueRequestsFromMapFunc(r.unmet), builder.WithPredicates(predicate.GenerationChangedPredicate{})
	return builder.ControllerManagedBy(m).For(&extensions.SandboxClaim{}).Owns(&agents.Sandbox{}).WithOptions(backend.Options(64)).
		Watches(&extensions.SandboxWarmPool{}, unmet, changed).Watches(&extensions.SandboxTemplate{}, unmet, changed).
		Complete(r)
}

// unmet lists the claims with no Sandbox, which a pool or a template may have held up.
func (r *reconciler) unmet(ctx context.Context, changed client.Object) (requests []reconcile.Request) {
	var list extensions.SandboxClaimList
	_ = r.cluster.List(ctx, &list, client.InNamespace(changed.GetNamespace()), client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		if c := &list.Items[i]; c.Status.SandboxStatus.Name == "" {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(c)})
		}
	}
	return requests
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	c := &extensions.SandboxClaim{}
	if err := r.cluster.Get(ctx, request.NamespacedName, c); err != nil || c.DeletionTimestamp != nil {
		r.waiting.stop(request.NamespacedName)
		return result, client.IgnoreNotFound(err) // the garbage collector deletes its Sandbox
	}
	s := &agents.Sandbox{}
	if err := r.cluster.Get(ctx, request.NamespacedName, s); errors.IsNotFound(err) {
		s = nil
	} else if err != nil {
		return result, err
	}
	before, conditions := c.Status.DeepCopy(), report.Conditions{List: &c.Status.Conditions, Generation: c.Generation}
	var err error
	if at := expiry(c, conditions); !at.IsZero() && !at.After(time.Now()) {
		err = r.expire(ctx, c, s, conditions)
	} else {
		if !at.IsZero() {
			result.RequeueAfter = max(time.Until(at), time.Millisecond)
		}
		err = r.meet(ctx, c, s, conditions)
	}
	if err != nil {
		reason := report.Reason(err)
		if conditions.Get(ready).Reason != reason {
			r.events.Warn(c, reason, err.Error())
		}
		if conditions.Set(ready, metav1.ConditionFalse, reason, err.Error()); reason != agents.SandboxReasonReconcilerError {
			err = nil
		}
	}
	if !equality.Semantic.DeepEqual(before, &c.Status) {
		if err := r.cluster.Status().Update(ctx, c); err != nil {
			return reconcile.Result{}, ignoreStale(err)
		}
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	if s != nil && conditions.Holds(ready) {
		if took, timed := r.waiting.stop(request.NamespacedName); timed {
			readySeconds.WithLabelValues(s.Labels[agents.SandboxLaunchTypeLabel]).Observe(took.Seconds())
		}
	}
	return result, nil
}

// meet makes the claim's Sandbox, or else passes on how that stands.
func (r *reconciler) meet(ctx context.Context, c *extensions.SandboxClaim, s *agents.Sandbox, conditions report.Conditions) error {
	if s == nil {
		if c.Status.SandboxStatus.Name != "" {
			c.Status.SandboxStatus = extensions.SandboxStatus{}
			conditions.Set(ready, metav1.ConditionFalse, "SandboxMissing", "its Sandbox has been deleted")
		}
		template, err := r.template(ctx, c)
		if err == nil {
			s, err = r.sandboxFor(c, template)
		}
		if err != nil {
			return err
		}
		r.waiting.start(client.ObjectKeyFromObject(c))
		if err = r.cluster.Create(ctx, s); errors.IsInvalid(err) {
			return report.Invalid("%v", err)
		}
		return client.IgnoreAlreadyExists(err)
	} else if !metav1.IsControlledBy(s, c) {
		return report.Problemf(agents.SandboxReasonReconcilerError, "a Sandbox of its name exists, and is not this claim's")
	}
	if err := r.updateMetadata(ctx, c, s); err != nil {
		return err
	}
	theirs := report.Conditions{List: &s.Status.Conditions}
	if theirs.Get(ready).Type == "" {
		return nil // a write now would only say that the next is coming
	}
	c.Status.SandboxStatus.Name = s.Name
	for _, kind := range []agents.ConditionType{ready, finished} {
		if condition := theirs.Get(kind); condition.Type != "" {
			conditions.Set(kind, condition.Status, condition.Reason, condition.Message)
		} else if conditions.Holds(kind) {
			conditions.Set(kind, metav1.ConditionFalse, agents.SandboxReasonNotFinished, "")
		}
	}
	return nil
}

func (r *reconciler) template(ctx context.Context, c *extensions.SandboxClaim) (*extensions.SandboxTemplate, error) {
	pool, template := &extensions.SandboxWarmPool{}, &extensions.SandboxTemplate{}
	// Clients give up at these reasons, so a cache that is behind must not cause one.
	get := func(name string, into client.Object, reason string) error {
		err := backend.Find(ctx, r.cluster, r.live, client.ObjectKey{Namespace: c.Namespace, Name: name}, into)
		if errors.IsNotFound(err) {
			return report.Problemf(reason, "%v", err)
		}
		return err
	}
	if err := get(c.Spec.WarmPoolRef.Name, pool, "WarmPoolNotFound"); err != nil {
		return nil, err
	}
	return template, get(pool.Spec.TemplateRef.Name, template, "TemplateNotFound")
}

// expiry is zero for a claim that does not expire.
func expiry(c *extensions.SandboxClaim, conditions report.Conditions) (at time.Time) {
	l := c.Spec.Lifecycle
	if l != nil && l.ShutdownTime != nil {
		at = l.ShutdownTime.Time
	}
	if l != nil && l.TTLSecondsAfterFinished != nil && conditions.Holds(finished) {
		after := conditions.Get(finished).LastTransitionTime.Add(time.Duration(*l.TTLSecondsAfterFinished) * time.Second)
		if at.IsZero() || after.Before(at) {
			at = after
		}
	}
	return at
}

func (r *reconciler) expire(ctx context.Context, c *extensions.SandboxClaim, s *agents.Sandbox, conditions report.Conditions) error {
	if conditions.Get(ready).Reason != extensions.ClaimExpiredReason {
		// This write fails if the claim has just been given more time, so nothing is deleted before it.
		r.events.Tell(c, extensions.ClaimExpiredReason, "its time is over")
		c.Status.SandboxStatus = extensions.SandboxStatus{}
		conditions.Set(ready, metav1.ConditionFalse, extensions.ClaimExpiredReason, "")
		return nil
	}
	conditions.Set(ready, metav1.ConditionFalse, extensions.ClaimExpiredReason, "")
	unchanged := client.Preconditions{UID: &c.UID, ResourceVersion: &c.ResourceVersion}
	switch policy := c.Spec.Lifecycle.ShutdownPolicy; {
	case policy == extensions.ShutdownPolicyDelete:
		return ignoreStale(r.cluster.Delete(ctx, c, unchanged))
	case policy == extensions.ShutdownPolicyDeleteForeground:
		return ignoreStale(r.cluster.Delete(ctx, c, unchanged, client.PropagationPolicy(metav1.DeletePropagationForeground)))
	case s != nil && metav1.IsControlledBy(s, c) && s.DeletionTimestamp == nil:
		return ignoreStale(r.cluster.Delete(ctx, s, client.Preconditions{UID: &s.UID}))
	}
	return nil
}

// ignoreStale drops the error of a write from a stale copy. The newer one brings a pass of its own.
func ignoreStale(err error) error {
	if errors.IsConflict(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}
