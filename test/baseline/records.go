package baseline

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"
)

// record finds a sandbox in the database of a stopped node.
func record(path, id string, use func(bucket *bbolt.Bucket, content []byte) error) error {
	db, err := bbolt.Open(path, 0o600, nil)
	if err != nil {
		return err
	}
	return errors.Join(db.Update(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket([]byte("sandboxes"))
		cursor := bucket.Cursor()
		for key, content := cursor.First(); key != nil; key, content = cursor.Next() {
			if bytes.Contains(content, []byte(`"id":"`+id+`"`)) {
				return use(bucket, bytes.Clone(content))
			}
		}
		return fmt.Errorf("%s has no sandbox %s", path, id)
	}), db.Close())
}

// Token reads what a sandbox's guest agent answers to.
func Token(path, id string) (string, error) {
	var sandbox struct{ Identity struct{ Token string } }
	err := record(path, id, func(_ *bbolt.Bucket, content []byte) error { return json.Unmarshal(content, &sandbox) })
	return sandbox.Identity.Token, err
}

// Multiply copies the record of one of the default tenant's paused sandboxes, and its
// open span of usage, until there are count. The copies name the same snapshot.
func Multiply(path, id string, count int) error {
	return record(path, id, func(bucket *bbolt.Bucket, content []byte) error {
		var fields map[string]any
		if err := json.Unmarshal(content, &fields); err != nil {
			return err
		}
		meters := bucket.Tx().Bucket([]byte("meters"))
		span := bytes.Clone(meters.Get([]byte("default/" + id + "/")))
		for range count - 1 {
			sequence, err := bucket.NextSequence()
			if err != nil {
				return err
			}
			twin := fmt.Sprintf("%08d%s", sequence, id[8:])
			fields["id"], fields["sequence"] = twin, sequence
			content, err := json.Marshal(fields)
			if err := errors.Join(err,
				bucket.Put(fmt.Appendf(nil, "default/%016x", sequence), content),
				meters.Put([]byte("default/"+twin+"/"), bytes.ReplaceAll(span, []byte(id), []byte(twin))),
			); err != nil {
				return err
			}
		}
		return nil
	})
}
