package clone

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func TestCopiesAreEqualAndSparse(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 20 {
		dir := t.TempDir()
		src, dst := filepath.Join(dir, "src"), filepath.Join(dir, "dst")
		want := make([]byte, 16<<20+random.IntN(5000))
		f, err := os.Create(src)
		if err != nil {
			t.Fatal(err)
		}
		_ = f.Truncate(int64(len(want)))
		for piece := range round % 5 {
			start := random.IntN(len(want))
			data := want[start:min(start+random.IntN(600_000), len(want))]
			for i := range data {
				data[i] = byte(piece * random.IntN(256)) // the first piece is written zeros
			}
			_, _ = f.WriteAt(data, int64(start))
		}
		_ = f.Close()
		if err := Path(dst, src); err != nil {
			t.Fatal(err)
		}
		got, _ := os.ReadFile(dst)
		info, _ := os.Stat(dst)
		if allocated := info.Sys().(*syscall.Stat_t).Blocks * 512; !bytes.Equal(got, want) || allocated > 8<<20 {
			t.Fatalf("round %d: equal is %v, and %d bytes are allocated", round, bytes.Equal(got, want), allocated)
		}
		if Path(dst, src) == nil {
			t.Fatal("an existing file was overwritten")
		}
	}
}
