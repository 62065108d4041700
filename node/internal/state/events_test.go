package state

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// appendAsRelease1 keeps no index, and only the last events of all tenants together.
func appendAsRelease1(t testing.TB, db *DB, keep uint64, events ...event) {
	check(t, db.update(func(tx *bbolt.Tx) error {
		log := tx.Bucket(eventsBucket)
		for _, e := range events {
			sequence, _ := log.NextSequence()
			e.Cursor = db.cursor(sequence)
			check(t, put(tx, eventsBucket, sequenceKey(sequence), e))
			if sequence > keep {
				check(t, log.Delete([]byte(sequenceKey(sequence-keep))))
			}
		}
		return nil
	}))
}

func appendNow(t testing.TB, db *DB, tenant string, events ...api.Event) {
	check(t, db.update(func(tx *bbolt.Tx) error { return db.appendEvents(tx, tenant, events, nil) }))
}

func cursorsOf(events []api.Event) (cursors []string) {
	for _, e := range events {
		cursors = append(cursors, e.Cursor)
	}
	return cursors
}

func logLength(t *testing.T, db *DB) (length int) {
	check(t, db.bolt.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(eventsBucket).ForEach(func(_, _ []byte) error {
			length++
			return nil
		})
	}))
	return length
}

// One tenant has most of the events. Each must read as if it were alone on the node.
func TestEventsAgainstAModel(t *testing.T) {
	const keep = 12
	random, start := rand.New(rand.NewPCG(1, 2)), time.Now().UTC()
	db := open(t, filepath.Join(t.TempDir(), "db"))
	db.EventHistory, db.bolt.NoSync = keep, true
	tenants, ids := []string{"a", "ab", "loud"}, []string{"s", "s0", "t"}
	all := map[string][]api.Event{} // of each tenant, with those that have been dropped
	for newest := uint64(1); newest <= 600; newest++ {
		tenant := tenants[min(random.IntN(12), 2)]
		if random.IntN(150) == 0 {
			check(t, db.DeleteTenant(tenant))
			delete(all, tenant)
		}
		e := api.Event{Cursor: db.cursor(newest), Sandbox: ids[random.IntN(len(ids))], Time: start.Add(time.Duration(newest))}
		appendNow(t, db, tenant, e)
		all[tenant] = append(all[tenant], e)

		total := 0
		for _, tenant := range tenants {
			kept := all[tenant][max(len(all[tenant])-keep, 0):]
			total += len(kept)

			id, limit := ids[random.IntN(len(ids))], 1+random.IntN(keep)
			want := slices.DeleteFunc(slices.Clone(kept), func(e api.Event) bool { return e.Sandbox != id })
			got, err := db.History(tenant, id, limit)
			if want = want[max(len(want)-limit, 0):]; err != nil || !slices.Equal(cursorsOf(got), cursorsOf(want)) {
				t.Fatalf("the history of %s/%s is %v, %v; want %v", tenant, id, cursorsOf(got), err, cursorsOf(want))
			}

			after := random.Uint64N(newest + 1)
			since := start.Add(time.Duration(after + 1))
			want = slices.DeleteFunc(slices.Clone(all[tenant]), func(e api.Event) bool { return e.Time.Before(since) })
			page, err := db.Events(tenant, db.cursor(after))
			if len(want) > keep && api.CodeOf(err) != api.CodeCursorExpired || len(want) <= keep && (err != nil || !slices.Equal(cursorsOf(page.Events), cursorsOf(want))) {
				t.Fatalf("the events of %s after %d are %v, %v; there were %v", tenant, after, cursorsOf(page.Events), err, cursorsOf(want))
			}

			// A time cannot tell which side of it the newest dropped event was on.
			cursor, err := db.CursorAt(since)
			check(t, err)
			page, err = db.Events(tenant, cursor)
			if err != nil && len(want) < keep || err == nil && !slices.Equal(cursorsOf(page.Events), cursorsOf(want)) {
				t.Fatalf("the events of %s since %d are %v, %v; there were %v", tenant, after, cursorsOf(page.Events), err, cursorsOf(want))
			}
		}
		if got := logLength(t, db); got != total {
			t.Fatalf("the log has %d events, want %d", got, total)
		}
	}
}

func TestPagesOfEventsMeet(t *testing.T) {
	db := open(t, filepath.Join(t.TempDir(), "db"))
	appendNow(t, db, "a", make([]api.Event, 2*eventPageSize+1)...)
	appendNow(t, db, "b", api.Event{})
	var lengths []int
	for page := (EventPage{Cursor: db.cursor(0)}); page.Changed == nil; lengths = append(lengths, len(page.Events)) {
		var err error
		page, err = db.Events("a", page.Cursor)
		check(t, err)
	}
	if !slices.Equal(lengths, []int{eventPageSize, eventPageSize, 1}) {
		t.Errorf("the pages have %v events", lengths)
	}
}

// An appliance whose update is undone has release 1 write to the file again.
func TestTheEventsOfRelease1AreRead(t *testing.T) {
	db := open(t, filepath.Join(t.TempDir(), "db"))
	mine, blank := event{api.Event{Sandbox: "s"}, "a"}, event{}
	expect := func(oldest uint64, sequences ...uint64) {
		t.Helper()
		var want []string
		for _, sequence := range sequences {
			want = append(want, db.cursor(sequence))
		}
		history, err := db.History("a", "s", 100)
		check(t, err)
		page, err := db.Events("a", db.cursor(oldest))
		check(t, err)
		if !slices.Equal(cursorsOf(history), want) || !slices.Equal(cursorsOf(page.Events), want) {
			t.Errorf("the history is %v and the stream %v, want %v", cursorsOf(history), cursorsOf(page.Events), want)
		}
		if _, err := db.Events("a", db.cursor(oldest-1)); api.CodeOf(err) != api.CodeCursorExpired {
			t.Errorf("a cursor before an event that is lost gave %v", err)
		}
	}
	appendAsRelease1(t, db, 4, mine, mine, mine, blank, mine, mine)
	expect(2, 3, 5, 6)
	appendNow(t, db, "a", mine.Event)
	expect(2, 3, 5, 6, 7)
	appendAsRelease1(t, db, 4, mine, mine)
	expect(5, 6, 7, 8, 9)

	appendAsRelease1(t, db, 4, mine)
	check(t, db.DeleteTenant("a"))
	if history, err := db.History("a", "s", 100); history != nil || err != nil || logLength(t, db) != 0 {
		t.Errorf("a deleted tenant leaves %v, %v, and %d events in the log", history, err, logLength(t, db))
	}
}

// BenchmarkHistory reads ten events of a sandbox, beside a hundred of other sandboxes and beside
// a full log. It also times the first read of that log, which indexes it.
func BenchmarkHistory(b *testing.B) {
	var dbs [2]*DB
	var indexing time.Duration
	for i, others := range []int{100, 99_990} {
		db, err := Open(filepath.Join(b.TempDir(), "db"))
		check(b, err)
		defer db.Close()
		var events []event
		for n := range others + 10 {
			e := event{api.Event{Sandbox: fmt.Sprint(rand.Uint64()), Type: api.EventCreated, Time: time.Now()}, "a"}
			if n%(others/10+1) == 0 {
				e.Sandbox = "5"
			}
			events = append(events, e)
		}
		appendAsRelease1(b, db, db.EventHistory, events...)
		start := time.Now()
		check(b, db.update(db.indexEvents))
		dbs[i], indexing = db, time.Since(start)
	}
	var took [2]time.Duration
	for b.Loop() {
		for i, db := range dbs {
			start := time.Now()
			if events, err := db.History("a", "5", api.MaxHistory); len(events) != 10 {
				b.Fatal(len(events), err)
			}
			took[i] += time.Since(start)
		}
	}
	b.ReportMetric(float64(took[1])/float64(took[0]), "full/empty")
	b.ReportMetric(indexing.Seconds(), "indexing-s")
}
