// Package store keeps named objects in a folder or an S3 bucket, with the
// conditional writes on which ownership and garbage collection rest.
package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

var (
	// ErrNotFound means that the store answered, and has no such object.
	ErrNotFound = errors.New("not in the store")
	// ErrConflict means that a conditional write found another version.
	ErrConflict = errors.New("changed in the store by another writer")
	// ErrUnavailable means that the store is down, absent, stalled, full or refuses this
	// client. A write that fails with it may have taken effect.
	ErrUnavailable = errors.New("the store is unavailable")
)

// MaxSize is the size of the largest object. Objects pass through memory whole.
const MaxSize = 256 << 20

// patience is how long a call may go without progress.
const patience = 12 * time.Second

// A Version identifies an object's content. Equal content has equal versions, so
// a writer that must notice every change puts a counter in the object.
type Version string

// Absent is the version of an object that does not exist.
const Absent Version = ""

// An Object is an entry of a listing.
type Object struct {
	Key      string
	Size     int64
	Modified time.Time
}

// A Store holds objects under keys: names of letters, digits, '.', '_' and '-',
// none starting with a dot, joined by slashes. No key may be the folder of
// another. A write is atomic, and durable and visible to every reader when it
// returns. A call whose context ends returns the context's error.
type Store interface {
	// Get returns a whole object.
	Get(ctx context.Context, key string) ([]byte, Version, error)
	// GetRange returns length bytes from offset, or fewer if the object ends first.
	GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error)
	// Put creates or replaces an object.
	Put(ctx context.Context, key string, data []byte) error
	// PutIf writes only if the object is at the given version, or Absent. When a
	// reply is lost the write is repeated and may meet itself: after ErrConflict,
	// read the object to see whose it is.
	PutIf(ctx context.Context, key string, data []byte, version Version) (Version, error)
	// Delete removes an object, if it exists.
	Delete(ctx context.Context, key string) error
	// List returns, sorted, the objects whose keys start with prefix. It is not a
	// view of one instant, but it has every object that exists throughout the call.
	List(ctx context.Context, prefix string) ([]Object, error)
}

// Open returns the store at file://DIR or s3://BUCKET/PREFIX. It creates the
// folder if need be, and makes no network call.
func Open(url string, s3 S3Options) (Store, error) {
	s, err := open(url, s3)
	if f, ok := s.(*folder); ok {
		err = f.create()
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func open(url string, s3 S3Options) (Store, error) {
	url = strings.TrimSpace(url)
	if dir, ok := strings.CutPrefix(url, "file://"); ok && dir != "" {
		return openFolder(dir)
	}
	if strings.HasPrefix(url, "s3://") {
		return openBucket(url, s3)
	}
	return nil, errors.New("the store's URL must be file://DIR or s3://BUCKET/PREFIX")
}

// ValidName reports whether name may stand between the slashes of a key.
func ValidName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	return name != "" && len(name) <= 255 && name[0] != '.' && strings.Trim(name, allowed) == ""
}

func checkKey(key string) error {
	for name := range strings.SplitSeq(key, "/") {
		if !ValidName(name) {
			return fmt.Errorf("%q is not a valid key for the store", key)
		}
	}
	return nil
}

// checkPrefix accepts whatever a key can start with.
func checkPrefix(prefix string) error {
	if checkKey(prefix+"x") != nil {
		return fmt.Errorf("%q is not a valid prefix for the store", prefix)
	}
	return nil
}

func checkSize(key string, size int64) error {
	if size > MaxSize {
		return fmt.Errorf("%s has %d bytes, and an object may have at most %d", key, size, MaxSize)
	}
	return nil
}

func checkRange(key string, offset, length int64) error {
	if offset < 0 || length <= 0 || length > MaxSize {
		return fmt.Errorf("%s: cannot read %d bytes at %d", key, length, offset)
	}
	return checkKey(key)
}
