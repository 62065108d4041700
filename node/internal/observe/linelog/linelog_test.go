package linelog

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

const bound, line = 64 << 10, 7 // a line is a number of six digits, which is its time

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Log[int] {
	l, err := Open(dir, bound, func(number int) time.Time { return time.Unix(int64(number), 0) })
	check(t, err)
	t.Cleanup(l.Close)
	return l
}

func read(t *testing.T, l *Log[int], tenant string) (kept []int) {
	check(t, Each(t.Context(), tenant, func(number int) bool {
		kept = append(kept, number)
		return true
	}, l))
	return kept
}

func TestEachTenantKeepsItsLatestLinesWithinTheBound(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(1, 1)), t.TempDir()
	l, written := open(t, dir), map[string][]int{}
	for number := 100_000; number < 125_000; number++ {
		tenant := fmt.Sprint("noisy", random.IntN(2))
		if random.IntN(50) == 0 {
			tenant = fmt.Sprint("quiet", random.IntN(5))
		}
		check(t, l.Append(tenant, number))
		written[tenant] = append(written[tenant], number)
		if item := l.current[tenant]; item != nil && number%3000 == 0 { // a crash tears a line
			_, err := appendTo(item.Value.path, []byte(`{"`))
			check(t, err)
			l.Close()
			l = open(t, dir)
		}
	}
	var size int64
	files, _ := filepath.Glob(dir + "/*")
	for _, file := range files {
		info, _ := os.Stat(file)
		size += info.Size()
	}
	if size > bound || size < bound*9/10 {
		t.Errorf("the log has %d bytes", size)
	}
	var all []int
	for tenant, lines := range written {
		kept := read(t, l, tenant)
		if len(kept) < min(len(lines), bound/line/3) || !slices.Equal(kept, lines[len(lines)-len(kept):]) {
			t.Errorf("%s has %d of its %d lines, or not the latest", tenant, len(kept), len(lines))
		}
		all = append(all, kept...)
	}
	if slices.Sort(all); !slices.Equal(read(t, l, ""), all) {
		t.Error("the whole log is not its tenants' lines in order")
	}
}

func TestAFileOfRelease1IsReadForEveryTenant(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "v1-000000000007.jsonl"), []byte("1\n2\n"), 0o600))
	l := open(t, dir)
	check(t, l.Append("a", 3))
	check(t, l.Append("b", 4))
	for tenant, want := range map[string][]int{"a": {1, 2, 3}, "b": {1, 2, 4}, "": {1, 2, 3, 4}} {
		if got := read(t, open(t, dir), tenant); !slices.Equal(got, want) {
			t.Errorf("%q reads %v, want %v", tenant, got, want)
		}
	}
}
