package inspect

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/kilnvm/kiln/test/testenv"
)

func FuzzOpening(f *testing.F) {
	testenv.Seed(f, hello(f, "a.test"), fragmented(hello(f, "a.test")), "\r\nGET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n", http2.ClientPreface, "SSH-2.0\r\n")
	f.Fuzz(func(t *testing.T, sent string) {
		open := func(from io.Reader) *Opening {
			o := Open(from, 443)
			for o.Kind == Undecided {
				o.More()
			}
			if rest, _ := io.ReadAll(from); string(o.Head)+string(rest) != sent {
				t.Errorf("of %d bytes, %d were read and %d left", len(sent), len(o.Head), len(rest))
			}
			return o
		}
		if len(sent) > 4<<10 {
			return // beyond maxHead, the outcome may depend on the last read's size
		}
		whole, cut := open(strings.NewReader(sent)), open(iotest.OneByteReader(strings.NewReader(sent)))
		if whole.Kind != cut.Kind || whole.Name != cut.Name {
			t.Errorf("whole it is of kind %d for %q, and in pieces of kind %d for %q", whole.Kind, whole.Name, cut.Kind, cut.Name)
		}
	})
}

func wantSite(t *testing.T, host string) {
	t.Helper()
	if name := strings.TrimSuffix(withoutPort(host), "."); !strings.EqualFold(name, "a.test") {
		t.Errorf("a request for %q passed", host)
	}
}

// net/http stands for the server, which must see no request for another site.
func FuzzCopyHTTP(f *testing.F) {
	const other = "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	testenv.Seed(f,
		"GET http://a.test:80/ HTTP/1.1\r\nHost: A.test.\r\nUpgrade: h2c\r\n\r\n"+other,
		"POST / HTTP/1.0\r\nHost: a.test\r\nContent-Length: 32\r\n\r\n"+other,
		"POST / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n20;x\r\n"+other+"\r\n0\r\nT: 1\r\n\r\n",
		"CONNECT a.test:443 HTTP/1.1\nHost: a.test\n\n"+other,
	)
	f.Fuzz(func(t *testing.T, sent string) {
		passed, _ := copyHTTP(sent, false)
		for server := bufio.NewReader(strings.NewReader(passed)); ; {
			r, err := http.ReadRequest(server)
			if err != nil {
				return
			}
			wantSite(t, r.Host)
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				return
			}
		}
	})
}

func FuzzCopyH2C(f *testing.F) {
	var sample, block bytes.Buffer
	frames, encoder := http2.NewFramer(&sample, nil), hpack.NewEncoder(&block)
	for i, host := range []string{"a.test", "a.test:80", "b.test"} {
		block.Reset()
		_ = encoder.WriteField(hpack.HeaderField{Name: ":authority", Value: host})
		_ = frames.WriteHeaders(http2.HeadersFrameParam{StreamID: uint32(2*i + 1), BlockFragment: block.Bytes()[:1]})
		_ = frames.WriteContinuation(uint32(2*i+1), true, block.Bytes()[1:])
	}
	testenv.Seed(f, sample.String())
	f.Fuzz(func(t *testing.T, sent string) {
		var passed bytes.Buffer
		_ = CopyH2C(&passed, strings.NewReader(http2.ClientPreface+sent), "a.test")
		if passed.Next(len(http2.ClientPreface)); !strings.HasPrefix(sent, passed.String()) {
			t.Fatalf("%q passed, which was not sent", &passed)
		}
		// This server takes each field as it comes, and checks nothing.
		fields := hpack.NewDecoder(4<<10, func(f hpack.HeaderField) {
			if f.Name == ":authority" || f.Name == "host" {
				wantSite(t, f.Value)
			}
		})
		for server := http2.NewFramer(nil, &passed); ; {
			frame, err := server.ReadFrame()
			if err != nil {
				return
			}
			if part, ok := frame.(interface{ HeaderBlockFragment() []byte }); ok {
				_, _ = fields.Write(part.HeaderBlockFragment())
			}
		}
	})
}
