package store

import (
	"bytes"
	"cmp"
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/textfile"
)

// S3Options say how to reach a bucket. The URL's endpoint and region parameters
// take precedence over them, and they over the AWS_* variables.
type S3Options struct {
	// Endpoint is a URL, or a host to reach by HTTPS. The default is Amazon's.
	Endpoint string `toml:"endpoint"`
	// Region is us-east-1 by default.
	Region string `toml:"region"`
	// AccessKey and SecretKey default to those in the environment, then to those
	// in the shared credentials file.
	AccessKey string `toml:"access_key"`
	SecretKey string `toml:"secret_key"`
	// CAFile holds PEM certificates to trust beside the system's.
	CAFile string `toml:"ca_file"`
	// InstanceCredentials allows asking the cloud's metadata service for the
	// host's role when no other credentials are found.
	InstanceCredentials bool `toml:"instance_credentials"`
}

type bucket struct {
	client minio.Core
	name   string
	prefix string // empty, or ends with a slash

	// bareETags means that the server wants no quotes round the ETag of If-Match.
	bareETags atomic.Bool
	// versioned means that a reply has shown that the bucket keeps old versions.
	versioned atomic.Bool
}

// bareETagKey leads to the If-Match of a request, in its context.
type bareETagKey struct{}

// bucketTransport deals with the headers to which the client gives no access.
type bucketTransport struct {
	bucket *bucket
	next   http.RoundTripper
}

func (t bucketTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if etag, ok := request.Context().Value(bareETagKey{}).(Version); ok {
		// The request is signed already. Only Host and the X-Amz headers have to be.
		request = request.Clone(request.Context())
		request.Header.Set("If-Match", string(etag))
	}
	response, err := t.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if id := response.Header.Get("X-Amz-Version-Id"); id != "" && id != nullVersion || response.Header.Get("X-Amz-Delete-Marker") == "true" {
		t.bucket.versioned.Store(true)
	}
	return response, nil
}

func openBucket(address string, o S3Options) (Store, error) {
	u, err := url.Parse(address)
	if err != nil || u.User != nil {
		// The URL is not repeated, since it may hold a secret.
		return nil, errors.New("the store's URL must be s3://BUCKET/PREFIX, with any credentials under [s3] or in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	if err := s3utils.CheckValidBucketName(u.Host); err != nil {
		return nil, fmt.Errorf("the store's bucket %q: %w; write s3://BUCKET/PREFIX?endpoint=URL", u.Host, err)
	}
	b := &bucket{name: u.Host}
	if prefix := strings.Trim(u.Path, "/"); prefix != "" {
		if checkKey(prefix) != nil {
			return nil, fmt.Errorf("the store's prefix %q may have only letters, digits, '.', '_' and '-' between its slashes", prefix)
		}
		b.prefix = prefix + "/"
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("the store's URL: %w", err)
	}
	for name := range query {
		if name != "endpoint" && name != "region" {
			return nil, fmt.Errorf("the store's URL has the parameter %q; it takes only endpoint and region", name)
		}
	}
	endpoint, err := parseEndpoint(cmp.Or(query.Get("endpoint"), o.Endpoint,
		os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), "s3.amazonaws.com"))
	if err != nil {
		return nil, err
	}
	secure := endpoint.Scheme == "https"
	transport, err := newTransport(secure, cmp.Or(o.CAFile, os.Getenv("AWS_CA_BUNDLE")))
	if err != nil {
		return nil, err
	}
	creds, err := o.credentials()
	if err != nil {
		return nil, err
	}
	b.client.Client, err = minio.New(endpoint.Host, &minio.Options{
		Creds:     creds,
		Secure:    secure,
		Transport: bucketTransport{b, watchedTransport{transport}},
		// With no region, the client would ask for it in a request of its own.
		Region: cmp.Or(query.Get("region"), o.Region, os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION"),
			s3utils.GetRegionFromURL(*endpoint), "us-east-1"),
		MaxRetries: 4,
	})
	if err != nil {
		return nil, fmt.Errorf("the S3 endpoint: %w", err)
	}
	return b, nil
}

func parseEndpoint(endpoint string) (*url.URL, error) {
	if !strings.Contains(endpoint, "://") {
		endpoint = "https://" + endpoint
	}
	u, err := url.Parse(endpoint)
	if err != nil || u.Host == "" || u.User != nil || strings.Trim(u.Path, "/") != "" || (u.Scheme != "http" && u.Scheme != "https") {
		return nil, errors.New("the S3 endpoint must be https://HOST[:PORT] or http://HOST[:PORT], with no path")
	}
	return u, nil
}

func newTransport(secure bool, caFile string) (*http.Transport, error) {
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	transport.MaxIdleConnsPerHost = 64 // an upload reads so many indexes at once
	if caFile == "" {
		return transport, nil
	}
	roots, err := textfile.Roots(caFile)
	if err != nil {
		return nil, fmt.Errorf("the S3 ca_file: %w", err)
	}
	if secure {
		transport.TLSClientConfig.RootCAs = roots
	}
	return transport, nil
}

func (o S3Options) credentials() (*credentials.Credentials, error) {
	if (o.AccessKey == "") != (o.SecretKey == "") {
		return nil, errors.New("[s3] needs both access_key and secret_key, or neither")
	}
	if o.AccessKey != "" {
		return credentials.NewStaticV4(o.AccessKey, o.SecretKey, ""), nil
	}
	providers := []credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}
	if o.InstanceCredentials {
		providers = append(providers, &credentials.IAM{Client: &http.Client{Timeout: patience / 4}})
	}
	return credentials.NewChainCredentials(providers), nil
}

func isThrottling(err error) bool {
	reply, _ := errors.AsType[minio.ErrorResponse](err)
	return reply.StatusCode == http.StatusTooManyRequests || strings.HasPrefix(reply.Code, "SlowDown")
}

// waitOutThrottling repeats do while the server asks for fewer requests. The client's own
// tries are over in about a second, which is too soon.
func waitOutThrottling(ctx context.Context, do func(context.Context) error) error {
	for start := time.Now(); ; {
		err := do(ctx)
		if !isThrottling(err) || time.Since(start) > patience || retry.Sleep(ctx, rand.N(time.Second)) != nil {
			return err
		}
	}
}

// call runs one operation under a watchdog, and explains its error. It may repeat do.
func (b *bucket) call(ctx context.Context, key string, do func(context.Context) error) error {
	watched, stop := watch(ctx)
	defer stop()
	err := waitOutThrottling(watched, do)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case watched.Err() != nil:
		err = context.Cause(watched)
	}
	var reply minio.ErrorResponse
	errors.As(err, &reply)
	remedy := ""
	switch reply.Code {
	case "NoSuchKey":
		// The client makes this code up for any 404, such as that of a proxy with no server.
		if reply.XMLName.Local == "" {
			err, remedy = errors.New("404, but not in S3's words"), " (check the endpoint, and any proxy before it)"
			break
		}
		return fmt.Errorf("%s: %w", key, ErrNotFound)
	case "PreconditionFailed":
		return fmt.Errorf("%s: %w", key, ErrConflict)
	case "NoSuchBucket":
		remedy = " (create the bucket, or correct the store's URL)"
	case "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken":
		remedy = " (check the credentials under [s3] or in AWS_*, and that they may get, put, delete and list)"
	case "AuthorizationHeaderMalformed", "PermanentRedirect":
		remedy = " (set the bucket's region under [s3])"
	}
	return fmt.Errorf("%w: s3://%s/%s%s at %s: %w%s", ErrUnavailable, b.name, b.prefix, key, b.client.EndpointURL().Host, err, remedy)
}

func (b *bucket) Get(ctx context.Context, key string) ([]byte, Version, error) {
	if err := checkKey(key); err != nil {
		return nil, Absent, err
	}
	return b.get(ctx, key, minio.GetObjectOptions{})
}

func (b *bucket) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	var options minio.GetObjectOptions
	if err := errors.Join(checkRange(key, offset, length), options.SetRange(offset, offset+length-1)); err != nil {
		return nil, err
	}
	data, _, err := b.get(ctx, key, options)
	if hasCode(err, "InvalidRange") {
		return nil, nil
	}
	return data, err
}

func hasCode(err error, code string) bool {
	var reply minio.ErrorResponse
	return errors.As(err, &reply) && reply.Code == code
}

func (b *bucket) get(ctx context.Context, key string, options minio.GetObjectOptions) (data []byte, version Version, err error) {
	err = b.call(ctx, key, func(ctx context.Context) (err error) {
		// The client repeats failed requests, but not a body that breaks off.
		for range 3 {
			body, info, _, getErr := b.client.GetObject(ctx, b.name, b.prefix+key, options)
			if getErr != nil {
				return getErr
			}
			if err := checkSize(key, info.Size); err != nil {
				return errors.Join(err, body.Close())
			}
			buffer := bytes.NewBuffer(make([]byte, 0, max(info.Size, 0)+bytes.MinRead))
			_, err = buffer.ReadFrom(io.LimitReader(body, MaxSize))
			_ = body.Close()
			if err == nil {
				data, version = buffer.Bytes(), Version(info.ETag)
				break
			}
		}
		return err
	})
	return data, version, err
}

func (b *bucket) Put(ctx context.Context, key string, data []byte) error {
	_, err := b.put(ctx, key, data, minio.PutObjectOptions{})
	return err
}

func (b *bucket) PutIf(ctx context.Context, key string, data []byte, version Version) (Version, error) {
	var options minio.PutObjectOptions
	switch {
	case version == Absent:
		options.SetMatchETagExcept("*")
	case b.bareETags.Load():
		ctx = context.WithValue(ctx, bareETagKey{}, version)
	default:
		options.SetMatchETag(string(version))
	}
	written, err := b.put(ctx, key, data, options)
	// Amazon answers 404 if the object has gone, and 409 to the loser of a race.
	if errors.Is(err, ErrNotFound) || hasCode(err, "ConditionalRequestConflict") {
		return Absent, fmt.Errorf("%s: %w", key, ErrConflict)
	}
	return written, err
}

func (b *bucket) put(ctx context.Context, key string, data []byte, options minio.PutObjectOptions) (version Version, err error) {
	if err := errors.Join(checkKey(key), checkSize(key, int64(len(data)))); err != nil {
		return Absent, err
	}
	// Content-MD5 is the one checksum that every server verifies.
	sum := md5.Sum(data)
	options.DisableContentSha256 = true
	err = b.call(ctx, key, func(ctx context.Context) error {
		info, err := b.client.PutObject(ctx, b.name, b.prefix+key, bytes.NewReader(data), int64(len(data)),
			base64.StdEncoding.EncodeToString(sum[:]), "", options)
		version = Version(info.ETag)
		return err
	})
	return version, err
}

func (b *bucket) Delete(ctx context.Context, key string) error {
	if err := checkKey(key); err != nil {
		return err
	}
	err := b.call(ctx, key, func(ctx context.Context) error {
		return b.client.RemoveObject(ctx, b.name, b.prefix+key, minio.RemoveObjectOptions{})
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

func (b *bucket) List(ctx context.Context, prefix string) ([]Object, error) {
	if err := checkPrefix(prefix); err != nil {
		return nil, err
	}
	var objects []Object
	err := b.call(ctx, prefix, func(ctx context.Context) error {
		objects = nil
		for info := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix + prefix, Recursive: true}) {
			if info.Err != nil {
				return info.Err
			}
			if key := strings.TrimPrefix(info.Key, b.prefix); checkKey(key) == nil {
				objects = append(objects, Object{key, info.Size, info.LastModified})
			}
		}
		// The iterator ends in silence when its context does.
		return ctx.Err()
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(objects, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
	return objects, nil
}
