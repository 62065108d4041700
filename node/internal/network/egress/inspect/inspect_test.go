package inspect

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

func hello(t testing.TB, name string) string {
	near, far := net.Pipe()
	defer far.Close()
	go func() { _ = tls.Client(near, &tls.Config{ServerName: name}).Handshake() }()
	record := make([]byte, 16<<10)
	n, err := far.Read(record)
	if err != nil {
		t.Fatal(err)
	}
	return string(record[:n])
}

// fragmented puts each byte of a record's content in a record of its own.
func fragmented(record string) (out string) {
	for i := 5; i < len(record); i++ {
		out += record[:3] + "\x00\x01" + record[i:i+1]
	}
	return out
}

func TestAnOpeningIsReadHoweverItIsCut(t *testing.T) {
	plain := hello(t, "a.test")
	for _, c := range []struct {
		sent string
		kind Kind
		name string
	}{
		{plain, TLS, "a.test"},
		{fragmented(plain), TLS, "a.test"},
		{"\x16\x00" + plain[2:], TLS, "a.test"},
		{plain[:100], Garbled, ""},
		{"GET / HTTP/1.1\r\nhOsT: a.test:8080\r\n\r\n", HTTP, "a.test"},
		{"\r\n\r\npurge / HTTP/1.0\nHost: a.test\n\n", HTTP, "a.test"},
		{"GET http://a.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n", HTTP, "a.test"},
		{"GET\t/\tHTTP/1.1\r\nHost: a.test\r\n\r\n", HTTP, ""},
		{"GET http://b.test/", HTTP, ""},
		{http2.ClientPreface, H2C, ""},
		{"SSH-2.0-OpenSSH_9.2\r\n", Opaque, ""},
		{"GET key\r\n", Opaque, ""},
		{"\x00\x00\x00\x08\x04\xd2\x16\x2f", Opaque, ""},
		{"", Opaque, ""},
	} {
		for _, cut := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader} {
			from := cut(strings.NewReader(c.sent))
			o := Open(from, 443)
			for o.Kind == Undecided {
				o.More()
			}
			rest, _ := io.ReadAll(from)
			if o.Kind != c.kind || o.Name != c.name || string(o.Head)+string(rest) != c.sent {
				t.Errorf("%.40q: got the kind %d, the name %q and %d+%d bytes", c.sent, o.Kind, o.Name, len(o.Head), len(rest))
			}
		}
	}
	o := Open(strings.NewReader("GET /"+strings.Repeat("a", 2*maxHead)), 80)
	for o.Kind == Undecided {
		o.More()
	}
	if o.Kind != Garbled {
		t.Errorf("a line with no end has the kind %d", o.Kind)
	}
}

const (
	good    = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	foreign = "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	post    = "POST / HTTP/1.1\r\nhost:A.test.:80\r\n"
	upgrade = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n"
)

func copyHTTP(sent string, switched bool) (string, error) {
	var passed strings.Builder
	err := CopyHTTP(&passed, strings.NewReader(sent), "a.test", func() bool { return switched })
	return passed.String(), err
}

func TestRequestsForTheSitePassIntact(t *testing.T) {
	for _, sent := range []string{
		good + "\r\n" + good,
		post + "Content-Length: 32\r\n\r\n" + foreign + good,
		post + "Transfer-Encoding: chunked\r\n\r\n20\r\n" + foreign + "\r\n0\r\nDigest: x\r\n\r\n" + good,
		upgrade + "\x81\x02hi",
	} {
		if passed, err := copyHTTP(sent, true); err != nil || passed != sent {
			t.Errorf("%q became %q, %v", sent, passed, err)
		}
	}
}

func TestEveryRequestIsChecked(t *testing.T) {
	for _, bad := range []string{
		foreign,
		"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"GET http://a.test@b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"GET / HTTP/1.0\r\n\r\n",
		"GET / HTTP/1.1\r\nHost: a.test:80@b.test\r\n\r\n",
		post + "Host: b.test\r\n\r\n",
		post + "Host : b.test\r\n\r\n",
		post + " b.test\r\n\r\n",
		post + "X: y\rHost: b.test\r\n\r\n",
		post + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n",
		post + "Content-Length: +5\r\n\r\n",
		post + "Transfer-Encoding: gzip\r\n\r\n",
		post + "X: " + strings.Repeat("y", maxHead) + "\r\n\r\n",
		http2.ClientPreface,
	} {
		for _, before := range []string{"", good, upgrade} { // the server declines the upgrade
			passed, err := copyHTTP(before+bad, false)
			if _, refused := errors.AsType[Refusal](err); !refused || passed != before {
				t.Errorf("of %.100q, %.100q passed: %v", before+bad, passed, err)
			}
		}
	}
	for _, sent := range []string{good + upgrade, strings.Replace(upgrade, "websocket", "h2c", 1)} {
		if passed, err := copyHTTP(sent+foreign, true); err == nil || strings.Contains(passed, "Upgrade") {
			t.Errorf("of %q, %q passed: %v", sent, passed, err)
		}
	}
}

func TestEveryHTTP2RequestIsChecked(t *testing.T) {
	sent := bytes.NewBufferString(http2.ClientPreface)
	var block bytes.Buffer
	frames, encoder := http2.NewFramer(sent, nil), hpack.NewEncoder(&block)
	var fine int
	for i, host := range []string{"a.test:50051", "a.test:50051", "b.test"} {
		fine = sent.Len()
		block.Reset()
		id := uint32(2*i + 1)
		if err := errors.Join(
			encoder.WriteField(hpack.HeaderField{Name: ":path", Value: "/x"}), encoder.WriteField(hpack.HeaderField{Name: ":authority", Value: host}),
			frames.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true}),
			frames.WriteData(id, true, []byte("body")),
		); err != nil {
			t.Fatal(err)
		}
	}
	var passed bytes.Buffer
	err := CopyH2C(&passed, bytes.NewReader(sent.Bytes()), "a.test")
	if _, refused := errors.AsType[Refusal](err); !refused || !bytes.Equal(passed.Bytes(), sent.Bytes()[:fine]) {
		t.Errorf("%d bytes passed, want %d: %v", passed.Len(), fine, err)
	}
}
