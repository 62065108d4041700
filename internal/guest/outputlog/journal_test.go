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

// fill writes total bytes in random pieces and streams, then closes the journal.
func fill(j *Journal, seed uint64, total int) {
	random := rand.New(rand.NewPCG(seed, 0))
	for written := 0; written < total; {
		n := min(1+random.IntN(1<<random.IntN(17)), total-written)
		j.Write(Stdout+Stream(random.IntN(2)), pattern(uint64(written), n))
		written += n
	}
	j.Close()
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
			j := NewPool(each, 8*each).New()
			stuck, live := j.Attach(0), j.Attach(0)
			go fill(j, seed, total)
			synctest.Wait()
			if _, next := j.Bounds(); next > each {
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
	for name, release := range map[string]func(*Journal, *Reader){
		"when its reader leaves": func(_ *Journal, r *Reader) { r.Close() },
		"when hurried":           func(j *Journal, _ *Reader) { j.Hurry() },
	} {
		synctest.Test(t, func(t *testing.T) {
			j := NewPool(each, each).New()
			r := j.Attach(0)
			go fill(j, 1, total)
			synctest.Wait()
			release(j, r)
			synctest.Wait()
			if _, next := j.Bounds(); next != total {
				t.Errorf("%s: it stopped at %d", name, next)
			}
		})
	}
}

func TestThePoolIsBoundedAndTakesFromTheOldest(t *testing.T) {
	pool := NewPool(each, 3*each)
	var journals []*Journal
	for seed := range uint64(10) {
		journals = append(journals, pool.New())
		fill(journals[seed], seed, 2*each)
		if pool.used > pool.total {
			t.Fatalf("the pool holds %d of %d", pool.used, pool.total)
		}
	}
	if oldest, newest := journals[0].size(), journals[9].size(); oldest != 0 || newest < each {
		t.Errorf("the oldest journal holds %d and the newest %d", oldest, newest)
	}
	for _, j := range journals {
		j.Release()
	}
	if pool.used != 0 || len(pool.journals) != 0 {
		t.Errorf("%d bytes and %d journals are left", pool.used, len(pool.journals))
	}
}

func TestStuckReadersDoNotSilenceOtherJournals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewPool(each, each)
		for seed := range uint64(4) {
			j := pool.New()
			defer j.Attach(0).Close()
			go fill(j, seed, total)
		}
		synctest.Wait()
		j := pool.New()
		r := j.Attach(0)
		go fill(j, 9, total)
		if got, lost := readAll(t, r); got != total || lost != 0 {
			t.Errorf("got %d and lost %d", got, lost)
		}
	})
}

func TestTinyAlternatingWritesAreBounded(t *testing.T) {
	j := NewPool(total, 100*total).New()
	for i := range 2 * maxChunks {
		j.Write(Stdout+Stream(i%2), []byte{0})
	}
	if len(j.chunks) > maxChunks {
		t.Errorf("%d chunks", len(j.chunks))
	}
}
