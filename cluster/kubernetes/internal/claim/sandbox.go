package claim

import (
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sandbox"
)

// sandboxFor is a template's blueprint with a claim's additions, as far as the template allows them.
func (r *reconciler) sandboxFor(c *extensions.SandboxClaim, t *extensions.SandboxTemplate) (s *agents.Sandbox, err error) {
	launch := agents.SandboxLaunchTypeWarm
	if len(c.Spec.Env) > 0 || len(c.Spec.VolumeClaimTemplates) > 0 {
		launch = agents.SandboxLaunchTypeCold
	}
	s = &agents.Sandbox{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: c.Namespace, Name: c.Name, Finalizers: []string{sandbox.Finalizer},
			Labels:          map[string]string{extensions.SandboxIDLabel: string(c.UID), agents.SandboxLaunchTypeLabel: launch},
			Annotations:     map[string]string{agents.SandboxTemplateRefAnnotation: t.Name},
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(c, extensions.GroupVersion.WithKind("SandboxClaim"))},
		},
		Spec: agents.SandboxSpec{SandboxBlueprint: t.Spec.SandboxBlueprint},
	}
	if s.Spec.PodTemplate.ObjectMeta, err = r.metadata(c, t); err != nil {
		return nil, err
	}
	if err := addVariables(s.Spec.PodTemplate.Spec.Containers, c.Spec.Env, t.Spec.EnvVarsInjectionPolicy); err != nil {
		return nil, err
	}
	for _, claim := range c.Spec.VolumeClaimTemplates {
		policy := t.Spec.VolumeClaimTemplatesPolicy
		if !add(&s.Spec.VolumeClaimTemplates, claim, func(v agents.PersistentVolumeClaimTemplate) string { return v.Name }, string(policy)) {
			return nil, report.Problemf("VolumeClaimTemplatesError", "the template's volumeClaimTemplatesPolicy, %s, does not let a claim set %s", policy, claim.Name)
		}
	}
	return s, nil
}

func addVariables(containers []corev1.Container, variables []extensions.EnvVar, policy extensions.EnvVarsInjectionPolicy) error {
	const reason = "EnvVarsInjectionRejected"
	for _, v := range variables {
		i := slices.IndexFunc(containers, func(c corev1.Container) bool { return v.ContainerName == "" || c.Name == v.ContainerName })
		if i < 0 {
			return report.Problemf(reason, "the template has no container %q, for the variable %s", v.ContainerName, v.Name)
		}
		if !add(&containers[i].Env, corev1.EnvVar{Name: v.Name, Value: v.Value}, func(v corev1.EnvVar) string { return v.Name }, string(policy)) {
			return report.Problemf(reason, "the template's envVarsInjectionPolicy, %s, does not let a claim set %s", policy, v.Name)
		}
	}
	return nil
}

// add puts an item into a list if the policy lets it. Both policies have the same three values.
func add[T any](list *[]T, item T, name func(T) string, policy string) bool {
	overrides := policy == string(extensions.EnvVarsInjectionPolicyOverrides)
	switch i := slices.IndexFunc(*list, func(other T) bool { return name(other) == name(item) }); {
	case i >= 0 && overrides:
		(*list)[i] = item
	case i < 0 && (overrides || policy == string(extensions.EnvVarsInjectionPolicyAllowed)):
		*list = append(*list, item)
	default:
		return false
	}
	return true
}

// metadata is the Pod's. Kiln's annotations may also stand on the claim itself.
func (r *reconciler) metadata(c *extensions.SandboxClaim, t *extensions.SandboxTemplate) (m agents.PodMetadata, _ error) {
	const reason = "InvalidMetadata"
	extra := c.Spec.AdditionalPodMetadata
	for key, value := range extra.Labels {
		if !within(key, r.labelDomains...) || validation.IsQualifiedName(key) != nil || validation.IsValidLabelValue(value) != nil {
			return m, report.Problemf(reason, "the label %q must be a valid one, of the domains %v", key, r.labelDomains)
		}
	}
	for key := range extra.Annotations {
		if within(key, "kubernetes.io", "k8s.io", "agents.x-k8s.io") && key != "cluster-autoscaler.kubernetes.io/safe-to-evict" || validation.IsQualifiedName(key) != nil {
			return m, report.Problemf(reason, "the annotation %q must be a valid one, and of no system's domain", key)
		}
	}
	ours := maps.Clone(c.Annotations)
	maps.DeleteFunc(ours, func(key, _ string) bool { return !strings.HasPrefix(key, podspec.Prefix) })
	var clash string
	merge := func(layers ...map[string]string) map[string]string {
		merged := map[string]string{}
		for _, layer := range layers {
			for key, value := range layer {
				if old, has := merged[key]; has && old != value {
					clash = max(clash, key)
				}
				merged[key] = value
			}
		}
		return merged
	}
	own := t.Spec.PodTemplate.ObjectMeta
	if m = (agents.PodMetadata{Labels: merge(own.Labels, extra.Labels), Annotations: merge(own.Annotations, extra.Annotations, ours)}); clash != "" {
		return m, report.Problemf(reason, "%s already has another value, which a claim cannot replace", clash)
	}
	return m, nil
}

// within reports whether a key's prefix is one of the domains, or below one.
func within(key string, domains ...string) bool {
	prefix, _, prefixed := strings.Cut(strings.ToLower(key), "/")
	return prefixed && slices.ContainsFunc(domains, func(domain string) bool { return strings.HasSuffix("."+prefix, "."+domain) })
}

// updateMetadata passes on a later change of it. Nothing else of a template reaches a Sandbox that exists.
func (r *reconciler) updateMetadata(ctx context.Context, c *extensions.SandboxClaim, s *agents.Sandbox) error {
	var t extensions.SandboxTemplate
	if err := r.cluster.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: sandbox.TemplateName(s)}, &t); err != nil {
		return client.IgnoreNotFound(err)
	}
	metadata, err := r.metadata(c, &t)
	if err != nil || equality.Semantic.DeepEqual(metadata, s.Spec.PodTemplate.ObjectMeta) {
		return err
	}
	s.Spec.PodTemplate.ObjectMeta = metadata
	return ignoreStale(r.cluster.Update(ctx, s))
}
