package inspect

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A Refusal says why a request was not passed on.
type Refusal string

func (r Refusal) Error() string { return string(r) }

func malformed(what string) Refusal {
	return Refusal("the node cannot tell which site a request is for: " + what)
}

func onlyFor(site string, hosts []string) error {
	if len(hosts) == 0 {
		return malformed("it has no Host")
	}
	for _, host := range hosts {
		if !strings.EqualFold(strings.TrimSuffix(host, "."), site) {
			return Refusal(fmt.Sprintf("a request for %.100q was sent on a connection to %s", host, site))
		}
	}
	return nil
}

func withoutPort(authority string) string {
	if host, port, err := net.SplitHostPort(authority); err == nil && strings.Trim(port, "0123456789") == "" {
		return host
	}
	return authority
}

// CopyHTTP passes on HTTP/1 requests while they are for site, and returns nil when
// from ends between two. If the first request asks for an upgrade, switched must wait
// for the server's answer and report whether it agreed; all that follows is then passed
// on unread. Later requests lose their Upgrade header, as does one for HTTP/2.
func CopyHTTP(to io.Writer, from io.Reader, site string, switched func() bool) error {
	in := bufio.NewReaderSize(from, 32<<10)
	for first := true; ; first = false {
		r, err := readRequest(in)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = onlyFor(site, r.hosts)
		}
		if err != nil {
			return err
		}
		upgrade := first && r.upgrade != "" && !otherHTTP.MatchString(r.upgrade)
		if !upgrade {
			r.fields = slices.DeleteFunc(r.fields, func(f field) bool { return f.name == "upgrade" })
		}
		if err := writeFields(to, r.line, r.fields); err != nil {
			return err
		}
		if err := r.copyBody(to, in); err != nil {
			return err
		}
		if upgrade && switched() {
			_, err := io.Copy(to, in)
			return err
		}
	}
}

// otherHTTP matches the upgrades after which a client could name another site.
var otherHTTP = regexp.MustCompile(`(?i)h2|http|tls`)

type request struct {
	line    string // as it came, with its end and any empty lines before it
	fields  []field
	hosts   []string // from the target and the header
	upgrade string
	length  int64
	chunked bool
}

type field struct{ line, name, value string }

// readRequest accepts only what every server reads in the same way.
func readRequest(in *bufio.Reader) (r request, err error) {
	budget, line := maxHead, ""
	for line == "" {
		raw, err := readLine(in, &budget)
		if err != nil {
			return r, err
		}
		r.line, line = r.line+raw, trimEnd(raw)
	}
	parts := strings.Split(line, " ")
	if len(parts) != 3 || !httpguts.ValidHeaderFieldName(parts[0]) || parts[2] != "HTTP/1.1" && parts[2] != "HTTP/1.0" ||
		strings.ContainsFunc(line, func(c rune) bool { return c < ' ' }) {
		return r, malformed("its first line is not HTTP/1")
	}
	if target := parts[1]; !strings.HasPrefix(target, "/") && target != "*" {
		if parts[0] == "CONNECT" {
			target = "//" + target
		}
		parsed, err := url.Parse(target)
		if err != nil || parsed.User != nil {
			return r, malformed("its target is not a plain URL")
		}
		r.hosts = append(r.hosts, parsed.Hostname())
	}
	if r.fields, err = readFields(in, &budget); err != nil {
		return r, err
	}
	framings := 0
	for _, f := range r.fields {
		switch f.name {
		case "host":
			r.hosts = append(r.hosts, withoutPort(f.value))
		case "upgrade":
			r.upgrade += f.value + ","
		case "content-length":
			length, err := strconv.ParseUint(f.value, 10, 63)
			if r.length, framings = int64(length), framings+1; err != nil {
				return r, malformed("its Content-Length is not a number")
			}
		case "transfer-encoding":
			if r.chunked, framings = true, framings+1; !strings.EqualFold(f.value, "chunked") || parts[2] != "HTTP/1.1" {
				return r, malformed("its Transfer-Encoding is not HTTP/1.1's chunked")
			}
		}
	}
	if framings > 1 {
		return r, malformed("it states its length twice")
	}
	return r, nil
}

func readLine(in *bufio.Reader, budget *int) (string, error) {
	var line []byte
	for {
		part, err := in.ReadSlice('\n')
		if *budget -= len(part); *budget < 0 {
			return "", malformed("its header is longer than 64 KiB")
		}
		if line = append(line, part...); !errors.Is(err, bufio.ErrBufferFull) {
			return string(line), err
		}
	}
}

func trimEnd(line string) string { return strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r") }

func readFields(in *bufio.Reader, budget *int) (fields []field, err error) {
	for {
		line, err := readLine(in, budget)
		if line = trimEnd(line); err != nil || line == "" {
			return fields, err
		}
		name, value, ok := strings.Cut(line, ":")
		if !ok || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, malformed("a line of its header is not NAME: VALUE")
		}
		fields = append(fields, field{line, strings.ToLower(name), strings.Trim(value, " \t")})
	}
}

func writeFields(to io.Writer, before string, fields []field) error {
	out := bytes.NewBufferString(before)
	for _, f := range fields {
		out.WriteString(f.line + "\r\n")
	}
	out.WriteString("\r\n")
	_, err := out.WriteTo(to)
	return err
}

// copyBody frames chunks anew, so that the server cannot see another end than this.
func (r request) copyBody(to io.Writer, in *bufio.Reader) error {
	if !r.chunked {
		_, err := io.CopyN(to, in, r.length)
		return err
	}
	if _, err := io.Copy(httputil.NewChunkedWriter(to), httputil.NewChunkedReader(in)); err != nil {
		return err
	}
	trailer, err := readFields(in, new(maxHead))
	if err != nil {
		return err
	}
	return writeFields(to, "0\r\n", slices.DeleteFunc(trailer, func(f field) bool { return !httpguts.ValidTrailerHeader(f.name) }))
}

// CopyH2C passes on HTTP/2 frames while every request is for site.
func CopyH2C(to io.Writer, from io.Reader, site string) error {
	held := &heldFrames{}
	in := io.TeeReader(bufio.NewReader(from), held)
	preface := make([]byte, len(http2.ClientPreface))
	if _, err := io.ReadFull(in, preface); err != nil || string(preface) != http2.ClientPreface {
		return malformed("it does not start as HTTP/2 does")
	}
	frames := http2.NewFramer(nil, in)
	frames.SetMaxReadFrameSize(maxFrame)
	frames.MaxHeaderListSize = maxHead
	frames.ReadMetaHeaders = hpack.NewDecoder(4<<10, nil)
	frames.ReadMetaHeaders.SetAllowedMaxDynamicTableSize(maxHead)
	for {
		if _, err := held.WriteTo(to); err != nil {
			return err
		}
		frame, err := frames.ReadFrame()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		headers, ok := frame.(*http2.MetaHeadersFrame)
		if !ok {
			continue
		}
		var hosts []string
		for _, f := range headers.Fields {
			if f.Name == ":authority" || f.Name == "host" {
				hosts = append(hosts, withoutPort(f.Value))
			}
		}
		switch trailer := len(headers.PseudoFields()) == 0 && len(hosts) == 0; {
		case headers.Truncated:
			return malformed("its header is longer than 64 KiB")
		case strings.Contains(strings.SplitN(headers.PseudoValue("path"), "/", 2)[0], ":"):
			return malformed("its path is a URL")
		case !trailer:
			if err := onlyFor(site, hosts); err != nil {
				return err
			}
		}
	}
}

const maxFrame = 1 << 20

// heldFrames keeps one frame, or one header's run of them, until it has been checked.
type heldFrames struct{ bytes.Buffer }

func (h *heldFrames) Write(p []byte) (int, error) {
	if h.Len() > maxFrame+maxHead {
		return 0, malformed("its header does not end")
	}
	return h.Buffer.Write(p)
}
