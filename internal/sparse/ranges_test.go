package sparse

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSplitAgreesWithBits(t *testing.T) {
	rangesOf := func(bits uint32) (list []Range) {
		for i := range int64(32) {
			if bits>>i&1 == 1 {
				list = Extend(list, Range{i, i + 1})
			}
		}
		return list
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		a, b := random.Uint32()|random.Uint32(), random.Uint32()>>random.IntN(33)
		if inside, outside := Split(rangesOf(a), rangesOf(b)); !slices.Equal(inside, rangesOf(a&b)) || !slices.Equal(outside, rangesOf(a&^b)) {
			t.Fatalf("%v cut by %v: %v inside and %v outside", rangesOf(a), rangesOf(b), inside, outside)
		}
	}
}
