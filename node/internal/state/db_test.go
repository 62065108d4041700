package state

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

func open(t *testing.T, path string) *DB {
	t.Helper()
	db, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func save(t *testing.T, db *DB, tenant, id string) {
	record := &Sandbox{ID: id, Tenant: tenant, State: api.StateRunning}
	if err := db.Save([]*Sandbox{record}, api.Event{Sandbox: id}); err != nil {
		t.Error(err)
	}
}

// A listing and the events after its cursor tell of each sandbox exactly once, however
// the listing falls among the writes, and never of another tenant's.
func TestConcurrentSavesMeetTheListingAtItsCursor(t *testing.T) {
	db := open(t, filepath.Join(t.TempDir(), "db"))
	const count = 200
	var saving sync.WaitGroup
	var list *api.SandboxList
	for i := range count {
		saving.Go(func() { save(t, db, "a", fmt.Sprint(i)) })
		saving.Go(func() { save(t, db, "ab", "theirs") })
		if i == count/2 {
			save(t, db, "a", "middle")
			list, _ = db.List("a", api.ListOptions{Limit: 1000})
		}
	}
	saving.Wait()
	page, err := db.Events("a", list.Cursor)
	seen := map[string]int{}
	for _, s := range list.Sandboxes {
		seen[s.ID]++
	}
	for _, e := range page.Events {
		seen[e.Sandbox]++
	}
	if told := len(list.Sandboxes) + len(page.Events); err != nil || told != count+1 || len(seen) != told || seen["theirs"] != 0 {
		t.Errorf("told of %d sandboxes, %d of them different, with the error %v", told, len(seen), err)
	}
}

func TestCursorsExpire(t *testing.T) {
	db := open(t, filepath.Join(t.TempDir(), "db"))
	db.EventHistory = 3
	for i := range 5 {
		save(t, db, "a", fmt.Sprint(i+1))
	}
	for cursor, want := range map[string]api.Code{
		db.cursor(1): api.CodeCursorExpired, db.cursor(2): "", db.cursor(5): "", db.cursor(6): api.CodeCursorExpired,
		"other-5": api.CodeCursorExpired, "nonsense": api.CodeInvalidRequest,
	} {
		if _, err := db.Events("a", cursor); api.CodeOf(err) != want {
			t.Errorf("the cursor %s gave %v, want the code %q", cursor, err, want)
		}
	}
}

func TestOpenRefusesWhatItCannotUse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	db := open(t, path)
	if _, err := Open(path); err == nil || !strings.Contains(err.Error(), "another node") {
		t.Errorf("a second open gave %v", err)
	}
	_ = db.update(func(tx *bbolt.Tx) error { return tx.Bucket(metaBucket).Put([]byte("format"), []byte("99")) })
	_ = db.Close()
	if _, err := Open(path); err == nil || !strings.Contains(err.Error(), "upgrade Kiln") {
		t.Errorf("a newer format gave %v", err)
	}
}
