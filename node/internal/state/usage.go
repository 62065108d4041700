package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
)

// Usage passes through three buckets, each step in one transaction, so that it is
// always in exactly one. They are made on first use.
var (
	metersBucket = []byte("meters") // subject; spans that are still open
	spansBucket  = []byte("spans")  // sequence number, or subject for egress; spans that have ended
	outboxBucket = []byte("outbox") // id; batches that the store may lack. Its sequence is the last round.
)

// A Subject is what usage is counted for: a sandbox, a template or a volume.
type Subject struct {
	Tenant   string `json:"tenant"`
	Sandbox  string `json:"sandbox,omitempty"`
	Template string `json:"template,omitempty"`
	Volume   string `json:"volume,omitempty"`
}

func (s Subject) key() string {
	if s.Volume != "" {
		return s.Tenant + "///" + s.Volume
	}
	return s.Tenant + "/" + s.Sandbox + "/" + s.Template
}

// A Level is what a subject holds.
type Level struct {
	CPUs        int   `json:"cpus,omitempty"`
	MemoryBytes int64 `json:"memory_bytes,omitempty"`
	StoredBytes int64 `json:"stored_bytes,omitempty"`
}

// A Span is a time through which a subject held one level. A span of no length
// stands for bytes that were sent, the last of them at that instant.
type Span struct {
	Subject
	// Labels are those that the sandbox had meanwhile, or the build.
	Labels map[string]string `json:"labels,omitempty"`
	Start  time.Time         `json:"start"`
	End    time.Time         `json:"end"`
	Level
	// Asleep is the part of it through which a running sandbox slept.
	Asleep      time.Duration `json:"asleep_nanos,omitempty"`
	EgressBytes int64         `json:"egress_bytes,omitempty"`
}

// A Batch is one tenant's spans of one round and one day. It never changes, and
// the same JSON goes into the store.
type Batch struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	Node   string `json:"node"`
	// Round rises each time that the node seals its spans.
	Round uint64 `json:"round"`
	Spans []Span `json:"spans"`
}

// Subject names the sandbox.
func (s *Sandbox) Subject() Subject { return Subject{Tenant: s.Tenant, Sandbox: s.ID} }

// Level is what the sandbox holds.
func (s *Sandbox) Level() (level Level) {
	if s.State == api.StateRunning {
		level.CPUs, level.MemoryBytes = s.CPUs, s.MemoryBytes
	}
	for _, snapshot := range s.Snapshots() {
		level.StoredBytes += snapshot.Bytes
	}
	return level
}

// updateUsage is update with the buckets in place.
func (db *DB) updateUsage(change func(*bbolt.Tx) error) error {
	return db.update(func(tx *bbolt.Tx) error {
		for _, name := range [][]byte{metersBucket, spansBucket, outboxBucket} {
			if _, err := tx.CreateBucketIfNotExists(name); err != nil {
				return err
			}
		}
		return change(tx)
	})
}

// readSpan returns the zero span if there is none.
func readSpan(tx *bbolt.Tx, bucket []byte, key string) (span Span, err error) {
	if content := tx.Bucket(bucket).Get([]byte(key)); content != nil {
		err = json.Unmarshal(content, &span)
	}
	return span, err
}

// meter makes level and labels hold from now on.
func (db *DB) meter(tx *bbolt.Tx, subject Subject, level Level, labels map[string]string) error {
	open, err := readSpan(tx, metersBucket, subject.key())
	if err != nil || open.Level == level && (level == Level{} || maps.Equal(open.Labels, labels)) {
		return err
	}
	return db.turn(tx, open, Span{Subject: subject, Labels: labels, Start: db.Now().UTC(), Level: level})
}

// turn ends an open span and opens the next. If the clock has gone back, time that
// was already counted is not counted again.
func (db *DB) turn(tx *bbolt.Tx, open, next Span) error {
	if !next.Start.After(open.Start) {
		next.Start = open.Start
	} else if open.Level != (Level{}) {
		if err := addSpan(tx, db.sleeps.closed(open, next.Start)); err != nil {
			return err
		}
	}
	if next.Level == (Level{}) {
		return tx.Bucket(metersBucket).Delete([]byte(next.key()))
	}
	return put(tx, metersBucket, next.key(), next)
}

func addSpan(tx *bbolt.Tx, ended Span) error {
	sequence, err := tx.Bucket(spansBucket).NextSequence()
	return errors.Join(err, put(tx, spansBucket, sequenceKey(sequence), ended))
}

// Meter sets a template's level. Save sets a sandbox's.
func (db *DB) Meter(subject Subject, level Level) error {
	return db.updateUsage(func(tx *bbolt.Tx) error { return db.meter(tx, subject, level, nil) })
}

// EndSpan counts a span that no meter has followed, from its start until now.
func (db *DB) EndSpan(span Span) error {
	if span.End, span.Labels = db.Now().UTC(), countedLabels(span.Labels); !span.End.After(span.Start) {
		return nil
	}
	return db.updateUsage(func(tx *bbolt.Tx) error { return addSpan(tx, span) })
}

// MeterLostVM is for a VM that ended at a time unknown. It is counted only until it
// was last seen to run.
func (db *DB) MeterLostVM(s *Sandbox) error {
	return db.updateUsage(func(tx *bbolt.Tx) error {
		open, err := readSpan(tx, metersBucket, s.Subject().key())
		if err != nil {
			return err
		}
		return db.turn(tx, open, Span{Subject: s.Subject(), Labels: open.Labels, Start: open.Start, Level: Level{StoredBytes: open.StoredBytes}})
	})
}

// AddEgress counts bytes that were sent just now.
func (db *DB) AddEgress(sent map[Subject]int64) error {
	return db.updateUsage(func(tx *bbolt.Tx) error {
		now := db.Now().UTC()
		for subject, bytes := range sent {
			earlier, err := readSpan(tx, spansBucket, subject.key())
			span := Span{Subject: subject, Labels: labelsOf(tx, subject), Start: now, End: now, EgressBytes: earlier.EgressBytes + bytes}
			if err := errors.Join(err, put(tx, spansBucket, subject.key(), span)); err != nil {
				return err
			}
		}
		return nil
	})
}

// labelsOf returns a sandbox's last labels, even if it has just been deleted.
func labelsOf(tx *bbolt.Tx, subject Subject) map[string]string {
	if open, _ := readSpan(tx, metersBucket, subject.key()); open.Subject == subject || subject.Sandbox == "" {
		return open.Labels
	}
	cursor := tx.Bucket(spansBucket).Cursor()
	for key, content := cursor.Last(); key != nil; key, content = cursor.Prev() {
		var span Span
		if bytes.Contains(content, []byte(subject.Sandbox)) && json.Unmarshal(content, &span) == nil && span.Subject == subject {
			return span.Labels
		}
	}
	return nil
}

// MaxRestingSealed is how many meters of stored bytes alone one round seals. Beyond
// that they take turns, since creates wait for a round to be committed.
const MaxRestingSealed = 250

// dueMeters returns the meters of all that runs, and those of the rest whose turn it is.
func (db *DB) dueMeters(tx *bbolt.Tx) (due []Span, err error) {
	var running, next, again [][]byte
	_ = tx.Bucket(metersBucket).ForEach(func(key, content []byte) error {
		switch {
		case bytes.Contains(content, []byte(`"cpus":`)):
			running = append(running, content)
		case string(key) > db.lastSealed && len(next) < MaxRestingSealed:
			next = append(next, content)
		case string(key) <= db.lastSealed && len(again) < MaxRestingSealed:
			again = append(again, content)
		}
		return nil
	})
	resting := append(next, again...)
	for _, content := range append(running, resting[:min(len(resting), MaxRestingSealed)]...) {
		var span Span
		if err := json.Unmarshal(content, &span); err != nil {
			return nil, fmt.Errorf("a record in %s is damaged: %w", metersBucket, err)
		}
		if due = append(due, span); span.CPUs == 0 {
			db.lastSealed = span.key()
		}
	}
	return due, nil
}

// SealUsage ends the spans that are due at this instant, and puts all that have ended
// in the outbox as the batches that group makes of them.
func (db *DB) SealUsage(group func([]Span) []Batch) error {
	return db.updateUsage(func(tx *bbolt.Tx) error {
		now := db.Now().UTC()
		tx.OnCommit(func() { db.sleeps.forget(now) })
		meters, err := db.dueMeters(tx)
		for _, open := range meters {
			next := open
			next.Start = now
			err = errors.Join(err, db.turn(tx, open, next))
		}
		if err != nil {
			return err
		}
		spans, err := readAll[Span](tx, spansBucket)
		if err != nil {
			return err
		}
		// Following the clock keeps rounds rising even if an old copy of the file is put back.
		outbox := tx.Bucket(outboxBucket)
		round := max(outbox.Sequence()+1, uint64(max(now.Unix(), 0)))
		for _, batch := range group(spans) {
			batch.Round = round
			err = errors.Join(err, put(tx, outboxBucket, batch.ID, batch))
		}
		if err := errors.Join(err, outbox.SetSequence(round), tx.DeleteBucket(spansBucket)); err != nil {
			return err
		}
		_, err = tx.CreateBucket(spansBucket)
		return err
	})
}

// Outbox returns up to limit of the batches that the store may lack.
func (db *DB) Outbox(limit int) (batches []Batch, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(outboxBucket)
		if bucket == nil {
			return nil
		}
		cursor := bucket.Cursor()
		for key, content := cursor.First(); key != nil && len(batches) < limit; key, content = cursor.Next() {
			var batch Batch
			if err := json.Unmarshal(content, &batch); err != nil {
				return fmt.Errorf("the record %s/%s is damaged: %w", outboxBucket, key, err)
			}
			batches = append(batches, batch)
		}
		return nil
	})
	return batches, err
}

// Shipped takes a batch out of the outbox.
func (db *DB) Shipped(id string) error { return db.delete(outboxBucket, id) }

// LocalUsage is the node's usage at one instant, less what has left the outbox.
type LocalUsage struct {
	Now time.Time
	// Open has the spans that go on, as far as Now. Neither it nor Ended is in any batch up to Round.
	Open, Ended []Span
	Outbox      []Batch
	Round       uint64
}

// LocalUsage reads it.
func (db *DB) LocalUsage() (local LocalUsage, err error) {
	err = db.bolt.View(func(tx *bbolt.Tx) error {
		if outbox := tx.Bucket(outboxBucket); outbox != nil {
			local.Round = outbox.Sequence()
		}
		var errs [3]error
		local.Open, errs[0] = readAll[Span](tx, metersBucket)
		local.Ended, errs[1] = readAll[Span](tx, spansBucket)
		local.Outbox, errs[2] = readAll[Batch](tx, outboxBucket)
		return errors.Join(errs[:]...)
	})
	local.Now = db.Now().UTC()
	for i, open := range local.Open {
		local.Open[i] = db.sleeps.closed(open, local.Now)
	}
	return local, err
}
