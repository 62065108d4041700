package sparse

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
)

// patchy returns a file of holes, written zeros and zeros with one byte set, and its content.
func patchy(t *testing.T, random *rand.Rand) (*os.File, []byte) {
	f, content := scratch(t), make([]byte, 1+random.IntN(1<<20))
	err := f.Truncate(int64(len(content)))
	for range 4 {
		start := random.IntN(len(content))
		patch := content[start:min(start+1+random.IntN(200<<10), len(content))]
		patch[random.IntN(len(patch))] = byte(random.IntN(2))
		_, failure := f.WriteAt(patch, int64(start))
		err = errors.Join(err, failure)
	}
	if err != nil {
		t.Fatal(err)
	}
	return f, content
}

func scratch(t *testing.T) *os.File {
	f, err := Scratch(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestACopyHasEveryByte(t *testing.T) {
	for seed := range uint64(30) {
		src, content := patchy(t, rand.New(rand.NewPCG(seed, 0)))
		dst, got := scratch(t), make([]byte, len(content)+1)
		err := Copy(dst, src, 4096<<(seed%6))
		if n, _ := dst.ReadAt(got, 0); err != nil || !bytes.Equal(got[:n], content) {
			t.Errorf("seed %d: the copy differs (%v)", seed, err)
		}
	}
}

func TestASurveyTellsDataFromZeros(t *testing.T) {
	for seed := range uint64(30) {
		f, content := patchy(t, rand.New(rand.NewPCG(seed, 0)))
		zero, other, err := Survey(f)
		blank := func(r Range) bool { return allZero(content[r.Start:r.End]) }
		if err != nil || slices.ContainsFunc(other, blank) || slices.ContainsFunc(zero, func(r Range) bool { return !blank(r) }) {
			t.Errorf("seed %d: zeros at %v and data at %v (%v)", seed, zero, other, err)
		}
		for _, r := range other {
			clear(content[r.Start:r.End])
		}
		if !allZero(content) {
			t.Errorf("seed %d: there is data outside %v", seed, other)
		}
	}
}
