package mask

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/kilnvm/kiln/test/testenv"
)

func wantHidden(t *testing.T, seen []byte) {
	t.Helper()
	if bytes.Contains(seen, []byte(value)) {
		t.Errorf("the guest would read %q", seen)
	}
}

// No message, put together from its fragments, holds the value.
func FuzzWebSocket(f *testing.F) {
	const text, ping = 1, 9
	testenv.Seed(f,
		frame(finalBit|text, "<"+value+">"),
		slices.Concat(frame(text, value[:5]), frame(finalBit|ping, value), frame(0, value[5:9]), frame(finalBit, value[9:]), frame(text, value)),
	)
	f.Fuzz(func(t *testing.T, sent []byte) {
		guest := &frames{source: bufio.NewReader(setOf(value).WebSocket(iotest.HalfReader(bytes.NewReader(sent))))}
		var message []byte
		for {
			first, length, err := guest.readHeader()
			if err != nil {
				return
			}
			payload, _ := io.ReadAll(io.LimitReader(guest.source, int64(length)))
			if first&controlBit != 0 {
				wantHidden(t, payload)
				continue
			}
			message = append(message, payload...)
			if wantHidden(t, message); first&finalBit != 0 {
				message = nil
			}
		}
	})
}

func FuzzGzip(f *testing.F) {
	testenv.Seed(f, zip([]byte("<"+value+">")), slices.Concat(zip([]byte("a"+value[:5])), zip([]byte(value[5:]))), slices.Concat(zip([]byte("fine")), zip([]byte(value))))
	f.Fuzz(func(t *testing.T, sent []byte) {
		r, decompressed, err := setOf(value).Gzip(bytes.NewReader(sent))
		if err == nil && !decompressed {
			r, err = gzip.NewReader(r)
		}
		if err == nil {
			seen, _ := io.ReadAll(r)
			wantHidden(t, seen)
		}
	})
}
