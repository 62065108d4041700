package sparse

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestASetAgainstAModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		size := 1 + random.Int64N(70*Block)
		some := func() Range {
			start := random.Int64N(size)
			return Range{start, start + 1 + random.Int64N(size-start)/(1+random.Int64N(8))}
		}
		set, model := NewSet(size), map[int64]bool{}
		for range random.IntN(5) {
			r := some()
			set.Add(r)
			for block := r.Start / Block; block*Block < r.End; block++ {
				model[block] = true
			}
		}
		r := some()
		var want []Range
		for block := r.Start / Block; block*Block < r.End; block++ {
			if !model[block] {
				want = Extend(want, Range{max(block*Block, r.Start), min((block+1)*Block, r.End)})
			}
		}
		if got := set.Missing(r); !slices.Equal(got, want) {
			t.Fatalf("%08b lacks %v of %v, want %v", set, got, r, want)
		}
		var joined []Range
		for _, batch := range Batches(want, 3*Block) {
			if Total(batch) > 3*Block {
				t.Fatalf("a batch is %v", batch)
			}
			for _, piece := range batch {
				joined = Extend(joined, piece)
			}
		}
		if !slices.Equal(joined, want) {
			t.Fatalf("the batches of %v come to %v", want, joined)
		}
	}
}
