package firecracker

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAVMMCannotChangeWhatIsPublished(t *testing.T) {
	// Each returns how a VMM that has kept something of the file would change it.
	for name, keep := range map[string]func(t *testing.T, f *os.File) (change func()){
		"nothing": func(t *testing.T, f *os.File) func() {
			check(t, f.Close())
			return nil
		},
		"a descriptor": func(t *testing.T, f *os.File) func() {
			return func() {
				_, err := f.WriteString("lies")
				check(t, err)
			}
		},
		"a mapping": func(t *testing.T, f *os.File) func() {
			mapped, err := unix.Mmap(int(f.Fd()), 0, 4, unix.PROT_WRITE, unix.MAP_SHARED)
			check(t, err)
			check(t, f.Close())
			return func() { copy(mapped, "lies") }
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			inJail, published := filepath.Join(dir, "captured"), filepath.Join(dir, "published")
			check(t, os.WriteFile(inJail, []byte("true"), 0o600))
			open := func() *os.File {
				f, err := os.OpenFile(inJail, os.O_RDWR, 0)
				check(t, err)
				t.Cleanup(func() { _ = f.Close() })
				return f
			}
			ours, change := open(), keep(t, open())
			check(t, ours.Chmod(0o666))
			check(t, publish(published, ours))
			if change != nil {
				change()
			}
			content, err := os.ReadFile(published)
			check(t, err)
			written, _ := ours.Stat()
			info, _ := os.Stat(published)
			if string(content) != "true" || info.Mode() != 0o644 || os.SameFile(written, info) != (change == nil) {
				t.Errorf("what is published has %q and the mode %v; that it is the file that was written is %v", content, info.Mode(), os.SameFile(written, info))
			}
		})
	}
}
