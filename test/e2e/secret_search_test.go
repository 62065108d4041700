package e2e

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
)

// search looks through every file of a node, its log too, and returns for each text
// the files that hold it. In the store it also looks inside each zstd frame.
func (n *testNode) search(t testing.TB, texts ...string) map[string][]string {
	t.Helper()
	// A file with several names is read once, and reported under each.
	names, holds := map[uint64][]string{}, map[uint64]map[string]bool{}
	decoder := must(zstd.NewReader(nil, zstd.WithDecoderConcurrency(1)))(t)
	defer decoder.Close()
	check(t, filepath.WalkDir(n.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return ignoreGone(err)
		}
		f, err := os.Open(path)
		if err != nil {
			return ignoreGone(err)
		}
		defer f.Close()
		info := must(f.Stat())(t)
		inode := info.Sys().(*syscall.Stat_t).Ino
		name := strings.TrimPrefix(path, n.dir+"/")
		if names[inode] = append(names[inode], name); holds[inode] != nil || info.Size() == 0 {
			return nil
		}
		holds[inode] = map[string]bool{}
		look := func(content []byte) {
			for _, text := range texts {
				if bytes.Contains(content, []byte(text)) {
					holds[inode][text] = true
				}
			}
		}
		content := must(unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_PRIVATE))(t)
		defer func() { check(t, unix.Munmap(content)) }()
		for from, err := f.Seek(0, unix.SEEK_DATA); err == nil && from < info.Size(); from, err = f.Seek(from, unix.SEEK_DATA) {
			to := min(must(f.Seek(from, unix.SEEK_HOLE))(t), info.Size())
			look(content[from:to])
			from = to
		}
		var plain []byte
		for rest := content; strings.HasPrefix(name, "store/"); rest = rest[1:] {
			i := bytes.Index(rest, []byte("\x28\xb5\x2f\xfd"))
			if i < 0 {
				break
			}
			// The decoder stops, with an error, at the checksum that follows a frame.
			rest = rest[i:]
			plain, _ = decoder.DecodeAll(rest, plain[:0])
			look(plain)
		}
		return nil
	}))
	found := map[string][]string{}
	for inode, held := range holds {
		for text := range held {
			found[text] = append(found[text], names[inode]...)
		}
	}
	return found
}

func ignoreGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
