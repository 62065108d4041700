package store

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"
)

// nullVersion is the id of what was written while versioning was off. The next such
// write takes the id over.
const nullVersion = "null"

// A versioner is a store that may keep what has been replaced or deleted.
type versioner interface {
	removeVersions(ctx context.Context, prefix string, doomed func(minio.ObjectInfo) bool) error
}

// Erase removes the versions that a bucket keeps of the deleted objects under a prefix.
// Nothing may be writing there. It fails if any may be left.
func Erase(ctx context.Context, s Store, prefix string) error {
	v, ok := s.(versioner)
	if !ok {
		return nil
	}
	err := v.removeVersions(ctx, prefix, func(minio.ObjectInfo) bool { return true })
	if reply, refused := refusal(err); refused {
		return fmt.Errorf("the bucket keeps old versions of %s, and refuses to erase them (%s); allow s3:ListBucketVersions and s3:DeleteObjectVersion, and lift any object lock", prefix, reply.Code)
	}
	return err
}

// Prune removes old versions under the prefixes, if the bucket keeps any and allows it.
// It is safe beside writers.
func Prune(ctx context.Context, s Store, prefixes ...string) error {
	v, ok := s.(versioner)
	if !ok {
		return nil
	}
	for _, prefix := range prefixes {
		err := v.removeVersions(ctx, prefix, func(o minio.ObjectInfo) bool { return !o.IsLatest && o.VersionID != nullVersion })
		if _, refused := refusal(err); err != nil && !refused {
			return err
		}
	}
	return nil
}

// refusal tells a request that the server will not serve from one that failed.
func refusal(err error) (minio.ErrorResponse, bool) {
	reply, _ := errors.AsType[minio.ErrorResponse](err)
	return reply, slices.Contains([]int{http.StatusBadRequest, http.StatusForbidden, http.StatusMethodNotAllowed}, reply.StatusCode)
}

func (b *bucket) removeVersions(ctx context.Context, prefix string, doomed func(minio.ObjectInfo) bool) error {
	if err := checkPrefix(prefix); err != nil {
		return err
	}
	var contents, markers []minio.ObjectInfo
	// It asks even a bucket that shows no versions, since versioning may once have been on.
	err := b.call(ctx, prefix, func(ctx context.Context) error {
		contents, markers = nil, nil
		for o := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix + prefix, Recursive: true, WithVersions: true}) {
			switch {
			case o.Err != nil:
				return o.Err
			case o.VersionID == "" || !doomed(o):
			case o.IsDeleteMarker:
				markers = append(markers, o)
			default:
				contents = append(contents, o)
			}
		}
		return ctx.Err()
	})
	if reply, refused := refusal(err); reply.StatusCode == http.StatusNotImplemented || refused && !b.versioned.Load() {
		return nil
	}
	// A marker that went before the contents would bring an object back to life.
	if err == nil {
		err = b.removeEach(ctx, prefix, contents)
	}
	if err == nil {
		err = b.removeEach(ctx, prefix, markers)
	}
	return err
}

func (b *bucket) removeEach(ctx context.Context, prefix string, versions []minio.ObjectInfo) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for _, o := range versions {
		group.Go(func() error {
			err := b.call(ctx, prefix, func(ctx context.Context) error {
				return b.client.RemoveObject(ctx, b.name, o.Key, minio.RemoveObjectOptions{VersionID: o.VersionID})
			})
			if errors.Is(err, ErrNotFound) || hasCode(err, "NoSuchVersion") {
				return nil
			}
			return err
		})
	}
	return group.Wait()
}
