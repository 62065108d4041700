package mask

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
)

const value = "made/up+value<1>"

var stars = strings.Repeat("*", len(value))

func setOf(values ...string) *Set {
	s := new(Set)
	for _, v := range values {
		s.Add(v)
	}
	return s
}

// cut yields data in pieces of random sizes.
func cut(random *rand.Rand, data []byte, most int) io.Reader {
	var readers []io.Reader
	for len(data) > 0 {
		n := min(1+random.IntN(most), len(data))
		readers, data = append(readers, bytes.NewReader(data[:n])), data[n:]
	}
	return io.MultiReader(readers...)
}

func twoLetters(random *rand.Rand, n int) []byte {
	text := make([]byte, n)
	for i := range text {
		text[i] = "ab"[random.IntN(2)]
	}
	return text
}

// Texts of two letters overlap one another and themselves all the time.
func TestAnyCutGivesWhatAPlainSearchDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		s, data := new(Set), twoLetters(random, 200)
		want := bytes.Clone(data)
		for range 3 {
			text := twoLetters(random, 4+random.IntN(5))
			s.AddExact(string(text))
			for i := range data {
				if bytes.HasPrefix(data[i:], text) {
					copy(want[i:], stars[:len(text)])
				}
			}
		}
		if got, err := io.ReadAll(s.Reader(cut(random, data, 9))); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("hiding %q in\n%s gave\n%s (%v), want\n%s", s.texts, data, got, err, want)
		}
	}
}

func TestSpellings(t *testing.T) {
	s := setOf(value)
	for _, spelled := range []string{value, `made\/up+value<1>`, `made/up+value\u003c1\u003e`, "made%2Fup%2Bvalue%3C1%3E"} {
		if got := s.String("(" + spelled + ")"); got != "("+strings.Repeat("*", len(spelled))+")" {
			t.Errorf("%s became %s", spelled, got)
		}
	}
	for _, user := range []string{"", "a:", "ab:", "abc:"} {
		for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
			if got := s.String(encoding.EncodeToString([]byte(user + value + "!"))); strings.Count(got, "*") < len(value)*8/6-1 {
				t.Errorf("after %q, base64 became %s", user, got)
			}
		}
	}
	header := http.Header{"A": {"x" + value}}
	header.Set("X-madeUPtoken", "1")
	if setOf(value, "madeUPtoken").Header(header); len(header) != 1 || header.Get("A") != "x"+stars {
		t.Errorf("the header is %v", header)
	}
}

func TestOnlyTheBeginningOfAValueWaits(t *testing.T) {
	broken := errors.New("broken")
	got, err := io.ReadAll(setOf(value).Reader(io.MultiReader(strings.NewReader("data: "+value[:9]), iotest.ErrReader(broken))))
	if string(got) != "data: " || !errors.Is(err, broken) {
		t.Errorf("got %q, %v", got, err)
	}
}

func zip(data []byte) []byte {
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	_, _ = z.Write(data)
	_ = z.Close()
	return packed.Bytes()
}

func TestStoredGzip(t *testing.T) {
	random, s := rand.New(rand.NewPCG(3, 4)), setOf(value)
	pass := func(packed []byte) ([]byte, bool, error) {
		r, decompressed, err := s.Gzip(cut(random, packed, 5000))
		if err != nil {
			return nil, false, err
		}
		got, err := io.ReadAll(r)
		return got, decompressed, err
	}
	noise := twoLetters(random, 100_000)
	for _, packed := range [][]byte{nil, zip(nil), zip(noise), zip(bytes.Repeat([]byte(value[:1]), 1<<20)), append(zip(noise), zip(noise)...)} {
		if got, decompressed, err := pass(packed); err != nil || decompressed || !bytes.Equal(got, packed) {
			t.Errorf("%d harmless bytes became %d: %v", len(packed), len(got), err)
		}
	}
	if got, decompressed, err := pass(zip([]byte("a " + value))); err != nil || !decompressed || string(got) != "a "+stars {
		t.Errorf("got %q, %v", got, err)
	}
	// Wherever the value lies against the decompressor's window, none of it gets out.
	for at := 2<<15 - len(value) - 2; at < 2<<15+2; at++ {
		got, _, err := pass(zip(append(append(bytes.Clone(noise[:at]), value...), noise...)))
		z, _ := gzip.NewReader(bytes.NewReader(got))
		if plain, _ := io.ReadAll(z); !errors.Is(err, ErrFound) || len(plain) > at {
			t.Fatalf("with the value at %d, %d bytes got out: %v", at, len(plain), err)
		}
	}
}

func frame(first byte, payload string) []byte {
	return append(frameHeader(first, uint64(len(payload))), payload...)
}

func TestWebSocket(t *testing.T) {
	const text, binary, ping = 1, 2, 9
	long := strings.Repeat("x", pieceSize-3) + value + strings.Repeat("y", 70_000)
	for _, test := range []struct{ in, want [][]byte }{
		{[][]byte{frame(finalBit|text, value[:5]), frame(finalBit|text, "")}, [][]byte{frame(finalBit|text, value[:5]), frame(finalBit|text, "")}},
		{[][]byte{frame(finalBit|binary, long)}, [][]byte{frame(finalBit|binary, strings.Replace(long, value, stars, 1))}},
		{
			[][]byte{frame(text, "<"+value[:5]), frame(finalBit|ping, value), frame(0, value[5:9]), frame(finalBit, value[9:]+">")},
			[][]byte{frame(text, "<"), frame(finalBit|ping, stars), frame(0, ""), frame(finalBit, stars+">")},
		},
	} {
		got, err := io.ReadAll(setOf(value).WebSocket(bytes.NewReader(bytes.Join(test.in, nil))))
		if want := bytes.Join(test.want, nil); err != nil || !bytes.Equal(got, want) {
			t.Errorf("got %.80q (%v), want %.80q", got, err, want)
		}
	}
	if got, err := io.ReadAll(setOf(value).WebSocket(bytes.NewReader(frame(finalBit|0x40|text, "deflated")))); len(got) > 0 || err == nil {
		t.Errorf("a compressed frame gave %q, %v", got, err)
	}
}

func BenchmarkReader(b *testing.B) {
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	b.SetBytes(int64(len(data)))
	for s := setOf("made_up_0123456789abcdefghijklmnopqrstuvwxyz"); b.Loop(); {
		_, _ = io.Copy(io.Discard, s.Reader(bytes.NewReader(data)))
	}
}
