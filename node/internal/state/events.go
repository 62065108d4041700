package state

import (
	"encoding/json"
	"sort"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

type event struct {
	api.Event
	Tenant string `json:"tenant"`
}

// A cursor names the node, so that another node refuses it instead of misreading it.
func (db *DB) cursor(sequence uint64) string {
	return db.NodeID + "-" + strconv.FormatUint(sequence, 10)
}

func (db *DB) appendEvents(tx *bbolt.Tx, tenant string, events []api.Event) error {
	bucket := tx.Bucket(eventsBucket)
	for _, e := range events {
		sequence, err := bucket.NextSequence()
		if err != nil {
			return err
		}
		e.Cursor = db.cursor(sequence)
		if err := put(tx, eventsBucket, sequenceKey(sequence), event{e, tenant}); err != nil {
			return err
		}
		if sequence > db.EventHistory {
			if err := bucket.Delete([]byte(sequenceKey(sequence - db.EventHistory))); err != nil {
				return err
			}
		}
	}
	return nil
}

// EventPage is a stretch of the log.
type EventPage struct {
	Events []api.Event
	// Cursor is where the page ends.
	Cursor string
	// Changed is nil if the log goes on past the page. Otherwise it is closed when
	// there may be more.
	Changed <-chan struct{}
}

const eventPageSize = 1000

// Events returns a tenant's events after a cursor. An empty cursor means now.
func (db *DB) Events(tenant, after string) (page EventPage, err error) {
	db.mu.Lock()
	page.Changed = db.changed
	db.mu.Unlock()
	err = db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(eventsBucket)
		newest := bucket.Sequence()
		sequence, err := db.parseCursor(after, newest)
		if err != nil {
			return err
		}
		if newest-sequence > eventPageSize {
			newest, page.Changed = sequence+eventPageSize, nil
		}
		page.Cursor = db.cursor(newest)
		for sequence++; sequence <= newest; sequence++ {
			content := bucket.Get([]byte(sequenceKey(sequence)))
			if content == nil {
				return expired(after)
			}
			var e event
			if err := json.Unmarshal(content, &e); err != nil {
				return err
			}
			if e.Tenant == tenant {
				page.Events = append(page.Events, e.Event)
			}
		}
		return nil
	})
	return page, err
}

// CursorAt returns the cursor from which Events gives what has happened since a time.
func (db *DB) CursorAt(since time.Time) (cursor string, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(eventsBucket)
		// The events that are no longer kept count as earlier.
		earlier := uint64(sort.Search(int(bucket.Sequence()), func(i int) bool {
			var e event
			return json.Unmarshal(bucket.Get([]byte(sequenceKey(uint64(i)+1))), &e) == nil && !e.Time.Before(since)
		}))
		if cursor = db.cursor(earlier); earlier > 0 && bucket.Get([]byte(sequenceKey(earlier))) == nil {
			return expired(db.cursor(earlier - 1))
		}
		return nil
	})
	return cursor, err
}

func (db *DB) parseCursor(cursor string, newest uint64) (uint64, error) {
	if cursor == "" {
		return newest, nil
	}
	node, number, _ := strings.Cut(cursor, "-")
	sequence, err := strconv.ParseUint(number, 10, 64)
	if err != nil {
		return 0, api.Errorf(api.CodeInvalidRequest, "%q is not a cursor; take one from an event or from a listing of sandboxes", cursor)
	}
	if node != db.NodeID || sequence > newest {
		return 0, expired(cursor)
	}
	return sequence, nil
}

func expired(cursor string) error {
	return api.Errorf(api.CodeCursorExpired, "this node no longer has the events after the cursor %s, or never had them; list the sandboxes again and follow the listing's cursor", cursor)
}
