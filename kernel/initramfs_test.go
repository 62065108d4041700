package kernel

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"
)

// listCPIO describes each entry of a newc archive as "name mode major:minor content".
func listCPIO(t *testing.T, archive []byte) (entries []string) {
	align := func(n int) int { return (n + 3) / 4 * 4 }
	for len(archive) > 0 {
		if string(archive[:6]) != "070701" {
			t.Fatalf("no header after %q", entries)
		}
		field := func(i int) int {
			n, _ := strconv.ParseInt(string(archive[6+8*i:][:8]), 16, 64)
			return int(n)
		}
		start, size := align(110+field(11)), field(6)
		entries = append(entries, fmt.Sprintf("%s %o %d:%d %s", archive[110:][:field(11)-1], field(1), field(9), field(10), archive[start:][:size]))
		archive = archive[align(start+size):]
	}
	return entries
}

func TestInitramfs(t *testing.T) {
	guest := tempFile(t, "kiln-guest", []byte("agent"))
	k := &Kernel{Modules: []string{tempFile(t, "z.ko", []byte("first")), tempFile(t, "a.ko", []byte("second"))}}
	var first, second bytes.Buffer
	if err := WriteInitramfs(&first, guest, k); err != nil {
		t.Fatal(err)
	}
	want := []string{
		"dev 40755 0:0 ", "dev/console 20600 5:1 ", "init 100755 0:0 agent", "modules 40755 0:0 ",
		"modules/000-z.ko 100644 0:0 first", "modules/001-a.ko 100644 0:0 second", "TRAILER!!! 0 0:0 ",
	}
	if got := listCPIO(t, first.Bytes()); !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}

	if err := os.Chtimes(guest, time.Time{}, time.Unix(1e9, 0)); err != nil {
		t.Fatal(err)
	}
	if err := WriteInitramfs(&second, guest, k); err != nil || !bytes.Equal(first.Bytes(), second.Bytes()) {
		t.Errorf("a file's time changed the archive (%v)", err)
	}
}

func TestInitramfsErrors(t *testing.T) {
	wantError(t, WriteInitramfs(new(bytes.Buffer), t.TempDir()+"/absent", &Kernel{}), "no such file")
	wantError(t, WriteInitramfs(new(bytes.Buffer), t.TempDir(), &Kernel{}), "not a regular file")
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	if err != nil {
		t.Skipf("no full disk to write to: %v", err)
	}
	defer full.Close()
	wantError(t, WriteInitramfs(full, tempFile(t, "kiln-guest", []byte("agent")), &Kernel{}), "no space")
}
