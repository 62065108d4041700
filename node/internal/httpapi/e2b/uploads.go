package e2b

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
)

// What a tenant may have waiting on a node.
const (
	maxUploads     = 256
	maxUploadBytes = 16 << 30
)

var hashPattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// An upload is the files of one COPY, as a tar archive. Its hash is the SDK's, and cannot
// be checked; so tenants share none.
type upload struct {
	tenant, hash string
	used         time.Time
	size         int64
	file         *os.File // nil until it is whole
	receiving    bool
}

type uploads struct {
	mu       sync.Mutex
	byTicket map[string]*upload
}

// offerUpload returns a link that works once and with no key, as the SDKs need.
func (s *Server) offerUpload(c *call, tenant string) (any, error) {
	hash := c.PathValue("hash")
	if !hashPattern.MatchString(hash) {
		return nil, invalid("the hash of a step's files is 64 hexadecimal digits")
	}
	ticket, present, err := s.uploads.offer(tenant, hash)
	link := url.URL{Scheme: "http", Host: c.Host, Path: c.URL.Path, RawQuery: "ticket=" + ticket}
	if c.TLS != nil || c.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	return object{"present": present, "url": link.String()}, err
}

func (all *uploads) offer(tenant, hash string) (ticket string, present bool, _ error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	count := 0
	for other, u := range all.byTicket {
		if u.tenant != tenant {
			continue
		}
		if count++; u.hash == hash {
			if u.used, present = time.Now(), present || u.file != nil; !u.receiving {
				ticket = other
			}
		}
	}
	if ticket != "" {
		return ticket, present, nil
	}
	if count >= maxUploads {
		return "", false, api.Errorf(api.CodeQuotaExceeded, "a tenant has at most %d uploads on a node, each for an hour; copy folders instead of single files", maxUploads)
	}
	if ticket = rand.Text(); all.byTicket == nil {
		all.byTicket = map[string]*upload{}
	}
	all.byTicket[ticket] = &upload{tenant: tenant, hash: hash, used: time.Now()}
	return ticket, present, nil
}

func (s *Server) receive(c *call) (err error) {
	all, ticket := &s.uploads, c.URL.Query().Get("ticket")
	all.mu.Lock()
	u := all.byTicket[ticket]
	if u == nil || u.receiving || u.hash != c.PathValue("hash") {
		all.mu.Unlock()
		return api.Errorf(api.CodeForbidden, "the link has been used, or has expired; build again")
	}
	if err := inbound.Admit(c.ctx, u.tenant); err != nil { // the ticket stands in for a key
		all.mu.Unlock()
		return err
	}
	u.receiving = true
	all.mu.Unlock()

	file, err := s.spool(c, u)
	all.mu.Lock()
	defer all.mu.Unlock()
	if err != nil {
		u.size, u.receiving = 0, false // the SDK may try again
		return err
	}
	u.file, u.used, all.byTicket[ticket] = file, time.Now(), u
	return nil
}

// spool writes the body to a file with no name, which a crash cannot leave behind.
func (s *Server) spool(c *call, u *upload) (*os.File, error) {
	file, err := os.CreateTemp(s.Scratch, "upload-")
	if err != nil {
		return nil, err
	}
	connection := http.NewResponseController(c.w)
	for err = os.Remove(file.Name()); err == nil; {
		_ = connection.SetReadDeadline(time.Now().Add(10 * time.Minute))
		n, readErr := io.CopyN(file, c.Body, 8<<20)
		if err = errors.Join(s.uploads.grow(u, n), s.AdmitWrite()); err == nil && readErr == io.EOF { //nolint:errorlint // only a bare EOF is the body's own end
			return file, nil
		} else if err == nil && readErr != nil {
			err = invalid("receive the files: %v", readErr)
		}
	}
	return nil, errors.Join(err, file.Close())
}

func (all *uploads) grow(u *upload, by int64) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	u.size, u.used = u.size+by, time.Now()
	var total int64
	for _, other := range all.byTicket {
		if other.tenant == u.tenant {
			total += other.size
		}
	}
	if total > maxUploadBytes {
		return api.Errorf(api.CodeTooLarge, "a tenant has at most %d GiB of uploads on a node, each for an hour; have a step download the large files", maxUploadBytes>>30)
	}
	return nil
}

// open returns the newest upload of each hash.
func (all *uploads) open(tenant string, hashes []string) (map[string]io.Reader, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	files := map[string]io.Reader{}
	for _, u := range slices.SortedFunc(maps.Values(all.byTicket), func(a, b *upload) int { return a.used.Compare(b.used) }) {
		if u.tenant == tenant && u.file != nil && slices.Contains(hashes, u.hash) {
			u.used, files[u.hash] = time.Now(), io.NewSectionReader(u.file, 0, u.size)
		}
	}
	if slices.ContainsFunc(hashes, func(hash string) bool { return files[hash] == nil }) {
		return nil, invalid("the files of a COPY were not uploaded to this node; build again")
	}
	return files, nil
}

func (all *uploads) expire(now time.Time) {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.byTicket, func(_ string, u *upload) bool {
		old := now.Sub(u.used) > keepTime
		if old && u.file != nil {
			_ = u.file.Close()
		}
		return old
	})
}

// writeContext joins uploads into a Dockerfile's context, each in a folder named by its
// hash. The builder checks the entries, as it does those of any context.
func writeContext(w io.Writer, files map[string]io.Reader) error {
	out := tar.NewWriter(w)
	for _, hash := range slices.Sorted(maps.Keys(files)) {
		if err := appendUnder(out, hash, files[hash]); err != nil {
			return fmt.Errorf("read the files of a COPY: %w", err)
		}
	}
	return out.Close()
}

func appendUnder(out *tar.Writer, folder string, archive io.Reader) (err error) {
	buffered := bufio.NewReader(archive)
	archive = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		if archive, err = gzip.NewReader(buffered); err != nil {
			return err
		}
	}
	if err := out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: folder, Mode: 0o755}); err != nil {
		return err
	}
	for in := tar.NewReader(archive); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if h.Name, h.Format = folder+path.Clean("/"+h.Name), tar.FormatPAX; h.Typeflag == tar.TypeLink {
			h.Linkname = folder + path.Clean("/"+h.Linkname)
		}
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if _, err := io.Copy(out, in); err != nil {
			return err
		}
	}
}
