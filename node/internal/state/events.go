package state

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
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

func (db *DB) appendEvents(tx *bbolt.Tx, tenant string, events []api.Event, webhooks *poster) error {
	bucket := tx.Bucket(eventsBucket)
	for _, e := range events {
		sequence, err := bucket.NextSequence()
		if err != nil {
			return err
		}
		e.Cursor = db.cursor(sequence)
		if err := cmp.Or(put(tx, eventsBucket, sequenceKey(sequence), event{e, tenant}), webhooks.post(e)); err != nil {
			return err
		}
	}
	return db.indexEvents(tx)
}

// readEvent returns nil if the log no longer has that event of a tenant's. The index may still
// name one that release 1 has removed, after an update was undone.
func readEvent(tx *bbolt.Tx, tenant string, key []byte) (*api.Event, error) {
	content := tx.Bucket(eventsBucket).Get(key)
	if content == nil {
		return nil, nil
	}
	var e event
	if err := json.Unmarshal(content, &e); err != nil || e.Tenant != tenant {
		return nil, err
	}
	return &e.Event, nil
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
	err = db.viewEvents(func(tx *bbolt.Tx) error {
		newest, index := tx.Bucket(eventsBucket).Sequence(), findIndex(tx, tenant)
		sequence, err := db.parseCursor(after, newest)
		if err != nil {
			return err
		}
		if sequence < dropped(tx, index) {
			return expired(after)
		}
		if page.Cursor = db.cursor(newest); index == nil {
			return nil
		}
		keys := index.inOrder.Cursor()
		for key, _ := keys.Seek([]byte(sequenceKey(sequence + 1))); key != nil; key, _ = keys.Next() {
			if len(page.Events) == eventPageSize {
				page.Cursor, page.Changed = page.Events[eventPageSize-1].Cursor, nil
				break
			}
			e, err := readEvent(tx, tenant, key)
			if e == nil {
				return cmp.Or(err, expired(after))
			}
			page.Events = append(page.Events, *e)
		}
		return nil
	})
	return page, err
}

// History returns the latest events of a tenant's sandbox, oldest first, and at most limit of
// them. The sandbox may have left or been deleted.
func (db *DB) History(tenant, id string, limit int) (events []api.Event, err error) {
	err = db.viewEvents(func(tx *bbolt.Tx) error {
		index := findIndex(tx, tenant)
		if index == nil {
			return nil
		}
		prefix, keys := sandboxKey(id, nil), index.bySandbox.Cursor()
		last := keys.Prev
		if beyond, _ := keys.Seek(sandboxKey(id, []byte{0xff})); beyond == nil {
			last = keys.Last
		}
		for key, _ := last(); bytes.HasPrefix(key, prefix) && len(events) < limit; key, _ = keys.Prev() {
			e, err := readEvent(tx, tenant, key[len(prefix):])
			if e == nil {
				return err
			}
			events = append(events, *e)
		}
		return nil
	})
	slices.Reverse(events)
	return events, err
}

// CursorAt returns the cursor from which Events gives what has happened since a time. It has
// expired for a tenant that may have lost any of that.
func (db *DB) CursorAt(since time.Time) (cursor string, err error) {
	err = db.viewEvents(func(tx *bbolt.Tx) error {
		log := tx.Bucket(eventsBucket)
		cursor = db.cursor(uint64(sort.Search(int(log.Sequence()), func(i int) bool {
			var e event
			key, content := log.Cursor().Seek([]byte(sequenceKey(uint64(i) + 1)))
			return key == nil || json.Unmarshal(content, &e) == nil && !e.Time.Before(since)
		})))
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
