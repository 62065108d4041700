package uploads

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/templates/scratch"
)

// A disk has 16 MiB beyond its reserve, less the files in its folder.
type disk struct {
	dir    string
	others int64 // bytes that something else takes
}

func (d *disk) SpareDisk() int64 {
	spare := 16<<20 - d.others
	_ = filepath.Walk(d.dir, func(_ string, info os.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			spare -= info.Size()
		}
		return nil
	})
	return spare
}

func (d *disk) AdmitWrite() error {
	if d.SpareDisk() < 0 {
		return api.Errorf(api.CodeDiskPressure, "low")
	}
	return nil
}

func (d *disk) open(t *testing.T) *Store {
	t.Helper()
	s, err := Open(filepath.Join(d.dir, "uploads"), d.dir, scratch.New(d))
	check(t, err)
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func ticket(tenant, digit string) Ticket {
	time.Sleep(time.Millisecond)
	return Ticket{Tenant: tenant, Hash: strings.Repeat(digit, 64), Issued: time.Now()}
}

func mebibytes(n int) io.Reader { return strings.NewReader(strings.Repeat("x", n<<20)) }

func TestOneTenantsUploadsLeaveRoomForAnothers(t *testing.T) {
	d := &disk{dir: t.TempDir()}
	s := d.open(t)
	check(t, s.Put(t.Context(), ticket("noisy", "1"), mebibytes(7)))
	for range 2 { // the second time, after a restart
		if err := s.Put(t.Context(), ticket("noisy", "2"), mebibytes(4)); api.CodeOf(err) != api.CodeQuotaExceeded {
			t.Fatalf("past its share, an upload got %v", err)
		}
		s = d.open(t)
	}
	check(t, s.Put(t.Context(), ticket("quiet", "1"), mebibytes(3)))
	check(t, s.Purge(t.Context(), "noisy"))
	check(t, s.Put(t.Context(), ticket("noisy", "2"), mebibytes(4)))
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestAnUploadStopsWhenTheDiskRunsShort(t *testing.T) {
	d := &disk{dir: t.TempDir()}
	s, read := d.open(t), 0
	err := s.Put(t.Context(), ticket("acme", "1"), readerFunc(func(p []byte) (int, error) {
		d.others, read = 16<<20, read+len(p)
		return len(p), nil
	}))
	if d.others = 0; api.CodeOf(err) != api.CodeDiskPressure || read > 1<<20 || d.SpareDisk() < 16<<20-100 {
		t.Errorf("it ended with %v after %d bytes, and %d are spare", err, read, d.SpareDisk())
	}
}

func TestATicketChangesAnUploadOnceAndExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &disk{dir: t.TempDir()}
		s, first := d.open(t), ticket("acme", "1")
		put := func(with Ticket, content, want string) {
			t.Helper()
			check(t, s.Put(t.Context(), with, strings.NewReader(content)))
			if got, _ := os.ReadFile(s.path(with.Tenant, with.Hash)); string(got) != want {
				t.Errorf("the upload is %q, want %q", got, want)
			}
		}
		put(first, "first", "first")
		s = d.open(t)
		put(first, "replayed", "first")
		put(ticket("acme", "1"), "forced", "forced")

		made := func(string) time.Time { return time.Time{} }
		text := s.Sign(first, time.Time{})
		_, err := d.open(t).Verify(text, first.Hash, made)
		check(t, err)
		for _, forged := range [][2]string{{text, strings.Repeat("2", 64)}, {text + "2", first.Hash}, {"1" + text, first.Hash}, {"", first.Hash}} {
			if _, err := s.Verify(forged[0], forged[1], made); err == nil {
				t.Errorf("%q is taken", forged)
			}
		}

		put(ticket("acme", "2"), "unused", "unused")
		_, err = s.Hold("acme", []string{first.Hash})
		check(t, err)
		time.Sleep(KeepTime + time.Second)
		check(t, s.Expire())
		if _, err := s.Verify(text, first.Hash, made); err == nil || !s.Has("acme", first.Hash) || s.Has("acme", strings.Repeat("2", 64)) {
			t.Errorf("after an hour the ticket gives %v, and the uploads are %v", err, s.byTenant)
		}
	})
}

func TestAnUploadUnderWayDoesNotOutliveItsTenant(t *testing.T) {
	s, late := (&disk{dir: t.TempDir()}).open(t), ticket("acme", "1")
	err := s.Put(t.Context(), late, readerFunc(func([]byte) (int, error) {
		check(t, s.Purge(t.Context(), "acme"))
		return 0, io.EOF
	}))
	if api.CodeOf(err) != api.CodeForbidden || s.Has("acme", late.Hash) {
		t.Errorf("the upload got %v", err)
	}
}
