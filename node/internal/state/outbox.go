package state

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"
	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

// An event enters the outbox of each webhook that wants it in the commit that makes it, so no
// crash can come between the two.

var (
	// outboxesBucket has a bucket for each Outbox, whose sequence is its size in bytes. A key is
	// the time at which a delivery is due, and its event's id.
	outboxesBucket = []byte("webhook-outboxes-1")
	// droppedKey counts those that have made way. It sorts after all others.
	droppedKey = []byte("~dropped")
)

// MaxOutbox bounds an outbox in bytes.
const MaxOutbox = 32 << 20

// An Outbox holds what this node has yet to deliver to one webhook.
type Outbox struct{ Tenant, Webhook string }

func (o Outbox) name() []byte { return []byte(o.Tenant + "/" + o.Webhook) }

// in returns nil for an outbox that has never had anything.
func (o Outbox) in(tx *bbolt.Tx) *bbolt.Bucket {
	if all := tx.Bucket(outboxesBucket); all != nil {
		return all.Bucket(o.name())
	}
	return nil
}

// A Delivery is one event in an outbox.
type Delivery struct {
	Event    api.WebhookEvent `json:"event"`
	Attempts int              `json:"attempts,omitempty"`
	// Again, given to Settle, is when to try next. Zero ends the delivery.
	Again time.Time `json:"-"`

	key []byte
}

func dueKey(due time.Time) string { return sequenceKey(uint64(due.UnixNano())) }

// A poster fills the outboxes of one tenant within a commit. For a tenant with no webhooks it
// is nil, and does nothing.
type poster struct {
	db        *DB
	tx        *bbolt.Tx
	tenant    Tenant
	sandboxes map[string]*Sandbox
}

func (db *DB) posterFor(tx *bbolt.Tx, tenant string) *poster {
	content := tx.Bucket(tenantsBucket).Get([]byte(tenant))
	if !bytes.Contains(content, []byte(`"webhooks":`)) {
		return nil
	}
	p := &poster{db: db, tx: tx, sandboxes: map[string]*Sandbox{}}
	_ = json.Unmarshal(content, &p.tenant) // the node would not have started with one that is damaged
	return p
}

// note takes a record that is about to be saved. A tombstone says nothing, so the record that it
// replaces stands in for it.
func (p *poster) note(s *Sandbox, records *bbolt.Bucket, key string) {
	if p == nil {
		return
	}
	if p.sandboxes[s.ID] = s; s.State == Deleted {
		p.sandboxes[s.ID] = &Sandbox{}
		_ = json.Unmarshal(records.Get([]byte(key)), p.sandboxes[s.ID]) // the event is worth delivering without it
	}
}

// post takes an event that has its cursor.
func (p *poster) post(e api.Event) error {
	if p == nil {
		return nil
	}
	d := Delivery{Event: api.WebhookEvent{
		// The time tells two events apart even after a database has been restored.
		ID: uuid.NewSHA1(uuid.Nil, fmt.Append(nil, e.Cursor, e.Time.UnixNano())).String(), Type: e.Type, Timestamp: e.Time,
		Data: api.WebhookData{Tenant: p.tenant.Name, Node: p.db.NodeID, Sandbox: e.Sandbox, Volume: e.Volume, State: e.State, Checkpoint: e.Checkpoint, Reason: e.Reason},
	}}
	if s := p.sandboxes[e.Sandbox]; s != nil {
		s.describe(&d.Event)
	}
	all, err := p.tx.CreateBucketIfNotExists(outboxesBucket)
	for _, w := range p.tenant.Webhooks {
		if err != nil || !w.wants(e.Type) {
			continue
		}
		var box *bbolt.Bucket
		if box, err = all.CreateBucketIfNotExists(Outbox{p.tenant.Name, w.ID}.name()); err == nil {
			err = errors.Join(enqueue(box, d, e.Time), trimOutbox(box))
		}
		p.tx.OnCommit(p.db.signalPosted)
	}
	return err
}

func enqueue(box *bbolt.Bucket, d Delivery, due time.Time) error {
	content, err := json.Marshal(d)
	return errors.Join(err, box.Put([]byte(dueKey(due)+d.Event.ID), content), box.SetSequence(box.Sequence()+uint64(len(content))))
}

func dequeue(box *bbolt.Bucket, key []byte) error {
	return errors.Join(box.SetSequence(box.Sequence()-uint64(len(box.Get(key)))), box.Delete(key))
}

func trimOutbox(box *bbolt.Bucket) error {
	for box.Sequence() > MaxOutbox {
		first, _ := box.Cursor().First()
		if err := errors.Join(dequeue(box, bytes.Clone(first)), box.Put(droppedKey, binary.AppendUvarint(nil, droppedFrom(box)+1))); err != nil {
			return err
		}
	}
	return nil
}

func droppedFrom(box *bbolt.Bucket) uint64 {
	count, _ := binary.Uvarint(box.Get(droppedKey))
	return count
}

func (db *DB) signalPosted() {
	select {
	case db.posted <- struct{}{}:
	default:
	}
}

// Outboxes is the deliveries of a node.
type Outboxes struct{ db *DB }

// Outboxes returns the node's.
func (db *DB) Outboxes() Outboxes { return Outboxes{db} }

// Posted yields after a commit that has added to any, for one reader.
func (o Outboxes) Posted() <-chan struct{} { return o.db.posted }

// Next says of each outbox when its next delivery is due. That is zero for an empty one.
func (o Outboxes) Next() (map[Outbox]time.Time, error) {
	next := map[Outbox]time.Time{}
	return next, o.db.bolt.View(func(tx *bbolt.Tx) error {
		all := tx.Bucket(outboxesBucket)
		if all == nil {
			return nil
		}
		return all.ForEachBucket(func(name []byte) error {
			var due time.Time
			if first, _ := all.Bucket(name).Cursor().First(); first != nil && !bytes.Equal(first, droppedKey) {
				due = time.Unix(0, int64(sequenceOf(first[:len(sequenceKey(0))])))
			}
			tenant, webhook, _ := strings.Cut(string(name), "/")
			next[Outbox{tenant, webhook}] = due
			return nil
		})
	})
}

// Due returns up to limit of the deliveries that are due, the longest due first.
func (o Outboxes) Due(of Outbox, limit int) (due []Delivery, err error) {
	end := dueKey(o.db.Now().Add(1))
	err = o.db.bolt.View(func(tx *bbolt.Tx) error {
		box := of.in(tx)
		if box == nil {
			return nil
		}
		cursor := box.Cursor()
		for key, content := cursor.First(); key != nil && string(key) < end && len(due) < limit; key, content = cursor.Next() {
			d := Delivery{key: bytes.Clone(key)}
			if err := json.Unmarshal(content, &d); err != nil {
				return err
			}
			due = append(due, d)
		}
		return nil
	})
	return due, err
}

// Settle ends or puts off deliveries that Due has given.
func (o Outboxes) Settle(of Outbox, tried []Delivery) error {
	return o.db.update(func(tx *bbolt.Tx) (err error) {
		box := of.in(tx)
		for _, d := range tried {
			if box == nil || box.Get(d.key) == nil {
				continue // it has been dropped meanwhile
			}
			if err = errors.Join(err, dequeue(box, d.key)); !d.Again.IsZero() {
				err = errors.Join(err, enqueue(box, d, d.Again))
			}
		}
		return err
	})
}

// Count returns how many deliveries an outbox has, and how many it has dropped for lack of room.
func (o Outboxes) Count(of Outbox) (pending, dropped int, err error) {
	err = o.db.bolt.View(func(tx *bbolt.Tx) error {
		if box := of.in(tx); box != nil {
			dropped = int(droppedFrom(box))
			pending = box.Stats().KeyN - min(dropped, 1)
		}
		return nil
	})
	return pending, dropped, err
}

// Remove deletes an outbox.
func (o Outboxes) Remove(of Outbox) error {
	return o.db.update(func(tx *bbolt.Tx) error {
		if of.in(tx) == nil {
			return nil
		}
		return tx.Bucket(outboxesBucket).DeleteBucket(of.name())
	})
}
