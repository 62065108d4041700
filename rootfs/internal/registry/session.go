package registry

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

const attempts = 4

const manifestTypes = types.OCIImageIndex + "," + types.OCIManifestSchema1 + "," + types.DockerManifestList + "," + types.DockerManifestSchema2

// session is an authenticated conversation with one endpoint. As a
// source.Store it serves manifests and configurations.
type session struct {
	*Client
	endpoint
	http *http.Client
}

func (e endpoint) registry() (name.Registry, error) {
	if e.plainHTTP {
		return name.NewRegistry(e.host, name.Insecure)
	}
	return name.NewRegistry(e.host)
}

func (c *Client) connect(ctx context.Context, g *guard, auth authn.Authenticator) (*session, error) {
	reg, err := g.registry()
	if err != nil {
		return nil, err
	}
	s := &session{Client: c, endpoint: g.endpoint}
	return s, s.retry(ctx, func() error {
		rt, err := transport.NewWithContext(ctx, reg, auth, transport.NewUserAgent(g, "kiln"), []string{reg.Repo(g.repo).Scope(transport.PullScope)})
		s.http = &http.Client{Transport: rt}
		return err
	})
}

func (e endpoint) transient(err error) bool {
	var (
		status *transport.Error
		cert   *tls.CertificateVerificationError
		dns    *net.DNSError
	)
	switch {
	case errors.As(err, &status):
		return status.StatusCode >= 500 || status.StatusCode == http.StatusTooManyRequests || status.StatusCode == http.StatusRequestTimeout
	case errors.As(err, &dns):
		return !dns.IsNotFound
	}
	return !fault.Known(err) && !errors.As(err, &cert) && !errors.Is(err, errRefused) && (e.plainHTTP || !errors.Is(err, http.ErrSchemeMismatch))
}

// longestWait is the most that a registry may ask for before a pull gives up.
const longestWait = time.Minute

// A busyError is a refusal with the registry's Retry-After, which may be zero.
type busyError struct {
	error
	wait time.Duration
}

func (e busyError) Unwrap() error { return e.error }

func retryAfter(header string) time.Duration {
	if at, err := http.ParseTime(header); err == nil {
		return time.Until(at)
	}
	seconds, _ := strconv.ParseUint(header, 10, 32)
	return time.Duration(seconds) * time.Second
}

// again waits before the next attempt, and reports whether to make one.
func (s *session) again(ctx context.Context, failures int, err error) bool {
	busy, _ := errors.AsType[busyError](err)
	if failures >= attempts || ctx.Err() != nil || !s.transient(err) || busy.wait > longestWait {
		return false
	}
	s.Note(fmt.Sprintf("retrying %s: %v", s.endpoint.host, s.explain(err)))
	return retry.Sleep(ctx, max(s.Backoff<<(2*(failures-1)), busy.wait)) == nil
}

func (s *session) retry(ctx context.Context, try func() error) error {
	for failures := 1; ; failures++ {
		if err := try(); err == nil || !s.again(ctx, failures, err) {
			return err
		}
	}
}

// request asks for path, below the repository, from offset on.
func (s *session) request(ctx context.Context, method, path string, offset int64) (*http.Response, error) {
	// The transport changes the scheme if the registry speaks plain HTTP.
	req, err := http.NewRequestWithContext(ctx, method, "https://"+s.endpoint.host+"/v2/"+s.repo+"/"+path, nil)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(path, "manifests/") {
		req.Header.Set("Accept", string(manifestTypes))
	}
	if offset > 0 {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	resp, err := s.http.Do(req)
	if err != nil {
		// The URL may be a signed one, which is a secret.
		if u := (*url.Error)(nil); errors.As(err, &u) {
			err = u.Err
		}
		return nil, err
	}
	if err := transport.CheckError(resp, http.StatusOK, http.StatusPartialContent); err != nil {
		_ = resp.Body.Close()
		return nil, busyError{err, retryAfter(resp.Header.Get("Retry-After"))}
	}
	return resp, nil
}

func (s *session) document(ctx context.Context, path string) (raw []byte, err error) {
	err = s.retry(ctx, func() error {
		resp, err := s.request(ctx, http.MethodGet, path, 0)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if raw, err = io.ReadAll(io.LimitReader(resp.Body, source.MaxDocument+1)); len(raw) > source.MaxDocument {
			return fault.TooLarge("a manifest or configuration is larger than the limit of %d bytes", source.MaxDocument)
		}
		return err
	})
	return raw, err
}

func (s *session) Open(ctx context.Context, d v1.Descriptor) (_ io.ReadCloser, err error) {
	var raw []byte
	if d.MediaType.IsIndex() || d.MediaType.IsImage() {
		raw, err = s.fetchManifest(ctx, d.Digest.String())
	} else {
		raw, err = s.document(ctx, "blobs/"+d.Digest.String())
	}
	return io.NopCloser(bytes.NewReader(raw)), err
}

// head returns the header that a download would have, or nil if this session could make none.
func (s *session) head(ctx context.Context, path string) http.Header {
	resp, err := s.request(ctx, http.MethodHead, path, 0)
	if err != nil {
		return nil
	}
	_ = resp.Body.Close()
	return resp.Header
}

// download reads a blob, and resumes where a connection broke.
type download struct {
	ctx      context.Context
	s        *session
	blob     v1.Descriptor
	body     io.ReadCloser
	offset   int64
	failures int   // since the download last got well ahead
	failedAt int64 // the offset of the last failure
}

func (d *download) Read(p []byte) (int, error) {
	for {
		n, err := d.readOnce(p)
		d.offset += int64(n)
		if err == nil || errors.Is(err, io.EOF) && d.body != nil {
			return n, err
		}
		d.close()
		if n > 0 {
			return n, nil
		}
		if d.offset-d.failedAt >= 1<<20 {
			d.failures = 0
		}
		d.failures, d.failedAt = d.failures+1, d.offset
		if !d.s.again(d.ctx, d.failures, err) {
			if errors.Is(err, io.EOF) {
				err = io.ErrUnexpectedEOF
			}
			return 0, err
		}
	}
}

func (d *download) readOnce(p []byte) (int, error) {
	if d.body == nil {
		resp, err := d.s.request(d.ctx, http.MethodGet, "blobs/"+d.blob.Digest.String(), d.offset)
		if err != nil {
			return 0, err
		}
		if resp.StatusCode == http.StatusOK { // the server ignores ranges
			if _, err := io.CopyN(io.Discard, resp.Body, d.offset); err != nil {
				_ = resp.Body.Close()
				return 0, err
			}
		}
		d.body = resp.Body
	}
	return d.body.Read(p)
}

func (d *download) close() {
	if d.body != nil {
		_ = d.body.Close()
		d.body = nil
	}
}

// explain gives an error its kind and a remedy. It never repeats the body of
// a reply, which could be some private server's page.
func (e endpoint) explain(err error) error {
	var (
		status *transport.Error
		cert   *tls.CertificateVerificationError
		denied denial
	)
	switch {
	case errors.As(err, &denied):
		return fault.New(fault.ErrUnauthorized, "the egress policy keeps the node from %s, or from where that leads: %v; allow it, upload the image, or ask the operator to list the registry in the configuration", e.host, denied)
	// This comes first: where plain HTTP was tried as well, its failure says less.
	case errors.As(err, &cert):
		return fmt.Errorf("%w; give the registry's CA in its configuration, or as /etc/docker/certs.d/%s/ca.crt", cert, e.host)
	case errors.As(err, &status):
		switch code := status.StatusCode; code {
		case http.StatusNotFound:
			return fault.New(fault.ErrNotFound, "not found on %s; check the name and tag", e.host)
		case http.StatusUnauthorized, http.StatusForbidden:
			return fault.New(fault.ErrUnauthorized, "%s denied access: the image is private or does not exist; check the name, or run `docker login %[1]s`", e.host)
		case http.StatusTooManyRequests:
			return fmt.Errorf("%s is limiting the rate of pulls; log in, use a mirror or try later", e.host)
		default:
			return fmt.Errorf("%s answered %d %s", e.host, code, http.StatusText(code))
		}
	case !e.plainHTTP && errors.Is(err, http.ErrSchemeMismatch):
		return fmt.Errorf("%s does not speak HTTPS; to use plain HTTP, set insecure = true under [registries.%[1]q] in the node's configuration", e.host)
	}
	return err
}
