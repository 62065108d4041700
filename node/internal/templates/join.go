package templates

import (
	"context"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Contribute stores the builds that were made on this node alone, and adds them to a
// fleet's shared map. It must come before New. It returns a remark on each thing that does not
// stay as it was, and is safe to repeat.
func Contribute(ctx context.Context, db *state.DB, snapshots *snapshots.Cache, records *kv.Map) (remarks []string, err error) {
	builds, err := db.Builds()
	if err != nil {
		return nil, err
	}
	for _, t := range builds {
		if t.Keeper != "" {
			continue
		}
		// Any other bake can be made again from the first.
		t.Keeper, t.Bakes = db.NodeID, t.Bakes[:1]
		t.Bakes[0].Foreign = bakesPerTenant(t)
		if _, err := snapshots.Upload(ctx, t.Tenant, t.Bake().ID); err != nil {
			return nil, fmt.Errorf("store the template %s of the tenant %s: %w", t.Name, t.Tenant, err)
		}
		var renamed []string
		err := records.Change(func() (kv.Changes, error) {
			taken, known, err := tagsInFleet(records, t)
			if renamed = nil; err != nil || known {
				return nil, err
			}
			shared := edited(t)
			for i, tag := range t.Tags {
				if slices.Contains(taken, tag) {
					shared.Tags[i] = tag[:min(len(tag), 120)] + "-" + db.NodeID
					renamed = append(renamed, fmt.Sprintf("the fleet has a template %s:%s of the tenant %s, so this node's is now %[1]s:%[4]s", t.Name, tag, t.Tenant, shared.Tags[i]))
				}
			}
			slices.Sort(shared.Tags)
			return kv.Changes{t.BuildID: shared}, nil
		})
		if err != nil {
			return nil, err
		}
		remarks = append(remarks, renamed...)
	}
	return remarks, nil
}

// tagsInFleet lists the tags of t's name, and reports whether the fleet has t itself.
func tagsInFleet(records *kv.Map, t *state.Build) (tags []string, known bool, err error) {
	for _, id := range records.Names("") {
		other, err := kv.Get[state.Build](records, id)
		if err != nil || id == t.BuildID {
			return nil, true, err
		}
		if other != nil && subjectOf(other) == subjectOf(t) {
			tags = append(tags, other.Tags...)
		}
	}
	return tags, false, nil
}
