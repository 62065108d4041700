package snapshot

import (
	"math"
	"reflect"
	"testing"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

func blocks(first, count int64) sparse.Range {
	return sparse.Range{Start: first * blockSize, End: (first + count) * blockSize}
}

func TestTheNextWorkingSet(t *testing.T) {
	type list = []sparse.Range
	for name, c := range map[string]struct {
		earlier WorkingSet
		pages   vmm.Pages
		want    WorkingSet
	}{
		"pages make blocks":        {nil, vmm.Pages{Touched: list{{Start: 0, End: 4096}, {Start: 3*blockSize - 4096, End: 3*blockSize + 4096}}}, WorkingSet{{0, 1}, {2, 2}}},
		"with no word it is kept":  {WorkingSet{{4, 2}}, vmm.Pages{}, WorkingSet{{4, 2}}},
		"what is freed leaves it":  {WorkingSet{{0, 200}}, vmm.Pages{Freed: list{blocks(32, 128)}, Touched: list{blocks(64, 1)}}, WorkingSet{{0, 32}, {64, 1}, {160, 40}}},
		"the kernel's comes first": {WorkingSet{{9000, 10}, {9500, 10}}, vmm.Pages{Touched: list{blocks(0, 9010)}}, WorkingSet{{0, maxBlocks - 10}, {9000, 10}}},
		"a hostile one is bounded": {WorkingSet{{math.MaxUint32, 1}, {0, math.MaxUint32}}, vmm.Pages{}, WorkingSet{{0, maxBlocks - 1}}},
	} {
		if got := c.earlier.After(c.pages, 1<<30); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}
