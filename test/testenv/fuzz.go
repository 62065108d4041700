package testenv

import (
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
)

// Seed gives a fuzz test its samples, and the same few hundred damaged copies of them
// each time, so that a plain `go test` is a short run. The fuzzer makes its own.
func Seed[T string | []byte](f *testing.F, samples ...T) {
	for _, sample := range samples {
		f.Add(sample)
	}
	if flag.Lookup("test.fuzz").Value.String() != "" {
		return
	}
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 500 {
		f.Add(T(Damage(random, []byte(samples[i%len(samples)]))))
	}
}

// Damage returns a copy of data with up to three faults.
func Damage(random *rand.Rand, data []byte) []byte {
	if data = slices.Clone(data); len(data) == 0 {
		return data
	}
	for range random.IntN(4) {
		switch at, from := random.IntN(len(data)), random.IntN(len(data)); random.IntN(6) {
		case 0:
			data[at] = byte(random.Uint32())
		case 1:
			data = data[:at+1]
		case 2:
			data = slices.Insert(data, at, slices.Repeat([]byte{0xff}, random.IntN(11))...)
		case 3:
			data = append(data, data[at:]...)
		case 4:
			data[at] = data[from]
		case 5:
			data = slices.Insert(data, at, slices.Clone(data[from:min(from+8, len(data))])...)
		}
	}
	return data
}
