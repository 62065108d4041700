package podspec

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"

	"github.com/kilnvm/kiln/api"
)

// A Volume is one that the container mounts.
type Volume struct {
	Name, Path string
	SizeBytes  int64
	ReadOnly   bool
}

func (r *reader) volumes(blueprint *agents.SandboxBlueprint, c *corev1.Container, podPath, path *field.Path) (mounted []Volume) {
	sizes := map[string]int64{}
	for i, volume := range take(&blueprint.PodTemplate.Spec.Volumes) {
		path := podPath.Child("volumes").Index(i)
		if sizes[volume.Name] = 0; volume.EmptyDir == nil {
			r.refuse(path, "the volume "+volume.Name+" is not an emptyDir; for one that lasts, use volumeClaimTemplates")
			continue
		}
		if limit := take(&volume.EmptyDir.SizeLimit); limit != nil {
			sizes[volume.Name] = r.quantity(*limit, path.Child("emptyDir", "sizeLimit"))
		}
		r.refuseRest(path.Child("emptyDir"), volume.EmptyDir)
	}
	for i, claim := range blueprint.VolumeClaimTemplates {
		path := field.NewPath("spec", "volumeClaimTemplates").Index(i).Child("spec")
		sizes[claim.Name] = r.quantity(claim.Spec.Resources.Requests[corev1.ResourceStorage], path.Child("resources"))
		delete(claim.Spec.Resources.Requests, corev1.ResourceStorage)
		claim.Spec.AccessModes = nil // one sandbox has it, which every mode allows
		allow(&claim.Spec.VolumeMode, corev1.PersistentVolumeFilesystem)
		r.refuseRest(path, &claim.Spec)
	}
	for i, mount := range take(&c.VolumeMounts) {
		path := path.Child("volumeMounts").Index(i)
		v := Volume{Name: take(&mount.Name), Path: take(&mount.MountPath), ReadOnly: take(&mount.ReadOnly)}
		size, defined := sizes[v.Name]
		if !defined || validation.IsDNS1123Label(v.Name) != nil || slices.ContainsFunc(mounted, func(m Volume) bool { return m.Name == v.Name }) {
			r.refuse(path, "it must name a volume or a claim template, by a DNS label, that no other mount has")
		}
		v.SizeBytes = max(cmp.Or(size, api.DefaultVolumeSize), 16<<20)
		r.refuseRest(path, &mount)
		mounted = append(mounted, v)
	}
	return mounted
}
