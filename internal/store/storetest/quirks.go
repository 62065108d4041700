package storetest

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/signer"

	"github.com/kilnvm/kiln/internal/store"
)

// A Quirk makes a Proxy behave as another server does. It answers a request and returns
// true, or else may change the request before the server gets it.
type Quirk func(http.ResponseWriter, *http.Request) (answered bool)

// Refuse answers the requests that match with an error of S3's.
func Refuse(status int, code string, matches func(*http.Request) bool) Quirk {
	return func(w http.ResponseWriter, r *http.Request) bool {
		if !matches(r) {
			return false
		}
		w.WriteHeader(status)
		_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%[1]s</Message></Error>", code)
		return true
	}
}

// BareETags refuses every If-Match that has quotes, as is reported of Ceph RGW and Spaces.
func BareETags() Quirk {
	return Refuse(http.StatusPreconditionFailed, "PreconditionFailed", func(r *http.Request) bool {
		return strings.Contains(r.Header.Get("If-Match"), `"`)
	})
}

// OneWriteEvery throttles the writes to each key, as R2 does to one a second.
func OneWriteEvery(interval time.Duration) Quirk {
	var mu sync.Mutex
	written := map[string]time.Time{}
	return Refuse(http.StatusTooManyRequests, "TooManyRequests", func(r *http.Request) bool {
		mu.Lock()
		defer mu.Unlock()
		if r.Method != http.MethodPut && r.Method != http.MethodDelete {
			return false
		}
		if time.Since(written[r.URL.Path]) < interval {
			return true
		}
		written[r.URL.Path] = time.Now()
		return false
	})
}

// Ignore takes a header out of each request, and signs that anew.
func Ignore(header string, server store.S3Options) Quirk {
	return func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get(header) != "" {
			r.Header.Del(header)
			r.Header.Del("Content-Length")
			*r = *signer.SignV4(*r, server.AccessKey, server.SecretKey, "", server.Region)
		}
		return false
	}
}

// Versioned makes a bucket that keeps old versions. It returns the URL of a store in it,
// and a function that lists the key of each version and delete marker under a prefix.
func Versioned(t testing.TB, server store.S3Options, bucket string) (url string, versions func(prefix string) []string) {
	t.Helper()
	client, err := minio.New(strings.TrimPrefix(server.Endpoint, "http://"), &minio.Options{
		Creds: credentials.NewStaticV4(server.AccessKey, server.SecretKey, ""), Region: server.Region,
	})
	if err == nil {
		err = client.MakeBucket(t.Context(), bucket, minio.MakeBucketOptions{})
	}
	if err == nil {
		err = client.EnableVersioning(t.Context(), bucket)
	}
	if err != nil {
		t.Fatal(err)
	}
	return "s3://" + bucket + "/test", func(prefix string) (keys []string) {
		t.Helper()
		for o := range client.ListObjectsIter(t.Context(), bucket, minio.ListObjectsOptions{Prefix: "test/" + prefix, Recursive: true, WithVersions: true}) {
			if o.Err != nil {
				t.Fatal(o.Err)
			}
			keys = append(keys, strings.TrimPrefix(o.Key, "test/"))
		}
		return keys
	}
}
