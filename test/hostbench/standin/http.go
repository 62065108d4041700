package main

import (
	"bytes"
	"strconv"
	"strings"
)

// A request is one of those that Go's client sends: one at a time, with canonical headers.
type request struct {
	route string // the method and the path
	body  []byte // with its framing, if it came in chunks
}

func parseRequest(received []byte) (r request, whole bool) {
	head, body, whole := bytes.Cut(received, []byte("\r\n\r\n"))
	r.route, _, _ = strings.Cut(string(head), " HTTP/")
	r.body = body
	if bytes.Contains(head, []byte("Transfer-Encoding: chunked")) {
		return r, bytes.HasSuffix(body, []byte("0\r\n\r\n"))
	}
	_, rest, _ := strings.Cut(string(head), "Content-Length: ")
	digits, _, _ := strings.Cut(rest, "\r")
	length, _ := strconv.Atoi(digits)
	return r, whole && len(body) >= length
}

func (r request) says(text string) bool { return bytes.Contains(r.body, []byte(text)) }

// text returns a string of the request's JSON by its key.
func (r request) text(key string) string {
	_, rest, _ := strings.Cut(string(r.body), `"`+key+`":`)
	return strings.Split(rest, `"`)[1]
}

// number is text for a number.
func (r request) number(key string) uint64 {
	_, rest, _ := strings.Cut(string(r.body), `"`+key+`":`)
	return must(strconv.ParseUint(rest[:strings.IndexAny(rest, ",}")], 10, 64))
}

const noContent = "HTTP/1.1 204 No Content\r\n\r\n"

func reply(contentType, body string) string {
	return "HTTP/1.1 200 OK\r\nContent-Type: " + contentType + "\r\nContent-Length: " + strconv.Itoa(len(body)) + "\r\n\r\n" + body
}
