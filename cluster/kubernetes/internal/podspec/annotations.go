package podspec

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/kilnvm/kiln/api"
)

// Prefix begins the name of each annotation, label and finalizer that is Kiln's.
const Prefix = "kilnvm.github.io/"

// Annotations ask for what only Kiln has.
type Annotations struct {
	// From is what to start from. Its Sandbox is the name of a resource.
	From *api.CheckpointRef
	// Checkpoint names one to take.
	Checkpoint        string
	SleepAfterSeconds int64
}

func (r *reader) annotations(under, over map[string]string) (a Annotations) {
	all := map[string]string{}
	maps.Copy(all, under)
	maps.Copy(all, over)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		name, ours := strings.CutPrefix(key, Prefix)
		value, path := strings.TrimSpace(all[key]), field.NewPath("annotations").Key(key)
		switch {
		case !ours:
		case name == "checkpoint":
			a.Checkpoint = value
		case name == "from-checkpoint":
			sandbox, checkpoint, _ := strings.Cut(value, "/")
			if a.From = (&api.CheckpointRef{Sandbox: sandbox, Checkpoint: cmp.Or(checkpoint, api.LatestCheckpoint)}); sandbox == "" {
				r.refuse(path, "write SANDBOX or SANDBOX/CHECKPOINT")
			}
		case name == "sleep-after" && value == "never":
			a.SleepAfterSeconds = api.NeverSleep
		case name == "sleep-after":
			after, err := time.ParseDuration(value)
			if a.SleepAfterSeconds = int64(after.Seconds()); err != nil || after < time.Second {
				r.refuse(path, "write a time like 30s or 5m, or never")
			}
		default:
			r.refuse(path, "Kiln has checkpoint, from-checkpoint and sleep-after")
		}
	}
	return a
}
