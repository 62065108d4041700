package templates

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// A shelf is a catalog on a real database, whose snapshots are folders with one file.
type shelf struct {
	*Catalog
	t testing.TB
}

const bakeBytes = 4096

var ownSize = api.Size{CPUs: 1, MemoryBytes: 128 << 20, DiskBytes: 64 << 20}

type idleDriver struct{ vmm.Driver }

func (idleDriver) Platform() vmm.Platform { return vmm.Platform{} }

func newShelf(t testing.TB) *shelf {
	s, dir := &shelf{t: t}, t.TempDir()
	log := slog.New(slog.DiscardHandler)
	db, err := state.Open(filepath.Join(dir, "kiln.db"))
	s.check(err)
	t.Cleanup(func() { _ = db.Close() })
	gate := admission.New(admission.Policy{DiskReserve: 1}, (&admission.Meter{DataDir: dir}).Measure)
	snapshots, err := snapshots.New(snapshots.Config{Dir: filepath.Join(dir, "snapshots"), Node: db.NodeID, Disk: gate.Disk, Log: log})
	s.check(err)
	steps, err := dockerfile.OpenCache(filepath.Join(dir, "steps"), 1<<20)
	s.check(err)
	s.open(Config{
		DB: db, Snapshots: snapshots, Building: BuilderConfig{Steps: steps}, Log: log, Host: &microvm.Host{Driver: idleDriver{}},
		Gate: gate, UnusedSize: 1 << 30, MaxSizes: 2, HoldNewFormats: func() error { return errors.New("the shelf's bakes have one size each") },
	})
	_, err = s.Tenants.Create(api.CreateTenantRequest{Name: "acme"})
	s.check(err)
	return s
}

// open starts afresh from the database, as a restarted node does.
func (s *shelf) open(config Config) {
	var err error
	config.Tenants, err = tenancy.Open(config.DB)
	s.check(err)
	s.Catalog, err = New(config)
	s.check(err)
}

func (s *shelf) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *shelf) want(what string, got, want any) {
	s.t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		s.t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// baked is what Build.bake leaves.
func (s *shelf) baked(tenant string, size api.Size) *state.Build {
	id, err := s.Snapshots.Add()
	s.check(err)
	s.check(os.WriteFile(filepath.Join(s.Snapshots.Path(id), vmm.DiskFile), []byte(strings.Repeat("x", bakeBytes)), 0o600))
	return &state.Build{Tenant: tenant, Template: api.Template{BuildID: id, Size: size, CreatedAt: time.Now()}}
}

func (s *shelf) build(tenant, ref string, edits ...func(*state.Build)) (id string, err error) {
	t := s.baked(tenant, ownSize)
	t.Name, t.Tags, err = parseNames(ref)
	s.check(err)
	for _, edit := range edits {
		edit(t)
	}
	return t.BuildID, s.publish(t)
}

func (s *shelf) mustBuild(tenant, ref string, edits ...func(*state.Build)) string {
	id, err := s.build(tenant, ref, edits...)
	s.check(err)
	return id
}

// resolve returns the build that ref means, or "".
func (s *shelf) resolve(tenant, ref string) string {
	t, err := s.Get(tenant, ref)
	if api.CodeOf(err) == api.CodeTemplateNotFound {
		return ""
	}
	s.check(err)
	return t.BuildID
}

func (s *shelf) folders() (ids []string) {
	entries, err := os.ReadDir(s.Snapshots.Path(""))
	s.check(err)
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	return ids
}

func (s *shelf) lastUsedAgo(id string, ago time.Duration) {
	s.check(os.Chtimes(s.Snapshots.Path(id), time.Time{}, time.Now().Add(-ago)))
}

func published(t *state.Build) { t.Published = true }

func TestTagsFollowAModel(t *testing.T) {
	s, random := newShelf(t), rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	builds, tags := map[string]string{}, map[string]string{} // id to name, and NAME:TAG to id
	for range 120 {
		name, tag := pick("web", "api"), pick("latest", "v1", "V1.0_x")
		id, doomed := pick(append(slices.Sorted(maps.Keys(builds)), "absent")...), func(string, string) bool { return false }
		switch step := random.IntN(12); {
		case step < 4:
			id = s.mustBuild("acme", name+":"+tag)
			builds[id], tags[name+":"+tag] = name, id
		case step < 7:
			_, err := s.Tag("acme", id, tag)
			if s.want("tagged", err == nil, builds[id] != ""); err == nil {
				tags[builds[id]+":"+tag] = id
			}
		case step < 9:
			s.want("untagged", s.Delete("acme", name+":"+tag) == nil, tags[name+":"+tag] != "")
			delete(tags, name+":"+tag)
		case step == 9:
			s.want("deleted", s.Delete("acme", id) == nil, builds[id] != "")
			doomed = func(other, _ string) bool { return other == id }
		case step == 10:
			s.want("deleted by name", s.Delete("acme", name) == nil, slices.Contains(slices.Collect(maps.Values(builds)), name))
			doomed = func(_, other string) bool { return other == name }
		default:
			s.open(s.Config)
		}
		maps.DeleteFunc(builds, doomed)
		maps.DeleteFunc(tags, func(_, id string) bool { return builds[id] == "" })

		listed := map[string]string{}
		for _, build := range s.List("acme", "", true) {
			for _, tag := range build.Tags {
				listed[build.Name+":"+tag] = build.BuildID
				s.want("the build of a tag", s.resolve("acme", build.Name+":"+tag), build.BuildID)
			}
			s.want("what a stranger finds", s.resolve(publisher, build.BuildID), "")
		}
		s.want("the tags", listed, tags)
		s.want("a name alone", s.resolve("acme", name), tags[name+":latest"])
		s.want("the snapshots", s.folders(), slices.Sorted(maps.Keys(builds)))
		tagged := len(slices.Compact(slices.Sorted(maps.Values(tags))))
		tenant, err := s.Tenants.Get("acme")
		s.check(err)
		s.want("the builds listed and the bytes charged", []any{len(s.List("acme", "", false)), tenant.Used.StoredBytes}, []int{tagged, tagged * bakeBytes})
	}
}

func TestBadNamesAreRefused(t *testing.T) {
	for _, ref := range []string{"", "Web", "web:", ":v1", "web:a:b", "web:-x", "web:a b", "web:a/b", "web@x", "../web", "web:v1\n", "web:" + strings.Repeat("x", 129)} {
		if _, _, err := parseNames(ref); api.CodeOf(err) != api.CodeInvalidRequest {
			t.Errorf("%q: %v", ref, err)
		}
	}
}

func TestABuildPastTheQuotaLeavesTheTagsAsTheyWere(t *testing.T) {
	s := newShelf(t)
	_, err := s.Tenants.Update("acme", api.UpdateTenantRequest{Quota: &api.Quota{Holdings: api.Holdings{StoredBytes: bakeBytes}}})
	s.check(err)
	first, second := s.mustBuild("acme", "web"), s.mustBuild("acme", "web") // what is unused costs nothing
	_, err = s.build("acme", "web:v2")
	s.want("another tagged build", api.CodeOf(err), api.CodeQuotaExceeded)
	_, err = s.Tag("acme", first, "old")
	s.want("a tag on the unused one", api.CodeOf(err), api.CodeQuotaExceeded)
	s.want("the state", []any{s.resolve("acme", "web"), s.resolve("acme", "web:old"), len(s.folders())}, []any{second, "", 2})
}

func TestUnusedBuildsGoLeastLatelyUsedFirst(t *testing.T) {
	s := newShelf(t)
	var ids []string
	for range 4 {
		ids = append(ids, s.mustBuild("acme", "web"))
	}
	for i, ago := range []time.Duration{time.Hour, 3 * time.Hour, 2 * time.Hour, 9 * time.Hour} {
		s.lastUsedAgo(ids[i], ago)
	}
	for room, kept := range [][]string{{ids[0], ids[2], ids[3]}, {ids[0], ids[3]}, {ids[3]}} {
		s.UnusedSize = int64(2-room) * bakeBytes
		s.open(s.Config)
		err := s.Tidy(t.Context())
		s.check(err)
		s.want("what is kept", s.folders(), slices.Sorted(slices.Values(kept)))
	}
	err := s.Tidy(t.Context())
	s.check(err)
	s.check(s.DB.Close())
	err = s.Tidy(t.Context())
	s.want("tidying, with nothing changed, a database that cannot be read", err, nil)
}

func TestWhoseBakeACreateGets(t *testing.T) {
	s, big := newShelf(t), api.Size{CPUs: 2, MemoryBytes: 128 << 20, DiskBytes: 64 << 20}
	plain, personal := s.mustBuild(publisher, "plain", published), s.mustBuild(publisher, "personal", published, func(t *state.Build) { t.Start = "serve" })
	bake := func(tenant, ref string, size api.Size) string {
		if t, ok := s.Peek(Want{Tenant: tenant, Template: ref, Size: size}); ok {
			return t.Bake().ID
		}
		return "none"
	}
	add := func(build, tenant string, size api.Size) string {
		baked := s.baked(tenant, size)
		s.check(s.addBake(build, baked))
		return baked.BuildID
	}
	s.want("a plain build", bake("acme", "plain", api.Size{}), plain)
	s.want("its own size, spelled out", bake("acme", "plain", api.Size{CPUs: 1, DiskBytes: 64 << 20}), plain)
	s.want("a personal build", []any{bake("acme", "personal", api.Size{}), s.hasBake("acme", personal)}, []any{"none", false})
	ownersPlain := add(plain, publisher, big)
	add(personal, publisher, big)
	s.want("the owner's other sizes", []string{bake("acme", "plain", api.Size{CPUs: 2}), bake("acme", "personal", big)}, []string{ownersPlain, "none"})

	private := add(personal, "acme", ownSize)
	var sized []string
	for cpus := 3; cpus <= 5; cpus++ {
		sized = append(sized, add(personal, "acme", api.Size{CPUs: cpus, MemoryBytes: 128 << 20, DiskBytes: 64 << 20}))
		s.lastUsedAgo(sized[cpus-3], time.Duration(cpus)*time.Hour)
	}
	s.want("a tenant's sizes past the cap",
		[]string{bake("acme", "personal", ownSize), bake("acme", "personal", api.Size{CPUs: 3}), bake("acme", "personal", api.Size{CPUs: 4}), bake("acme", "personal", api.Size{CPUs: 5})},
		[]string{private, sized[0], "none", sized[2]})
	s.want("a tenant's bake, for the owner", bake(publisher, "personal", api.Size{CPUs: 3}), "none")
	s.check(s.Purge(t.Context(), "acme"))
	s.want("the snapshots once the tenant is gone", len(s.folders()), 4)
}

func TestOneBakeServesItsWholeRange(t *testing.T) {
	s := newShelf(t)
	old := s.mustBuild("acme", "old")
	grows := s.mustBuild("acme", "grows", func(t *state.Build) {
		_, err := snapshot.Describe(s.Snapshots.Path(t.BuildID), snapshot.Manifest{Shape: vmm.Growing(1, ownSize.MemoryBytes, 4, 1<<30)})
		s.check(err)
	})
	s.HoldNewFormats = nil
	for _, c := range []struct {
		want Want
		bake string // empty if it needs another
	}{
		{Want{Template: "grows", Size: api.Size{CPUs: 4, MemoryBytes: 1 << 30, DiskBytes: 1 << 40}, Bays: true}, grows},
		{Want{Template: "grows", Size: api.Size{CPUs: 5}}, ""},
		{Want{Template: "grows", Size: api.Size{MemoryBytes: 2 << 30}}, ""},
		{Want{Template: "grows", Size: api.Size{CPUs: 5, MemoryBytes: 2 << 30}, Boot: true}, grows},
		{Want{Template: "old"}, old},
		{Want{Template: "old", Size: api.Size{CPUs: 2}}, ""},
		{Want{Template: "old", Bays: true}, ""},
	} {
		c.want.Tenant = "acme"
		build, has := s.Peek(c.want)
		if s.want(fmt.Sprintf("a bake for %+v", c.want), has, c.bake != ""); has {
			s.want("the bake and the size", []any{build.Bake().ID, build.Size}, []any{c.bake, c.want.Size.Over(ownSize)})
		}
	}
}

func TestPublishedBuildsAreTheOperatorsToChange(t *testing.T) {
	s := newShelf(t)
	id := s.mustBuild(publisher, "base", published)
	private := s.mustBuild(publisher, "base:draft")
	for _, ref := range []string{"base", "base:latest", id} {
		_, err := s.Tag("acme", ref, "mine")
		s.want("a tenant's change of "+ref, []api.Code{api.CodeOf(err), api.CodeOf(s.Delete("acme", ref))}, []api.Code{api.CodeForbidden, api.CodeForbidden})
	}
	for _, ref := range []string{"base", "base:new", id, private} {
		s.want("a change of "+ref+" by a key that is no operator's", api.CodeOf(s.CheckChange(publisher, false, ref, false)), api.CodeForbidden)
	}
	s.want("an unpublished tag", s.resolve("acme", "base:draft")+s.resolve("acme", private), "")
	s.mustBuild("acme", "base:own")
	s.want("a tag that the tenant lacks", s.resolve("acme", "base"), id)
	own := s.mustBuild("acme", "base")
	s.want("one that it has", []any{s.resolve("acme", "base"), len(s.List("acme", "base", false))}, []any{own, 2})
}

// BenchmarkChoose shows that a create's cost does not follow the number of templates.
func BenchmarkChoose(b *testing.B) {
	for _, count := range []int{10, 100_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			s := newShelf(b)
			for i := range count {
				id := fmt.Sprint("t", i)
				s.index.add(&state.Build{
					Tenant: "acme", Template: api.Template{Name: id, BuildID: id + "-id", Tags: []string{"latest"}, Size: ownSize},
					Bakes: []state.Bake{{ID: id, Tenant: "acme", Size: ownSize}},
				})
			}
			for b.Loop() {
				if _, ok := s.Peek(Want{Tenant: "acme", Template: "t7"}); !ok {
					b.Fatal("the template is not found")
				}
			}
		})
	}
}
