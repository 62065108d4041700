package outputlog

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"testing/synctest"
)

// pattern is what every test writes, so that a byte's offset says what it must be.
func pattern(offset uint64, n int) []byte {
	data := make([]byte, n)
	for i := range data {
		at := offset + uint64(i)
		data[i] = byte(at ^ at>>8 ^ at>>16)
	}
	return data
}

// fill writes total bytes in random pieces and streams, then closes the log.
func fill(l *Log, seed uint64, total int) {
	random := rand.New(rand.NewPCG(seed, 0))
	for written := 0; written < total; {
		n := min(1+random.IntN(1<<random.IntN(17)), total-written)
		l.Write(Stdout+Stream(random.IntN(2)), pattern(uint64(written), n))
		written += n
	}
	l.Close()
}

// readAll checks that pieces adjoin and are right, and counts what they held.
func readAll(t *testing.T, r *Reader) (got, lost uint64) {
	t.Helper()
	defer r.Close()
	for {
		switch piece, state := r.Next(); state {
		case Ended:
			return got, lost
		case Empty:
			<-r.Ready()
		default:
			if piece.Offset != got+lost || !bytes.Equal(piece.Data, pattern(piece.Offset, len(piece.Data))) {
				t.Fatalf("wrong piece at %d, after %d bytes", piece.Offset, got+lost)
			}
			got, lost = got+uint64(len(piece.Data)), lost+piece.Lost
		}
	}
}

const each, total = 128 << 10, 2 << 20

func TestTheFastestReaderLosesNothing(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			l := NewPool(each, 8*each).New()
			stuck, live := l.Attach(0), l.Attach(0)
			go fill(l, seed, total)
			synctest.Wait()
			if _, next := l.Bounds(); next > each {
				t.Fatalf("seed %d: the writer got to %d with nothing read", seed, next)
			}
			if got, lost := readAll(t, live); got != total || lost != 0 {
				t.Fatalf("seed %d: the live reader got %d and lost %d", seed, got, lost)
			}
			if got, lost := readAll(t, stuck); got+lost != total || got < each || got > each+chunkSize {
				t.Fatalf("seed %d: the stuck reader got %d and lost %d", seed, got, lost)
			}
		})
	}
}

func TestAWaitingWriterGoesOn(t *testing.T) {
	for name, release := range map[string]func(*Log, *Reader){
		"when its reader leaves": func(_ *Log, r *Reader) { r.Close() },
		"when hurried":           func(l *Log, _ *Reader) { l.LiftLimits() },
	} {
		synctest.Test(t, func(t *testing.T) {
			l := NewPool(each, each).New()
			r := l.Attach(0)
			go fill(l, 1, total)
			synctest.Wait()
			release(l, r)
			synctest.Wait()
			if _, next := l.Bounds(); next != total {
				t.Errorf("%s: it stopped at %d", name, next)
			}
		})
	}
}

func TestThePoolIsBoundedAndTakesFromTheOldest(t *testing.T) {
	pool := NewPool(each, 3*each)
	var logs []*Log
	for seed := range uint64(10) {
		logs = append(logs, pool.New())
		fill(logs[seed], seed, 2*each)
		if pool.used > pool.total {
			t.Fatalf("the pool holds %d of %d", pool.used, pool.total)
		}
	}
	if oldest, newest := logs[0].size(), logs[9].size(); oldest != 0 || newest < each {
		t.Errorf("the oldest journal holds %d and the newest %d", oldest, newest)
	}
	for _, l := range logs {
		l.Release()
	}
	if pool.used != 0 || len(pool.logs) != 0 {
		t.Errorf("%d bytes and %d journals are left", pool.used, len(pool.logs))
	}
}

func TestStuckReadersDoNotSilenceOtherLogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewPool(each, each)
		for seed := range uint64(4) {
			l := pool.New()
			defer l.Attach(0).Close()
			go fill(l, seed, total)
		}
		synctest.Wait()
		l := pool.New()
		r := l.Attach(0)
		go fill(l, 9, total)
		if got, lost := readAll(t, r); got != total || lost != 0 {
			t.Errorf("got %d and lost %d", got, lost)
		}
	})
}

func TestTinyAlternatingWritesAreBounded(t *testing.T) {
	l := NewPool(total, 100*total).New()
	for i := range 2 * maxChunks {
		l.Write(Stdout+Stream(i%2), []byte{0})
	}
	if len(l.chunks) > maxChunks {
		t.Errorf("%d chunks", len(l.chunks))
	}
}
