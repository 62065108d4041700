package blocksum

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/test/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func edit(t *testing.T, path string, change func(*os.File) error) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	check(t, err)
	check(t, errors.Join(change(f), f.Sync(), f.Close()))
}

func scribble(random *rand.Rand, offset, length int64) func(*os.File) error {
	return func(f *os.File) error {
		data := make([]byte, length)
		for i := range data {
			data[i] = byte(1 + random.IntN(255))
		}
		_, err := f.WriteAt(data, offset)
		return err
	}
}

func scrub(t *testing.T, path string) error {
	return Scrub(t.Context(), path, func(int) error { return nil })
}

func TestEveryKindOfDamageIsFound(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	const size = 3<<20 + 1000 // with data in its first 2 MiB, and at its end
	for name, damage := range map[string]func(path string){
		"a byte":            func(path string) { edit(t, path, scribble(random, random.Int64N(2<<20-8), 8)) },
		"the short block":   func(path string) { edit(t, path, scribble(random, size-8, 8)) },
		"data in a hole":    func(path string) { edit(t, path, scribble(random, 2<<20+50000, 1)) },
		"a hole in data":    func(path string) { edit(t, path, func(f *os.File) error { return sparse.Punch(f, 1<<20, 64<<10) }) },
		"a sum":             func(path string) { edit(t, Path(path), scribble(random, 40, 4)) },
		"sums that are cut": func(path string) { check(t, os.Truncate(Path(path), 100)) },
	} {
		path := filepath.Join(t.TempDir(), "file")
		edit(t, path, scribble(random, 0, 2<<20))
		edit(t, path, scribble(random, size-100, 100))
		check(t, Make(t.Context(), path))
		if err := scrub(t, path); err != nil || StateOf(path) != Sealed {
			t.Fatalf("a good file gives %v, in the state %d", err, StateOf(path))
		}
		damage(path)
		check(t, Seal(path)) // as rot leaves the time alone
		if err := scrub(t, path); !errors.Is(err, ErrMismatch) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAWriteShowsWithoutARead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, []byte("balance-1000"), 0o600))
	check(t, unix.Utimes(path, []unix.Timeval{{Sec: 1e9}, {Sec: 1e9}}))
	before := StateOf(path)
	check(t, Make(t.Context(), path))
	check(t, os.WriteFile(path, []byte("calance-1000"), 0o600))
	check(t, Make(t.Context(), path))
	if before != None || StateOf(path) != Unsealed {
		t.Errorf("the states are %d and %d", before, StateOf(path))
	}
}

func TestACloneInheritsItsSumsAndSoShowsInheritedDamage(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(5, 6)), testenv.XFS(t, 512<<20)
	parent, child, apart := filepath.Join(dir, "parent"), filepath.Join(dir, "child"), filepath.Join(t.TempDir(), "apart")
	edit(t, parent, scribble(random, 1<<20, 4<<20))
	check(t, Make(t.Context(), parent))
	branch := func() {
		check(t, errors.Join(os.RemoveAll(child), os.RemoveAll(Path(child)), clone.Path(child, parent)))
		for range 20 {
			edit(t, child, scribble(random, 2<<20+random.Int64N(4<<20), 1+random.Int64N(20000)))
		}
		edit(t, child, func(f *os.File) error { return sparse.Punch(f, 3<<20, 64<<10) })
		content, err := os.ReadFile(child)
		check(t, err)
		var notes Notes
		for _, block := range []int{256, 700, 701, 702, 1100, 512} {
			notes = notes.Add(int64(block)*sparse.Block, content[block*sparse.Block:][:sparse.Block])
		}
		check(t, notes.Make(t.Context(), child, parent))
	}
	branch()
	check(t, errors.Join(clone.Path(apart, child), Make(t.Context(), apart)))
	inherited, err := Read(child)
	fresh, freshErr := Read(apart)
	if check(t, errors.Join(err, freshErr)); !slices.Equal(inherited, fresh) {
		t.Error("inherited sums differ from fresh ones")
	}

	edit(t, parent, scribble(random, 1<<20, 8))
	check(t, Seal(parent))
	if branch(); !errors.Is(scrub(t, child), ErrMismatch) {
		t.Error("damage to a parent has been given sums in its clone")
	}
}
