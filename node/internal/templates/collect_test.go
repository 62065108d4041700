package templates

import (
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
	"github.com/kilnvm/kiln/node/internal/state"
)

func (s *shelf) tidy() {
	s.t.Helper()
	err := s.Tidy(s.t.Context())
	s.check(err)
}

func fromCheckpoint(t *state.Build) { t.FromCheckpoint = true }

func TestOneTenantsRebuildsSpareAnothers(t *testing.T) {
	s := newShelf(t)
	s.UnusedSize = 2 * bakeBytes
	wayBack := s.mustBuild("acme", "web")
	s.mustBuild("acme", "web")
	s.lastUsedAgo(wayBack, time.Hour)
	for range 6 {
		s.mustBuild(publisher, "busy")
	}
	s.tidy()
	s.want("the builds of each", []int{len(s.List("acme", "", true)), len(s.List(publisher, "", true))}, []int{2, 3})

	meter := admission.Meter{DataDir: t.TempDir()}
	s.Gate = admission.New(admission.Policy{DiskReserve: 1 << 60}, meter.Measure)
	s.want("the disk is low", s.Gate.DiskIsLow(), true)
	s.tidy()
	s.want("the way back, on a low disk", s.resolve("acme", wayBack), wayBack)
}

func TestABuildFromACheckpointIsNeverCollected(t *testing.T) {
	s := newShelf(t)
	s.UnusedSize = 0
	first := s.mustBuild("acme", "saved", fromCheckpoint)
	s.mustBuild("acme", "saved", fromCheckpoint)
	s.tidy()
	s.want("the one that has lost its tag", s.resolve("acme", first), first)
	tenant, err := s.Tenants.Get("acme")
	s.check(err)
	s.want("the bytes charged", tenant.Used.StoredBytes, 2*bakeBytes)
}

func TestAFleetCollectsByTheUseOfAllItsNodes(t *testing.T) {
	f := kvtest.New(t)
	builder, user := newMember(t, f, ""), newMember(t, f, "")
	var ids []string
	for range 3 {
		ids = append(ids, builder.mustDeliver("acme", "app"))
	}
	user.tidy()
	kvtest.Eventually(t, "a use is later than the builds, by the file system's clock", func() bool {
		user.memory("acme", ids[0])
		used, _ := user.Snapshots.LastUsed(ids[0])
		untagged, _ := builder.Snapshots.LastUsed(ids[2])
		return used.After(untagged.Add(100 * time.Millisecond))
	})
	user.tidy()

	builder.UnusedSize = bytesOf(builder.index.builds[ids[0]])
	builder.tidy()
	user.want("what is left", []string{user.resolve("acme", ids[0]), user.resolve("acme", ids[1])}, []string{ids[0], ""})

	f.Down.Store(true)
	user.memory("acme", ids[0])
	user.tidy() // a use that changes no order needs no store
}

func TestAFleetKeepsTheSizeThatAnotherNodeUses(t *testing.T) {
	f := kvtest.New(t)
	baker, user := newMember(t, f, ""), newMember(t, f, "")
	id := baker.mustDeliver("acme", "app")
	bake := func(s *shelf, cpus int) string {
		baked := s.whole("acme")
		baked.CPUs = cpus
		s.check(s.storeAndAdd(t.Context(), baked, "", func(t *state.Build) error { return s.addBake(id, t) }))
		return baked.BuildID
	}
	baker.lastUsedAgo(bake(baker, 2), time.Hour)
	used := bake(user, 3)
	user.tidy()
	bake(baker, 4)
	user.want("the size is kept", slices.Contains(user.folders(), used), true)
}

func TestSecretsFromACheckpointNeedAPolicy(t *testing.T) {
	secrets, open := []api.SecretBinding{{Secret: "key", Env: "KEY"}}, &api.EgressPolicy{Mode: api.EgressOpen}
	for name, c := range map[string]struct {
		template api.Template
		asked    *api.EgressPolicy
		refused  bool
	}{
		"none recorded":   {api.Template{FromCheckpoint: true, Secrets: secrets}, nil, true},
		"one stated":      {api.Template{FromCheckpoint: true, Secrets: secrets}, open, false},
		"one recorded":    {api.Template{FromCheckpoint: true, Secrets: secrets, SandboxEgress: open}, nil, false},
		"no secrets":      {api.Template{FromCheckpoint: true}, nil, false},
		"built from code": {api.Template{Secrets: secrets}, nil, false},
	} {
		if err := CheckEgress(&state.Build{Template: c.template}, c.asked); (err != nil) != c.refused {
			t.Errorf("%s: %v", name, err)
		}
	}
}
