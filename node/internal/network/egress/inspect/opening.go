// Package inspect reads what a guest sends on a connection, to learn which site it
// asks for. It changes nothing that it need not, and refuses what it cannot be sure of.
package inspect

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"regexp"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Kind is the protocol that a connection starts with.
type Kind int

// The kinds of an Opening.
const (
	Opaque    Kind = iota // none that names a site
	Undecided             // a line that may yet become an HTTP request
	TLS
	HTTP
	H2C     // HTTP/2 without TLS
	Garbled // it starts like one of those, and is none
)

// maxHead bounds what is held back while it is read.
const maxHead = 64 << 10

// An Opening is the start of what a guest sends.
type Opening struct {
	Kind Kind
	// Name is the site that it asks for, as it was written. It may be empty.
	Name string
	// Head is all that has been read.
	Head []byte

	from io.Reader
	port uint16
}

// Open waits for the first bytes of a connection to the given port.
func Open(from io.Reader, port uint16) *Opening {
	o := &Opening{from: from, port: port}
	o.More()
	return o
}

// More reads on from an Undecided opening. Its Head can safely be passed on first,
// since it is no request yet. That lets through the protocols whose client waits for an
// answer after a few letters.
func (o *Opening) More() {
	if _, err := (recorder{o}).Read(make([]byte, 4<<10)); err != nil {
		o.Kind = Opaque
		if len(o.Head) >= maxHead {
			o.Kind = Garbled
		}
		return
	}
	if o.startsTLS() {
		o.readHello()
		return
	}
	if o.Kind = classifyText(o.Head); o.Kind != HTTP {
		return
	}
	in := bufio.NewReader(o.replay())
	if start, _ := in.Peek(len(h2cMethod)); string(start) == h2cMethod {
		o.Kind = H2C
	} else if request, err := readRequest(in); err == nil && len(request.hosts) > 0 {
		o.Name = request.hosts[0]
	}
}

const h2cMethod = "PRI *"

// replay reads the opening from its start, and keeps what it reads beyond.
func (o *Opening) replay() io.Reader { return io.MultiReader(bytes.NewReader(o.Head), recorder{o}) }

type recorder struct{ *Opening }

func (r recorder) Read(p []byte) (int, error) {
	if len(r.Head) >= maxHead {
		return 0, errors.New("the opening is too long")
	}
	n, err := r.from.Read(p)
	r.Head = append(r.Head, p[:n]...)
	return n, err
}

// startsTLS looks for any type of record, because some servers skip alerts that come
// before the hello. Others overlook a record's version, so on TLS's own port that is
// not asked for.
func (o *Opening) startsTLS() bool {
	const firstType, lastType, version = 20, 23, 3
	if o.Head[0] < firstType || o.Head[0] > lastType {
		return false
	}
	var start [2]byte
	_, _ = io.ReadFull(o.replay(), start[:])
	return start[1] == version || o.port == 443
}

func (o *Opening) readHello() {
	o.Kind = Garbled
	_ = tls.Server(muteConn{from: o.replay()}, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			o.Kind, o.Name = TLS, hello.ServerName
			return nil, io.EOF
		},
	}).Handshake()
}

// muteConn lets crypto/tls read a hello and answer nothing.
type muteConn struct {
	net.Conn
	from io.Reader
}

func (c muteConn) Read(p []byte) (int, error) { return c.from.Read(p) }
func (muteConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

// requestLine is wider than the standard, as servers are. Its second form is HTTP/0.9.
var requestLine = regexp.MustCompile(`(?i)[\s\v]HTTP/|^GET\s+https?://`)

func classifyText(head []byte) Kind {
	line, _, whole := strings.Cut(strings.TrimLeft(string(head), " \t\r\n"), "\n")
	method := line
	if end := strings.IndexAny(line, " \t\r\v\f"); end >= 0 {
		method = line[:end]
	}
	switch {
	case line != "" && !httpguts.ValidHeaderFieldName(method):
		return Opaque
	case requestLine.MatchString(line):
		return HTTP
	case !whole:
		return Undecided
	default:
		return Opaque
	}
}
