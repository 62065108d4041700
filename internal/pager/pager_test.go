package pager

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAPagerThatCannotStartSaysWhy(t *testing.T) {
	client, err := Open(Config{Dir: t.TempDir(), UID: -1})
	if err != nil {
		t.Skipf("this host has no pager: %v", err)
	}
	defer client.Close()
	for range 2 {
		if err := client.Warm(); err == nil || !strings.Contains(err.Error(), "give up root") {
			t.Errorf("a pager with no valid user gives %v", err)
		}
	}
}

// A read that fails must not pass for one of whatever the pager's buffer last held.
func TestAFailedReadGivesNoBytes(t *testing.T) {
	const size = 4 << 20
	for _, kind := range []string{"shared", "disk"} {
		for fault, breakIt := range map[string]func(file string) error{
			"the data is cut short": func(file string) error { return os.Truncate(file, size/2) },
			"the map is cut short":  func(file string) error { return os.Truncate(lazy.MapPath(file), 1) },
		} {
			t.Run(kind+"/"+fault, func(t *testing.T) {
				dir := t.TempDir()
				client, err := Open(Config{Dir: dir, UID: 1_965_535})
				if err != nil {
					t.Skipf("this host has no pager: %v", err)
				}
				defer client.Close()
				file, disk, content := filepath.Join(dir, "file"), "", bytes.Repeat([]byte{7}, size)
				w, err := lazy.Create(file, size, []sparse.Range{{End: size}})
				check(t, err)
				defer w.Close()
				check(t, w.Put(0, content, nil, 0))
				if kind == "disk" {
					disk = filepath.Join(dir, "disk")
					check(t, lazy.CreateOverlay(disk, size))
				}
				mount, err := client.Serve(&vmm.Slot{Dir: dir}, file, disk)
				check(t, err)
				defer mount.Close()
				served, err := os.Open(fmt.Sprint("/proc/self/fd/", mount.Fd()))
				check(t, err)
				defer served.Close()

				got := make([]byte, 64<<10)
				if _, err := served.ReadAt(got, 0); err != nil || !bytes.Equal(got, content[:len(got)]) {
					t.Fatalf("a good read gives other bytes, or %v", err)
				}
				check(t, breakIt(file))
				if n, err := served.ReadAt(got, 3<<20); n > 0 || err == nil {
					t.Errorf("a read of what is not there gives %d bytes and %v", n, err)
				}
			})
		}
	}
}
