// Package download fetches files over HTTP, with retries and a checksum.
package download

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/sparse"
)

// ErrNotFound means that the server answered, and has no such file.
var ErrNotFound = errors.New("the server has no such file")

const (
	attempts         = 4
	stallTimeout     = 30 * time.Second
	progressInterval = 3 * time.Second
)

// A Request names one file to fetch.
type Request struct {
	URL string
	// SHA256 is the expected digest in hex. If it is empty, the caller must
	// have another way to trust the content.
	SHA256 string
	// MaxSize is the most bytes that the file may have.
	MaxSize int64
	// Progress, if not nil, hears of retries and of long transfers.
	Progress func(line string)
}

// final marks a failure that another attempt would only repeat.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

// File fetches into a file in dir and returns it, checked and rewound. The file
// has no name, so closing it or dying leaves nothing behind.
func File(ctx context.Context, dir string, r Request) (*os.File, error) {
	if r.Progress == nil {
		r.Progress = func(string) {}
	}
	f, err := sparse.Scratch(dir)
	if err != nil {
		return nil, err
	}
	if err := r.fetch(ctx, f); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Bytes is File for something small.
func Bytes(ctx context.Context, dir string, r Request) ([]byte, error) {
	f, err := File(ctx, dir, r)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(f)
}

func (r Request) fetch(ctx context.Context, f *os.File) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.URL, nil)
	if err != nil {
		return err
	}
	if req.URL.Scheme != "http" && req.URL.Scheme != "https" {
		return fmt.Errorf("download %s: not an http or https URL", req.URL.Redacted())
	}
	backoff := retry.Backoff{Next: 250 * time.Millisecond, Max: time.Second}
	for attempt := 1; ; attempt++ {
		err := r.attempt(req, f)
		if err == nil {
			_, err = f.Seek(0, io.SeekStart)
			return err
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if attempt == attempts || errors.As(err, new(final)) {
			return fmt.Errorf("download %s: %w", req.URL.Redacted(), err)
		}
		r.Progress(fmt.Sprintf("retrying %s: %v", path.Base(req.URL.Path), err))
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
	}
}

var client = &http.Client{CheckRedirect: func(req *http.Request, via []*http.Request) error {
	// TLS may be all that vouches for the content.
	if via[0].URL.Scheme == "https" && req.URL.Scheme != "https" {
		return final{errors.New("redirected away from HTTPS")}
	}
	if len(via) >= 10 {
		return final{errors.New("too many redirects")}
	}
	return nil
}}

func (r Request) attempt(req *http.Request, f *os.File) error {
	ctx, cancel := context.WithCancelCause(req.Context())
	defer cancel(nil)
	stall := time.AfterFunc(stallTimeout, func() { cancel(fmt.Errorf("no data for %v", stallTimeout)) })
	defer stall.Stop()

	req = req.Clone(ctx)
	// Otherwise a server that labels a .gz file as encoded gets it unpacked.
	req.Header.Set("Accept-Encoding", "identity")
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch code := resp.StatusCode; {
	case code == http.StatusOK:
	case code == http.StatusNotFound:
		return final{ErrNotFound}
	case code >= 500, code == http.StatusTooManyRequests, code == http.StatusRequestTimeout:
		return errors.New(resp.Status)
	default:
		return final{errors.New(resp.Status)}
	}

	if err := f.Truncate(0); err != nil {
		return final{err}
	}
	var size int64
	sum, buf, reported := sha256.New(), make([]byte, 256<<10), time.Now()
	for done := false; !done; {
		n, err := resp.Body.Read(buf)
		if done = errors.Is(err, io.EOF); err != nil && !done {
			return err
		}
		stall.Reset(stallTimeout)
		if size+int64(n) > r.MaxSize {
			return final{fmt.Errorf("larger than the expected %d bytes", r.MaxSize)}
		}
		if _, err := f.WriteAt(buf[:n], size); err != nil {
			return final{err}
		}
		sum.Write(buf[:n])
		size += int64(n)
		if time.Since(reported) > progressInterval && resp.ContentLength > 0 {
			reported = time.Now()
			r.Progress(fmt.Sprintf("downloading %s: %d%%", path.Base(req.URL.Path), 100*size/resp.ContentLength))
		}
	}
	if got := hex.EncodeToString(sum.Sum(nil)); r.SHA256 != "" && !strings.EqualFold(got, r.SHA256) {
		return fmt.Errorf("wrong checksum: SHA-256 is %s, expected %s", got, r.SHA256)
	}
	return nil
}
