package usage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// flaky is a store whose writes can fail before or after they take effect.
type flaky struct {
	store.Store
	down, mute bool
	onList     func()
	reads      atomic.Int32
}

func (f *flaky) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	f.reads.Add(1)
	return f.Store.Get(ctx, key)
}

func (f *flaky) Put(ctx context.Context, key string, data []byte) error {
	if f.down {
		return store.ErrUnavailable
	}
	if err := f.Store.Put(ctx, key, data); err != nil || !f.mute {
		return err
	}
	return store.ErrUnavailable
}

func (f *flaky) List(ctx context.Context, prefix string) ([]store.Object, error) {
	if f.onList != nil {
		f.onList()
	}
	return f.Store.List(ctx, prefix)
}

type fixture struct {
	*Ledger
	t       *testing.T
	path    string
	objects *flaky
	keyring *keyring.Keyring
	now     time.Time
}

var epoch = time.Date(2030, time.January, 31, 20, 0, 0, 0, time.UTC)

func newFixture(t *testing.T) *fixture {
	objects, err := store.Open("file://"+t.TempDir(), store.S3Options{})
	check(t, err)
	f := &fixture{t: t, path: filepath.Join(t.TempDir(), "db"), objects: &flaky{Store: objects}, now: epoch}
	f.restart()
	t.Cleanup(func() { check(t, f.db.Close()) })
	return f
}

// restart drops all that is in memory.
func (f *fixture) restart() {
	if f.Ledger != nil {
		check(f.t, f.db.Close())
	}
	db, err := state.Open(f.path)
	check(f.t, err)
	db.Now = func() time.Time { return f.now }
	f.Ledger = New(db, f.objects, f.keyring, slog.New(slog.DiscardHandler))
}

func (f *fixture) run(id string) *state.Sandbox {
	s := &state.Sandbox{ID: id, Tenant: "acme", State: api.StateRunning, Size: api.Size{CPUs: 2, MemoryBytes: 100}}
	check(f.t, f.db.Save([]*state.Sandbox{s}))
	return s
}

func (f *fixture) sum(from, to time.Time) api.Amounts {
	f.t.Helper()
	usage, err := f.Sum(f.t.Context(), Query{Tenant: "acme", UsageOptions: api.UsageOptions{From: from, To: to}})
	check(f.t, err)
	return usage.Total
}

func (f *fixture) flush() { check(f.t, errors.Join(f.seal(), f.ship(f.t.Context()))) }

// The model is a list of what each hour cost.
func TestEveryHourCountsOnceWhateverFails(t *testing.T) {
	for seed := range uint64(3) {
		f, random := newFixture(t), rand.New(rand.NewPCG(seed, 0))
		var hours []api.Amounts
		var sandboxes []*state.Sandbox
		var sent int64
		for step := range 120 {
			switch random.IntN(7) {
			case 0:
				sandboxes = append(sandboxes, f.run(fmt.Sprint("s", step)))
			case 1:
				if len(sandboxes) > 0 {
					s := sandboxes[random.IntN(len(sandboxes))]
					if s.State, s.Pause = []api.State{api.StateRunning, api.StatePaused, state.Deleted}[random.IntN(3)], nil; s.State == api.StatePaused {
						s.Pause = &state.Snapshot{Bytes: 7}
					}
					check(t, f.db.Save([]*state.Sandbox{s}))
				}
			case 2:
				f.Egress("other", "s", 1)
				check(t, f.seal())
			case 3:
				f.objects.down, f.objects.mute = random.IntN(3) == 0, random.IntN(2) == 0
				_ = f.ship(t.Context())
			case 4:
				f.restart()
			case 5:
				// Egress is dated by its last byte, so each hour's is sealed apart.
				f.Egress("acme", "s", 5)
				check(t, f.seal())
				sent += 5
			}
			hour := api.Amounts{EgressBytes: sent}
			for _, s := range sandboxes {
				if s.State == api.StateRunning {
					hour = plus(hour, api.Amounts{CPUSeconds: 2 * 3600, MemoryByteSeconds: 100 * 3600})
				} else if s.Pause != nil {
					hour.StoredByteSeconds += 7 * 3600
				}
			}
			hours, sent, f.now = append(hours, hour), 0, f.now.Add(time.Hour)

			from := random.IntN(len(hours))
			to := from + 1 + random.IntN(len(hours)-from)
			var want api.Amounts
			for _, hour := range hours[from:to] {
				want = plus(want, hour)
			}
			if got := f.sum(epoch.Add(time.Duration(from)*time.Hour), epoch.Add(time.Duration(to)*time.Hour)); got != want {
				t.Fatalf("seed %d, step %d: hours %d to %d sum to %+v, want %+v", seed, step, from, to, got, want)
			}
		}

		// The store alone now has it all, for another node to read.
		f.objects.down, f.objects.mute = false, false
		f.flush()
		other := newFixture(t)
		other.objects.Store, other.now = f.objects.Store, f.now
		if got, want := other.sum(epoch, f.now), f.sum(epoch, f.now); got != want || want.CPUSeconds == 0 {
			t.Errorf("seed %d: another node sums %+v, want %+v", seed, got, want)
		}
	}
}

func TestWhatIsSealedDuringASumCountsOnce(t *testing.T) {
	f := newFixture(t)
	f.run("s")
	f.now, f.objects.onList = epoch.Add(time.Minute), f.flush
	if got := f.sum(epoch, f.now).CPUSeconds; got != 120 {
		t.Errorf("got %v vCPU-seconds, want 120", got)
	}
}

func TestAFinishedDayIsReadOnceUnlessABatchComesLate(t *testing.T) {
	f, late := newFixture(t), newFixture(t)
	late.objects.Store = f.objects.Store
	f.run("s")
	late.run("t")
	for range 5 {
		f.now = f.now.Add(time.Hour)
		f.flush()
	}
	expect := func(hours float64, reads int32) {
		t.Helper()
		f.objects.reads.Store(0)
		got := f.sum(epoch.Truncate(day), epoch.Truncate(day).Add(day)).CPUSeconds
		if got != hours*2*3600 || f.objects.reads.Load() != reads {
			t.Errorf("got %v vCPU-seconds in %d reads, want %v hours in %d", got, f.objects.reads.Load(), hours, reads)
		}
	}
	expect(4, 1+4)
	expect(4, 1)
	late.now = f.now
	late.flush()
	expect(8, 1+5)
	expect(8, 1)
}

func TestAStopLeavesEverythingInTheStore(t *testing.T) {
	f, other := newFixture(t), newFixture(t)
	f.run("s")
	f.Egress("acme", "template:web", 9)
	f.now = epoch.Add(10 * time.Second)
	stopped, stop := context.WithCancel(t.Context())
	stop()
	f.Run(stopped)
	other.objects.Store = f.objects.Store
	if got, want := other.sum(epoch, epoch.Add(time.Hour)), (api.Amounts{CPUSeconds: 20, MemoryByteSeconds: 1000, EgressBytes: 9}); got != want {
		t.Errorf("another node sums %+v, want %+v", got, want)
	}
}

func TestAClockThatGoesBackCountsNothingTwice(t *testing.T) {
	f := newFixture(t)
	f.run("s")
	for _, minute := range []int{10, 4, 8, 12} {
		f.now = epoch.Add(time.Duration(minute) * time.Minute)
		f.flush()
	}
	if got := f.sum(epoch, f.now).CPUSeconds; got != 2*12*60 {
		t.Errorf("got %v vCPU-seconds, want %d", got, 2*12*60)
	}
}

func TestASumIsRefusedRatherThanWrong(t *testing.T) {
	f := newFixture(t)
	name := folder(epoch, "acme") + fmt.Sprintf(nameFormat, epoch.Unix(), epoch.Unix(), "x")
	for want, test := range map[string]struct {
		to      time.Time
		content string
	}{
		"runs forwards": {to: epoch.Add(-time.Hour)},
		"366 days":      {to: epoch.AddDate(2, 0, 0)},
		"is damaged":    {content: `{"format":1,`},
		"upgrade Kiln":  {content: `{"format":2,"spans":"other"}`},
	} {
		check(t, f.objects.Put(t.Context(), name, []byte(test.content)))
		_, err := f.Sum(t.Context(), Query{Tenant: "acme", UsageOptions: api.UsageOptions{From: epoch, To: test.to}})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// Each way of being counted keeps the labels of its time: open, sealed, in the store, and in a day's summary.
func TestUsageByLabel(t *testing.T) {
	f := newFixture(t)
	check(t, f.db.PutTenant(state.Tenant{Name: "acme"}))
	label := func(s *state.Sandbox, job string) {
		s.Labels = map[string]string{"job": job, "other": s.ID}
		check(t, f.db.Save([]*state.Sandbox{s}))
	}
	moved, kept := f.run("moved"), f.run("kept")
	f.run("plain")
	label(moved, "a")
	label(kept, "b")
	build := state.Span{Subject: state.Subject{Tenant: "acme", Template: "t"}, Labels: map[string]string{"job": "a"}, Start: f.now, Level: state.Level{CPUs: 1}}
	f.now = f.now.Add(time.Hour)
	check(t, f.db.EndSpan(build))
	label(moved, "b")
	f.now = f.now.Add(time.Hour)
	f.Egress("acme", "moved", 7)
	moved.State = state.Deleted
	check(t, f.db.Save([]*state.Sandbox{moved}))
	wantHours := func(when string, from, to time.Time, want string) {
		t.Helper()
		usage, err := f.Sum(t.Context(), Query{Tenant: "acme", UsageOptions: api.UsageOptions{From: from, To: to, ByLabel: "job"}})
		check(t, err)
		var got string
		for _, line := range usage.Lines {
			got += fmt.Sprintf("%s:%v/%d ", line.Label, line.CPUSeconds/3600, line.EgressBytes)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", when, got, want)
		}
	}
	wantHours("before the seal", epoch, time.Time{}, ":4/0 a:3/0 b:6/7 ")
	for _, id := range []string{"kept", "plain"} {
		check(t, f.db.Save([]*state.Sandbox{{ID: id, Tenant: "acme", State: state.Deleted}}))
	}
	f.now = f.now.Add(3 * day)
	f.flush()
	for _, when := range []string{"from the store", "from the summary"} {
		wantHours(when, epoch.Truncate(day), f.now, ":4/0 a:3/0 b:6/7 ")
	}
}

func (f *fixture) takeNewKey() {
	identity, err := age.GenerateX25519Identity()
	file := filepath.Join(f.t.TempDir(), "key")
	check(f.t, errors.Join(err, os.WriteFile(file, []byte(identity.String()), 0o600)))
	f.keyring, err = keyring.New(map[string]keyring.Config{"acme": {AgeIdentity: file}})
	check(f.t, err)
	f.restart()
}

func TestLabelsReachTheStoreOnlyUnderTheTenantsKey(t *testing.T) {
	f := newFixture(t)
	f.takeNewKey()
	check(t, f.db.PutTenant(state.Tenant{Name: "acme"}))
	const word = "confidential"
	runForAnHour := func() {
		span := state.Span{Subject: state.Subject{Tenant: "acme", Template: "t"}, Labels: map[string]string{word: word}, Start: f.now, Level: state.Level{CPUs: 1}}
		f.now = f.now.Add(time.Hour)
		check(t, f.db.EndSpan(span))
		f.now = f.now.Add(3 * day)
		f.flush()
	}
	byLabel := func() (got string, err error) {
		usage, err := f.Sum(t.Context(), Query{UsageOptions: api.UsageOptions{From: epoch.Truncate(day), To: f.now, ByLabel: word, AllTenants: true}})
		if err != nil {
			return "", err
		}
		for _, line := range usage.Lines {
			got += fmt.Sprintf("%s:%v ", line.Label, line.CPUSeconds)
		}
		return got, nil
	}
	runForAnHour()
	for range 2 { // the second is from the summary
		if got, err := byLabel(); got != word+":3600 " {
			t.Errorf("got %q, %v", got, err)
		}
	}
	objects, err := f.objects.List(t.Context(), "")
	if check(t, err); len(objects) != 2 {
		t.Errorf("want a batch and a summary, got %v", objects)
	}
	for _, object := range objects {
		content, _, err := f.objects.Get(t.Context(), object.Key)
		var hidden struct {
			Labels  secret
			ByLabel secret `json:"by_label"`
		}
		check(t, errors.Join(err, json.Unmarshal(content, &hidden)))
		if strings.Contains(object.Key+string(content)+string(hidden.Labels.Content)+string(hidden.ByLabel.Content), word) {
			t.Errorf("%s shows the label", object.Key)
		}
	}

	f.takeNewKey()
	if _, err := byLabel(); !errors.Is(err, keyring.ErrKey) {
		t.Errorf("by label with another key: %v", err)
	}
	if total := f.sum(epoch.Truncate(day), f.now); total.CPUSeconds != 3600 {
		t.Errorf("the bill needs no key, but is %+v", total)
	}
	check(t, f.db.DeleteTenant("acme"))
	runForAnHour()
	if got, err := byLabel(); got != ":7200 " {
		t.Errorf("a deleted tenant's: got %q, %v", got, err)
	}
}

func TestTimeAsleepCountsOnceAndApart(t *testing.T) {
	f := newFixture(t)
	s := f.run("a")
	// The first sleep passes a round and a midnight, and the second has no end yet.
	for _, step := range []func(){
		func() { f.db.MeterSleep(s.Subject(), 0) }, f.flush, func() {}, func() {}, func() { f.db.MeterWake(s.Subject()) }, f.flush,
		func() { f.db.MeterSleep(s.Subject(), time.Hour) }, func() {},
	} {
		f.now = f.now.Add(time.Hour)
		step()
	}
	const hour = 3600
	want := api.Amounts{CPUSeconds: 2 * 2 * hour, MemoryByteSeconds: 100 * 2 * hour, AsleepSeconds: 6 * hour, AsleepMemoryByteSeconds: 100 * 6 * hour}
	for range 2 {
		if got := f.sum(epoch, f.now.Add(time.Second)); got != want {
			t.Errorf("the sum is %+v, want %+v", got, want)
		}
		f.flush()
	}
}
