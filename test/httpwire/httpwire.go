// Package httpwire holds a proxy to passing HTTP on as it came. It makes up exchanges, speaks
// them as raw bytes on both sides, and compares what arrives.
package httpwire

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// A message is a request or an answer, less its framing.
type message struct {
	// first is the method and the target, or the status.
	first           string
	header, trailer http.Header
	body            []byte
	chunked         bool
}

func pick(random *rand.Rand, from ...string) string { return from[random.IntN(len(from))] }

func text(random *rand.Rand, most int, pieces ...string) (s string) {
	for range random.IntN(most + 1) {
		s += pick(random, pieces...)
	}
	return s
}

var targetPieces = []string{
	"a", "Z", "/", "/.", "/..", "//", "%2F", "%2f", "%41", "%00", "%25", "%e2%82%ac", "é", "+", ";", "=", "&", ",", ":", "@", "|", "{", "}", "[", "]", `"`, "'", "^", "`", "<", ">", `\`, "*", "~",
}

var names = []string{
	"Accept", "Accept-Encoding", "Authorization", "Cache-Control", "Content-Encoding", "Content-Type", "Cookie", "Date", "Etag", "Forwarded", "Location",
	"Range", "Referer", "Server", "Set-Cookie", "Via", "X-Amz-Date", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "x_under_score", "X-Empty",
}

func newMessage(random *rand.Rand, first string, mayHaveBody bool) message {
	m := message{first: first, header: http.Header{}, trailer: http.Header{}}
	value := func() string {
		return strings.TrimSpace(text(random, 6, "a", "gzip", "b=c", "; ", ";", ",", ", ", " ", "  ", "\t", `"`, "%zz", "é", "\xff", "//", "="))
	}
	for range random.IntN(12) {
		m.header.Add(pick(random, names...), value())
	}
	if !mayHaveBody {
		return m
	}
	m.body = make([]byte, []int{0, 1, 100, 70_000}[random.IntN(4)])
	for i := range m.body {
		m.body[i] = "<html>\x1f\x8b\r\n0\x00"[random.IntN(12)]
	}
	if m.chunked = random.IntN(2) == 0; m.chunked && len(m.body) > 0 && random.IntN(2) == 0 {
		m.trailer.Add("X-Checksum", "v"+value())
	}
	return m
}

func (m message) write(w io.Writer, line string, more http.Header, mayHaveBody bool) error {
	out := bytes.NewBufferString(line + "\r\n")
	_ = more.Write(out)
	for _, name := range slices.Sorted(maps.Keys(m.header)) {
		for _, value := range m.header[name] {
			fmt.Fprintf(out, "%s: %s\r\n", name, value)
		}
	}
	switch {
	case m.chunked:
		for name := range m.trailer {
			fmt.Fprintf(out, "Trailer: %s\r\n", name)
		}
		out.WriteString("Transfer-Encoding: chunked\r\n\r\n")
		chunks := httputil.NewChunkedWriter(out)
		_, _ = chunks.Write(m.body)
		_ = chunks.Close()
		_ = m.trailer.Write(out)
		out.WriteString("\r\n")
	case mayHaveBody:
		fmt.Fprintf(out, "Content-Length: %d\r\n\r\n%s", len(m.body), m.body)
	default:
		out.WriteString("\r\n")
	}
	_, err := out.WriteTo(w)
	return err
}

// read uses none of net/http's parsers, which mend what they read.
func read(in *bufio.Reader) (line string, m message, err error) {
	lines := textproto.NewReader(in)
	if line, err = lines.ReadLine(); err != nil {
		return "", m, err
	}
	header, err := lines.ReadMIMEHeader()
	if m.header, m.trailer = http.Header(header), (http.Header{}); err != nil {
		return "", m, err
	}
	if m.header.Get("Transfer-Encoding") == "chunked" {
		if m.body, err = io.ReadAll(httputil.NewChunkedReader(in)); err == nil {
			header, err = lines.ReadMIMEHeader()
			m.trailer = http.Header(header)
		}
	} else {
		length, _ := strconv.Atoi(m.header.Get("Content-Length"))
		m.body = make([]byte, length)
		_, err = io.ReadFull(in, m.body)
	}
	return line, m, err
}

// A Proxy is what is under test.
type Proxy struct {
	// Dial connects to its front, and Server is what its back connects to.
	Dial   func() (net.Conn, error)
	Server net.Listener
	// Header is added to each request, and must have the Host.
	Header http.Header
	// Ruled are the headers that it is meant to change, in a request and in an answer.
	RuledIn, RuledOut []string
}

// Check passes rounds of exchanges through p, the same ones each time.
func Check(t *testing.T, p Proxy, rounds int) {
	t.Helper()
	answers, arrived := make(chan message, 1), make(chan message, 1)
	go serve(p.Server, answers, arrived)
	for seed := range uint64(rounds) {
		random := rand.New(rand.NewPCG(seed, 0))
		method := pick(random, "GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND")
		target := "/a" + text(random, 8, targetPieces...) + pick(random, "", "?", "?"+text(random, 8, append(targetPieces, "?", "%", "%zz")...))
		request := newMessage(random, method+" "+target, method != "GET")
		answer := newMessage(random, pick(random, "200", "201", "206", "299", "301", "404", "418", "500"), true)
		answers <- answer

		conn, err := p.Dial()
		if err != nil {
			t.Fatal(err)
		}
		var line string
		var got message
		if err = request.write(conn, request.first+" HTTP/1.1", p.Header, method != "GET"); err == nil {
			line, got, err = read(bufio.NewReader(conn))
		}
		if _ = conn.Close(); err != nil || len(arrived) == 0 {
			t.Fatalf("seed %d: %q did not arrive: %q %.200q (%v)", seed, request.first, line, got.body, err)
		}
		got.first = strings.Fields(line)[1]
		compare(t, fmt.Sprintf("seed %d: the request", seed), <-arrived, request, append(slices.Collect(maps.Keys(p.Header)), p.RuledIn...))
		compare(t, fmt.Sprintf("seed %d: the answer", seed), got, answer, p.RuledOut)
	}
}

func serve(listener net.Listener, answers <-chan message, arrived chan<- message) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			defer conn.Close()
			for in := bufio.NewReader(conn); ; {
				line, request, err := read(in)
				if err != nil {
					return
				}
				request.first = strings.TrimSuffix(line, " HTTP/1.1")
				arrived <- request
				answer := <-answers
				_ = answer.write(conn, "HTTP/1.1 "+answer.first+" Anything", nil, true)
			}
		}()
	}
}

func compare(t *testing.T, what string, got, sent message, ruled []string) {
	t.Helper()
	for _, name := range append(ruled, "Connection", "Content-Length", "Transfer-Encoding", "Trailer") {
		got.header.Del(name)
		sent.header.Del(name)
	}
	for part, both := range map[string][2]any{"first line": {got.first, sent.first}, "header": {got.header, sent.header}, "trailer": {got.trailer, sent.trailer}} {
		if got, sent := fmt.Sprintf("%q", both[0]), fmt.Sprintf("%q", both[1]); got != sent {
			t.Fatalf("%s's %s arrived as\n%s, and was sent as\n%s", what, part, got, sent)
		}
	}
	if !bytes.Equal(got.body, sent.body) {
		t.Fatalf("%s's body of %d bytes arrived as another, of %d", what, len(sent.body), len(got.body))
	}
}
