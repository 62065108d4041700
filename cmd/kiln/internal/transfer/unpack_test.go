package transfer

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
)

func dir(name string) tar.Header { return tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o7777} }

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o7777, Size: 3}
}

func symlink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

func hardlink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}
}

func archiveOf(t *testing.T, members ...tar.Header) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range members {
		must(t, w.WriteHeader(&h))
		_, err := w.Write([]byte("new")[:h.Size])
		must(t, err)
	}
	must(t, w.Close())
	return &archive
}

// Each archive is unpacked as home/out. Nothing beside that may change.
func TestHostileArchivesTouchNothingElse(t *testing.T) {
	const neighbours = "secret=old home/ home/rc=old home/keys/"
	for name, test := range map[string]struct {
		present string
		members func(root string) []tar.Header
		allowed bool
	}{
		"sibling":       {members: these(dir("out"), file("rc"))},
		"like name":     {members: these(dir("out"), file("outer"))},
		"second top":    {members: these(symlink("out", "keys"), file("out/key"))},
		"top again":     {members: these(dir("out"), symlink("out", "keys"), file("out/key"))},
		"dots":          {members: these(dir("out"), file("out/../rc"))},
		"dots at top":   {members: these(dir(".."), file("../secret"))},
		"dots from dot": {members: these(dir("."), file("../rc"))},
		"link up":       {members: these(dir("out"), symlink("out/l", ".."), file("out/l/rc"))},
		"link chain":    {members: these(dir("out"), dir("out/d"), symlink("out/d/l", ".."), symlink("out/m", "d/l/.."), file("out/m/rc"))},
		"dir over link": {members: these(dir("out"), symlink("out/l", "../keys"), dir("out/l"))},
		"link over dir": {members: these(dir("out"), dir("out/d"), symlink("out/d", "../keys"))},
		"hard sibling":  {members: these(dir("out"), hardlink("out/h", "rc"))},
		"hard dots":     {members: these(dir("out"), hardlink("out/h", "out/../rc"))},
		"hard at top":   {members: these(hardlink("out", "rc"))},
		"hard by link":  {members: these(dir("out"), symlink("out/l", ".."), hardlink("out/h", "out/l/rc"))},
		"device at top": {members: these(tar.Header{Typeflag: tar.TypeChar, Name: "out"})},
		"empty":         {members: these()},
		"absolute":      {members: func(root string) []tar.Header { return []tar.Header{dir("."), file(root + "/secret")} }},
		"absolute link": {members: func(root string) []tar.Header {
			return []tar.Header{dir("out"), symlink("out/l", root), file("out/l/secret")}
		}},
		"earlier link to a folder": {present: "home/out->keys", members: these(dir("out"), file("out/key"))},
		"earlier link to a file":   {present: "home/out->rc", members: these(file("out")), allowed: true},
		"file over link":           {members: these(dir("out"), symlink("out/l", "../rc"), file("out/l")), allowed: true},
		"hard link to a link":      {members: these(dir("out"), symlink("out/l", "../rc"), hardlink("out/h", "out/l")), allowed: true},
		"another name":             {members: these(file("rc")), allowed: true},
	} {
		t.Run(name, func(t *testing.T) {
			root := plant(t, neighbours+" "+test.present)
			err := unpack(archiveOf(t, test.members(root)...), root+"/home", "out", func(string) {})
			if (err == nil) != test.allowed {
				t.Errorf("error: %v", err)
			}
			for _, name := range []string{"/secret", "/home", "/home/rc", "/home/keys"} {
				info, err := os.Lstat(root + name)
				must(t, err)
				if info.Mode()&0o002 != 0 || (!info.IsDir() && info.Sys().(*syscall.Stat_t).Nlink != 1) {
					t.Errorf("%s has a new mode or link", name)
				}
			}
			must(t, os.RemoveAll(root+"/home/out"))
			if got := survey(t, root); got != sorted(neighbours) {
				t.Errorf("left %s", got)
			}
		})
	}
}

func these(members ...tar.Header) func(string) []tar.Header {
	return func(string) []tar.Header { return members }
}

func TestNothingPrivilegedIsMade(t *testing.T) {
	root := plant(t, "")
	must(t, os.Chmod(root, 0o700))
	owned := file("out/f")
	owned.Uid = os.Getuid() + 1
	var warnings []string
	archive := archiveOf(t, dir("out"), dir("out/d"), owned,
		tar.Header{Typeflag: tar.TypeBlock, Name: "out/disk"}, tar.Header{Typeflag: tar.TypeFifo, Name: "out/pipe"})
	must(t, unpack(archive, root, ".", func(line string) { warnings = append(warnings, line) }))
	if got := survey(t, root); got != "d/ f=new" || len(warnings) != 2 {
		t.Errorf("made %s, and warned %q", got, warnings)
	}
	for name, mode := range map[string]fs.FileMode{"": fs.ModeDir | 0o700, "/d": fs.ModeDir | 0o777, "/f": 0o777} {
		info, err := os.Stat(root + name)
		must(t, err)
		if info.Mode() != mode || int(info.Sys().(*syscall.Stat_t).Uid) != os.Getuid() {
			t.Errorf("%q is %v, want %v and ours", name, info.Mode(), mode)
		}
	}
}

func TestCutArchiveFailsAndLeavesNoPartOfAFile(t *testing.T) {
	whole := archiveOf(t, dir("out"), file("out/f")).Bytes()
	for _, cut := range []int{0, 100, 512, 1024, 1025, 1027, 1536, 2048, len(whole) - 1} {
		root := plant(t, "out/ out/f=old")
		err := unpack(bytes.NewReader(whole[:cut]), root, "out", nil)
		if got := survey(t, root); err == nil || strings.Replace(got, "new", "old", 1) != "out/ out/f=old" {
			t.Errorf("cut at %d: left %s, error %v", cut, got, err)
		}
	}
}
