package podspec

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/kilnvm/kiln/api"
)

// user reads both security contexts.
func (r *reader) user(pod *corev1.PodSpec, c *corev1.Container, path *field.Path) string {
	outer, inner := cmp.Or(pod.SecurityContext, &corev1.PodSecurityContext{}), cmp.Or(c.SecurityContext, &corev1.SecurityContext{})
	uid, gid := cmp.Or(take(&inner.RunAsUser), take(&outer.RunAsUser)), cmp.Or(take(&inner.RunAsGroup), take(&outer.RunAsGroup))
	nonRoot := cmp.Or(take(&inner.RunAsNonRoot), take(&outer.RunAsNonRoot))
	allow(&inner.Privileged, false)
	allow(&inner.ReadOnlyRootFilesystem, false)
	allow(&inner.AllowPrivilegeEscalation, true)

	path = path.Child("securityContext")
	if ptr.Deref(nonRoot, false) && ptr.Deref(uid, 0) == 0 {
		r.refuse(path.Child("runAsNonRoot"), "it needs a runAsUser other than 0")
	}
	switch {
	case uid != nil && gid != nil:
		allow(&outer.FSGroup, *gid) // a new volume belongs to that user and group
		return fmt.Sprintf("%d:%d", *uid, *gid)
	case uid != nil:
		return fmt.Sprint(*uid)
	case gid != nil:
		r.refuse(path.Child("runAsGroup"), "it needs runAsUser too")
	}
	return ""
}

// size gives a sandbox its limits. A VM cannot burst as a Pod with no limit can, so it then gets
// its request, or a default if that is more.
func (r *reader) size(resources *corev1.ResourceRequirements, path *field.Path) api.Size {
	amount := func(name corev1.ResourceName, usual int64) int64 {
		limit, limited := resources.Limits[name]
		request := resources.Requests[name]
		delete(resources.Limits, name)
		delete(resources.Requests, name)
		if limited {
			return r.quantity(limit, path.Child("limits", string(name)))
		}
		return max(r.quantity(request, path.Child("requests", string(name))), usual)
	}
	roundUp := func(bytes, least int64) int64 { return (max(bytes, least) + 2<<20 - 1) &^ (2<<20 - 1) }
	return api.Size{
		CPUs:        int(max(amount(corev1.ResourceCPU, 1), 1)),
		MemoryBytes: roundUp(amount(corev1.ResourceMemory, 512<<20), 128<<20),
		DiskBytes:   roundUp(amount(corev1.ResourceEphemeralStorage, 8<<30), 64<<20),
	}
}

// quantity rounds up.
func (r *reader) quantity(q resource.Quantity, path *field.Path) int64 {
	if q.Sign() < 0 || q.CmpInt64(1<<50) > 0 {
		r.refuse(path, "it is out of range")
		return 0
	}
	return q.Value()
}

// PodFields are the fields that a variable can refer to, each with its way to the value.
var PodFields = map[string]func(o Named) string{
	"metadata.name":      Named.GetName,
	"metadata.namespace": Named.GetNamespace,
}

// Named is any resource.
type Named interface {
	GetName() string
	GetNamespace() string
}

func (r *reader) variables(c *corev1.Container, path *field.Path) ([]corev1.EnvVar, []corev1.EnvFromSource) {
	for i, v := range c.Env {
		rest, path := ptr.Deref(v.ValueFrom, corev1.EnvVarSource{}), path.Child("env").Index(i).Child("valueFrom")
		rest.SecretKeyRef, rest.ConfigMapKeyRef = nil, nil
		if ref := take(&rest.FieldRef); ref != nil && PodFields[ref.FieldPath] == nil {
			r.refuse(path.Child("fieldRef"), fmt.Sprint("a sandbox has only ", slices.Sorted(maps.Keys(PodFields))))
		}
		r.refuseRest(path, &rest)
	}
	return take(&c.Env), take(&c.EnvFrom)
}

// probes also reads the ports, which serve only to give probes their names.
func (r *reader) probes(c *corev1.Container, path *field.Path) (startup, readiness, liveness *corev1.Probe) {
	named := map[string]int32{}
	for i, port := range take(&c.Ports) {
		named[take(&port.Name)] = port.ContainerPort
		if port.HostPort != 0 || port.HostIP != "" || cmp.Or(port.Protocol, corev1.ProtocolTCP) != corev1.ProtocolTCP {
			r.refuse(path.Child("ports").Index(i), "ports are reached only through the router, and by TCP")
		}
	}
	read := func(p *corev1.Probe, path *field.Path) *corev1.Probe {
		if p == nil {
			return nil
		}
		number := func(port *intstr.IntOrString, host string) {
			if port.Type == intstr.String {
				*port = intstr.FromInt32(named[port.StrVal])
			}
			if port.IntVal < 1 || port.IntVal > 65535 || host != "" {
				r.refuse(path, "it needs one of the container's own ports, and no host")
			}
		}
		switch {
		case p.HTTPGet != nil:
			number(&p.HTTPGet.Port, p.HTTPGet.Host)
			rest := *p.HTTPGet
			rest.Host, rest.Path, rest.Scheme, rest.HTTPHeaders, rest.Port = "", "", "", nil, intstr.FromString("")
			r.refuseRest(path.Child("httpGet"), &rest)
		case p.TCPSocket != nil:
			number(&p.TCPSocket.Port, p.TCPSocket.Host)
		case p.Exec == nil || len(p.Exec.Command) == 0:
			r.refuse(path, "a probe is one of exec, httpGet and tcpSocket")
			return nil
		}
		if p.TerminationGracePeriodSeconds != nil {
			r.refuse(path.Child("terminationGracePeriodSeconds"), "the Pod's own holds")
		}
		p.PeriodSeconds, p.TimeoutSeconds = max(cmp.Or(p.PeriodSeconds, 10), 1), max(p.TimeoutSeconds, 1)
		p.SuccessThreshold, p.FailureThreshold = max(p.SuccessThreshold, 1), max(cmp.Or(p.FailureThreshold, 3), 1)
		return p
	}
	return read(take(&c.StartupProbe), path.Child("startupProbe")), read(take(&c.ReadinessProbe), path.Child("readinessProbe")),
		read(take(&c.LivenessProbe), path.Child("livenessProbe"))
}
