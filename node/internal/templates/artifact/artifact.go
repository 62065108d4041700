// Package artifact is the form in which a template travels through an OCI registry: a
// recipe, the base disk, and perhaps a sealed snapshot.
//
// Whoever can write to a registry chooses what a pull reads. The recipe is checked and
// the disk is only copied. A snapshot is a VMM's trusted input, and holds a guest's token
// and all that its commands fetched. So it is encrypted and authenticated with a key that
// only the nodes have, and is used as it is or not at all.
package artifact

import (
	"encoding/json"
	"runtime"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs"
)

// Format is the version of Recipe and of the two layers. 2 adds Init, and is written only for
// a recipe that has that.
const Format = 2

// The media types of the artifact's configuration and layers.
const (
	RecipeType   = "application/vnd.kiln.template.recipe.v1+json"
	DiskType     = "application/vnd.kiln.template.disk.v1.ext4+zstd"
	SnapshotType = "application/vnd.kiln.template.snapshot.v1+zstd+age"
)

// A Recipe is all that anyone who may read the repository learns, beside the base disk.
type Recipe struct {
	Format       int    `json:"format"`
	Architecture string `json:"architecture"`
	// DiskDigest is that of the disk's layer, and DiskBytes its size unpacked.
	DiskDigest string `json:"disk_digest"`
	DiskBytes  int64  `json:"disk_bytes"`

	Size                api.Size          `json:"size"`
	Maximum             api.Maximum       `json:"maximum,omitzero"`
	Start               string            `json:"start,omitempty"`
	Ready               string            `json:"ready,omitempty"`
	ReadyTimeoutSeconds int64             `json:"ready_timeout_seconds,omitempty"`
	Init                bool              `json:"init,omitempty"`
	Env                 map[string]string `json:"env,omitempty"`
	User                string            `json:"user,omitempty"`
	Workdir             string            `json:"workdir,omitempty"`
	Config              *api.ImageConfig  `json:"config,omitempty"` // for a Dockerfile that starts FROM it
	// SecretVariables are those that secrets were bound to. Which secrets is for the
	// puller to say, or a stranger's template could help itself to them.
	SecretVariables []string `json:"secret_variables,omitempty"`
	// FromCheckpoint means that only the snapshot has the template's files and variables.
	FromCheckpoint bool `json:"from_checkpoint,omitempty"`

	// Snapshot says who could use the snapshot's layer, if there is one.
	Snapshot *Label `json:"snapshot,omitempty"`
}

// A Label spares a node the download of a snapshot that it could not use.
type Label struct {
	Key      string       `json:"key"` // Key.ID
	Platform api.Platform `json:"platform"`
}

// An Artifact is the checked description of what a registry holds.
type Artifact struct {
	Recipe
	DiskLayer, SnapshotLayer rootfs.Blob
}

const (
	maxReadyTimeout = 86400
	maxEnvBytes     = 256 << 10
	maxRecipeBytes  = 1 << 20
)

func invalid(format string, args ...any) error {
	return api.Errorf(api.CodeImageInvalid, format, args...)
}

// Read checks an artifact's recipe, and finds its layers.
func Read(a *rootfs.Artifact) (*Artifact, error) {
	if a.ConfigType != RecipeType {
		return nil, invalid("it is not a template that `kiln template push` made; for a container image, use `kiln template build --image`")
	}
	if len(a.Config) > maxRecipeBytes {
		return nil, invalid("its recipe is larger than the limit of %d KiB", maxRecipeBytes>>10)
	}
	p := &Artifact{}
	err := json.Unmarshal(a.Config, &p.Recipe)
	layers := 1
	if p.Snapshot != nil {
		layers++
	}
	switch {
	case p.Format > Format:
		return nil, invalid("it has format %d and this Kiln reads up to %d; upgrade Kiln", p.Format, Format)
	case err != nil || p.Format < 1 || p.DiskBytes <= 0 || p.ReadyTimeoutSeconds < 0 || p.ReadyTimeoutSeconds > maxReadyTimeout:
		return nil, invalid("its recipe is damaged; push it again")
	case p.Architecture != runtime.GOARCH:
		return nil, invalid("it is for the architecture %.20q, and this node's is %s", p.Architecture, runtime.GOARCH)
	case len(a.Layers) != layers || a.Layers[0].MediaType != DiskType || a.Layers[0].Digest != p.DiskDigest:
		return nil, invalid("its layers are not those that its recipe names; push it again")
	}
	if p.DiskLayer = a.Layers[0]; p.Snapshot != nil {
		p.SnapshotLayer = a.Layers[1]
	}
	return p, checkEnv(p.Env)
}

func checkEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		if total += len(name) + len(value); name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") || total > maxEnvBytes {
			return invalid("its variables are malformed, or larger than %d KiB", maxEnvBytes>>10)
		}
	}
	return nil
}

// Encode returns the recipe as the artifact's configuration.
func (r Recipe) Encode() ([]byte, error) {
	if r.Format, r.Architecture = 1, runtime.GOARCH; r.Init {
		r.Format = Format
	}
	return json.Marshal(r)
}
