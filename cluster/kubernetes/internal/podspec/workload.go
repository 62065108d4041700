// Package podspec reads a Pod's spec as what Kiln must run, and refuses the rest. It calls nothing.
//
// Each reader clears the fields that it honours in a copy of the spec. Whatever is left is
// refused by name, so a field that Kubernetes adds cannot be ignored by mistake.
package podspec

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"

	"github.com/kilnvm/kiln/api"
)

// A Workload is a Pod in Kiln's terms.
type Workload struct {
	Image       string
	PullSecrets []string
	// User and Workdir are empty for the image's own.
	User, Workdir string
	Size          api.Size

	Command, Args []string
	Env           []corev1.EnvVar
	EnvFrom       []corev1.EnvFromSource
	Restart       corev1.RestartPolicy
	// Grace is how long the command has to end, after SIGTERM.
	Grace time.Duration
	// Each probe may be nil. Its ports are numbers, and its defaults are filled in.
	Startup, Readiness, Liveness *corev1.Probe

	Volumes            []Volume
	Labels, NodeLabels map[string]string
	Annotations
}

// Read translates a blueprint. The annotations are those of the resource that has it, which win over
// its Pod's. With an error it still returns all that it could read.
func Read(blueprint *agents.SandboxBlueprint, annotations map[string]string) (*Workload, error) {
	r := &reader{}
	blueprint = blueprint.DeepCopy()
	pod, podPath := &blueprint.PodTemplate.Spec, field.NewPath("spec", "podTemplate", "spec")
	if len(pod.Containers) != 1 {
		r.refuse(podPath.Child("containers"), "a sandbox has exactly one container")
	}
	c, path := &append(take(&pod.Containers), corev1.Container{})[0], podPath.Child("containers").Index(0)

	w := &Workload{
		Image: take(&c.Image), Workdir: take(&c.WorkingDir), Command: take(&c.Command), Args: take(&c.Args),
		Restart:    cmp.Or(take(&pod.RestartPolicy), corev1.RestartPolicyAlways),
		Grace:      time.Duration(min(ptr.Deref(take(&pod.TerminationGracePeriodSeconds), corev1.DefaultTerminationGracePeriodSeconds), 1<<31)) * time.Second,
		Labels:     blueprint.PodTemplate.ObjectMeta.Labels,
		NodeLabels: take(&pod.NodeSelector),
	}
	c.Name = ""
	if w.Image == "" {
		r.refuse(path.Child("image"), "it is missing")
	}
	if !slices.Contains([]corev1.RestartPolicy{corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever}, w.Restart) {
		r.refuse(podPath.Child("restartPolicy"), "write Always, OnFailure or Never")
	}
	for _, secret := range take(&pod.ImagePullSecrets) {
		w.PullSecrets = append(w.PullSecrets, secret.Name)
	}
	if policy := take(&c.ImagePullPolicy); policy != "" && policy != corev1.PullIfNotPresent {
		r.refuse(path.Child("imagePullPolicy"), "an image is pulled once, for its bake; to change it, name another tag or digest")
	}
	if ptr.Deref(blueprint.Service, false) {
		r.refuse(field.NewPath("spec", "service"), "a sandbox has no address in the cluster; reach it through the router")
	}
	w.User = r.user(pod, c, path)
	w.Size = r.size(&c.Resources, path.Child("resources"))
	w.Env, w.EnvFrom = r.variables(c, path)
	w.Startup, w.Readiness, w.Liveness = r.probes(c, path)
	w.Volumes = r.volumes(blueprint, c, podPath, path)
	w.Annotations = r.annotations(blueprint.PodTemplate.ObjectMeta.Annotations, annotations)
	if w.From != nil && len(w.Volumes) > 0 {
		r.refuse(path.Child("volumeMounts"), "a sandbox that starts from a checkpoint can have no volumes")
	}

	// These ask for what every sandbox has.
	allow(&pod.AutomountServiceAccountToken, false)
	allow(&pod.EnableServiceLinks, false)
	allow(&pod.OS, corev1.PodOS{Name: corev1.Linux})
	if pod.DNSPolicy == corev1.DNSDefault {
		pod.DNSPolicy = ""
	}
	r.refuseRest(podPath, pod)
	r.refuseRest(path, c)
	return w, r.err()
}

// Bakeable reports that the command can start once, in the template, for all sandboxes: it is
// a server, and needs nothing that only a sandbox has.
func (w *Workload) Bakeable() bool {
	return w.Restart == corev1.RestartPolicyAlways && len(w.Volumes) == 0 && len(w.EnvFrom) == 0 &&
		!slices.ContainsFunc(w.Env, func(v corev1.EnvVar) bool { return v.ValueFrom != nil })
}

// Fixed is a digest of all that a sandbox keeps for life.
func (w *Workload) Fixed() string {
	fixed := *w
	fixed.Size, fixed.Labels, fixed.PullSecrets, fixed.Grace, fixed.Annotations = api.Size{}, nil, nil, 0, Annotations{}
	return Digest(fixed)
}

// Digest names values in 20 hexadecimal digits.
func Digest(values ...any) string {
	text, _ := json.Marshal(values)
	return fmt.Sprintf("%.10x", sha256.Sum256(text))
}
