package shutdown

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

const mib, gib = 1 << 20, 1 << 30

// A disk writes at one rate, which those who write share evenly.
type disk struct {
	turn           chan struct{}
	bytesPerSecond float64
}

func (d disk) write(bytes int64) {
	for ; bytes > 0; bytes -= 64 * mib {
		d.turn <- struct{}{}
		time.Sleep(time.Duration(float64(min(bytes, 64*mib)) / d.bytesPerSecond * float64(time.Second)))
		<-d.turn
	}
}

// stopHost pauses sandboxes of the given sizes, and returns when each tenant's were safe. It fails
// the test if progress is later than it said it would be.
func stopHost(t *testing.T, bytesPerSecond float64, sizes map[string][]int64) (safe map[string][]time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		safe = map[string][]time.Duration{}
		d, start := disk{make(chan struct{}, 1), bytesPerSecond}, time.Now()
		var mu sync.Mutex
		var pauses []Pause
		for tenant, all := range sizes {
			for _, size := range all {
				pauses = append(pauses, Pause{tenant, size, func() error {
					d.write(size)
					mu.Lock()
					defer mu.Unlock()
					safe[tenant] = append(safe[tenant], time.Since(start))
					return nil
				}})
			}
		}
		deadline := start
		err := Run(t.Context(), pauses, func(paused, _ int, next time.Duration) {
			if late := time.Since(deadline); late > 0 {
				t.Errorf("pause %d is %v late", paused, late)
			}
			deadline = time.Now().Add(next)
		})
		if err != nil {
			t.Error(err)
		}
	})
	return safe
}

func TestAFullHostFinishesSomeBeforeItStartsAll(t *testing.T) {
	safe := stopHost(t, gib, map[string][]int64{
		"large": slices.Repeat([]int64{4 * gib}, 250),
		"many":  slices.Repeat([]int64{128 * mib}, 800),
		"small": {gib, gib},
	})
	large := safe["large"]
	if len(large) != 250 || len(safe["many"]) != 800 || large[249] > 1103*time.Second {
		t.Fatalf("%d and %d are safe, and the 1,102 GiB took %v", len(large), len(safe["many"]), large[len(large)-1])
	}
	// At any moment, all that has been written is safe but for what is under way.
	for i, at := range large {
		if written := time.Duration(102+4*(i+1)+bytesAtOnce/gib) * time.Second; at > written {
			t.Fatalf("large sandbox %d is safe after %v, want %v", i, at, written)
		}
	}
	if at := safe["small"][1]; at > 20*time.Second {
		t.Errorf("a tenant with 2 GiB waits %v for the others", at)
	}
	if large[0] > 30*time.Second {
		t.Errorf("a tenant's first waits %v for another's many small ones", large[0])
	}
}

func TestASlowDiskKeepsToTheTimeThatIsAskedFor(t *testing.T) {
	for seed := range uint64(10) {
		random, sizes := rand.New(rand.NewPCG(seed, 0)), map[string][]int64{}
		for range 1 + random.IntN(30) {
			tenant := string(rune('a' + random.IntN(3)))
			sizes[tenant] = append(sizes[tenant], mib<<random.IntN(17))
		}
		stopHost(t, slowDisk, sizes)
	}
}

func TestOnlyAPauseThatSucceedsIsProgress(t *testing.T) {
	full := errors.New("the disk is full")
	pauses := append(slices.Repeat([]Pause{{Do: func() error { return full }}}, 2*pausesAtOnce), Pause{Bytes: 1, Do: func() error { return nil }})
	var reports []int
	err := Run(t.Context(), pauses, func(paused, _ int, _ time.Duration) { reports = append(reports, paused) })
	if !errors.Is(err, full) || !slices.Equal(reports, []int{0, 1}) {
		t.Errorf("got the error %v, after the reports %v", err, reports)
	}
}
