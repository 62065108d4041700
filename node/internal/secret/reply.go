package secret

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/node/internal/network/relay"
	"github.com/kilnvm/kiln/node/internal/secret/mask"
)

// askForReadableReply leaves a server no compression but gzip to choose.
func (x *exchange) askForReadableReply(header http.Header) {
	header.Del("Sec-Websocket-Extensions")
	offers := tokens(header["Accept-Encoding"])
	x.takesGzip = slices.ContainsFunc(offers, func(offer string) bool {
		name, weight, weighted := strings.Cut(strings.ReplaceAll(offer, " ", ""), ";q=")
		q, _ := strconv.ParseFloat(weight, 64)
		return name == "gzip" && (!weighted || q > 0)
	})
	switch {
	case x.takesGzip && header.Get("Range") == "": // a part of gzip data cannot be read
		header.Set("Accept-Encoding", "gzip")
	case len(offers) > 0:
		header.Set("Accept-Encoding", "identity")
	}
}

// tokens splits a header's comma-separated fields.
func tokens(fields []string) (list []string) {
	for token := range strings.SplitSeq(strings.ToLower(strings.Join(fields, ",")), ",") {
		if token = strings.TrimSpace(token); token != "" {
			list = append(list, token)
		}
	}
	return list
}

// compressions are the content codings that would hide a value from masking.
// Servers also put harmless words in that header, such as a charset.
var compressions = []string{"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress", "dcb", "dcz"}

func (x *exchange) maskReply(reply *http.Response) error {
	if reply.StatusCode >= http.StatusMultipleChoices {
		for _, value := range x.hiddenInErrors {
			x.hidden.Add(value)
		}
	}
	if x.hidden.Empty() {
		return nil
	}
	x.hidden.Header(reply.Header)
	x.hidden.Header(reply.Trailer)
	reply.Status = "" // a server's own words after the code
	if socket, ok := reply.Body.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = struct {
			io.Reader
			io.WriteCloser
		}{x.hidden.WebSocket(socket), socket}
		return nil
	}
	if reply.Body == http.NoBody || reply.Request.Method == http.MethodHead {
		return nil
	}
	content, err := x.maskContent(reply)
	if err == nil {
		reply.Body = &maskedBody{Reader: content, Closer: reply.Body, exchange: x, reply: reply}
	}
	return err
}

func (x *exchange) maskContent(reply *http.Response) (content io.Reader, err error) {
	codings := slices.DeleteFunc(tokens(reply.Header["Content-Encoding"]), func(coding string) bool { return !slices.Contains(compressions, coding) })
	decompressed := true
	switch coding := strings.TrimPrefix(strings.Join(codings, ", "), "x-"); {
	case coding == "":
		return x.hidden.Reader(reply.Body), nil
	case coding != "gzip" || reply.StatusCode == http.StatusPartialContent:
		return nil, refuse(http.StatusBadGateway, "the reply from %s cannot be checked for secrets: it is compressed with %s, and only whole gzip data can be", x.route.Host, coding)
	case x.takesGzip:
		content = x.hidden.Gunzip(reply.Body)
	default:
		// Compression that nobody asked for is that of a stored file, whose bytes a
		// client may check.
		content, decompressed, err = x.hidden.Gzip(reply.Body)
	}
	if decompressed {
		reply.ContentLength = -1
		for _, name := range []string{"Content-Encoding", "Content-Length", "Content-Md5", "Content-Digest", "Repr-Digest", "Digest"} {
			reply.Header.Del(name)
		}
	}
	return content, err
}

// A maskedBody also masks the trailers, which arrive with its end.
type maskedBody struct {
	io.Reader
	io.Closer
	exchange *exchange
	reply    *http.Response
}

func (b *maskedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if errors.Is(err, mask.ErrFound) {
		b.exchange.route.Deny(err.Error() + ", and was cut off")
	}
	return n, err
}

func (b *maskedBody) Close() error {
	defer func() { b.exchange.hidden.Header(b.reply.Trailer) }()
	return b.Closer.Close()
}

// A replyWriter masks interim replies, such as early hints, which the proxy passes
// on by itself. It also keeps net/http from adding what the server left out.
type replyWriter struct {
	http.ResponseWriter
	hidden *mask.Set
}

func (w replyWriter) WriteHeader(status int) {
	if header := w.Header(); status < http.StatusOK {
		w.hidden.Header(header)
	} else {
		relay.AddNothing(header)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w replyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
