package backend

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
)

// The labels by which a sandbox in Kiln leads to its Sandbox.
const (
	ClusterLabel = podspec.Prefix + "cluster"
	NameLabel    = podspec.Prefix + "name"
	UIDLabel     = podspec.Prefix + "uid"
	// ParentLabel has the sandbox's parent. A fork inherits it, and so has a wrong one.
	ParentLabel = podspec.Prefix + "parent"
)

// Made reports that this cluster's controller has made a sandbox.
func (b *Backend) Made(box *api.Sandbox) bool {
	return box.Labels[ClusterLabel] == b.Cluster && box.Labels[ParentLabel] == box.Parent && box.Labels[NameLabel] != ""
}

// The status of a Sandbox has one field that says what backs it, and only the controller writes that.
const selectorPrefix = podspec.Prefix + "sandbox="

// SandboxID returns the id in Kiln of a Sandbox, or "" if it has none.
func SandboxID(s *agents.Sandbox) string {
	if id, ok := strings.CutPrefix(s.Status.LabelSelector, selectorPrefix); ok {
		return id
	}
	return ""
}

// SetSandboxID records that id.
func SetSandboxID(s *agents.Sandbox, id string) {
	if s.Status.LabelSelector = ""; id != "" {
		s.Status.LabelSelector = selectorPrefix + id
	}
}

// Name is that of a template, a secret or a key that stands for the given values.
func (b *Backend) Name(values ...any) string { return b.namePrefix() + podspec.Digest(values...) }

// Named reports that a name is one of Name's.
func (b *Backend) Named(name string) bool { return strings.HasPrefix(name, b.namePrefix()) }

func (b *Backend) namePrefix() string { return "k8s-" + b.Cluster + "-" }

// VolumeName is that of one of a Sandbox's volumes. The name of a fork goes on after its last character.
func (b *Backend) VolumeName(owner types.UID, volume string) string {
	return b.Name(owner) + "_" + volume + "_"
}

// VolumeOwner returns Name of the UID that a volume was made for, or "" if the controller has not made it.
func (b *Backend) VolumeOwner(v api.Volume) string {
	if owner, _, _ := strings.Cut(v.Name, "_"); b.Named(owner) && strings.HasSuffix(v.Name, "_") && v.Parent == "" {
		return owner
	}
	return ""
}
