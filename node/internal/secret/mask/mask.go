// Package mask hides values in what a server sends back.
//
// A value is overwritten by as many asterisks, so lengths, offsets and the framing of
// whatever holds it stay as they were.
package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// A Set is the texts to hide. The zero value hides nothing.
type Set struct {
	texts [][]byte
}

// Empty reports that there is nothing to hide.
func (s *Set) Empty() bool { return len(s.texts) == 0 }

// Add hides a value as it is, and as JSON, a URL or base64 would spell it.
func (s *Set) Add(value string) {
	var quoted bytes.Buffer
	encoder := json.NewEncoder(&quoted)
	for _, escapeHTML := range []bool{false, true} {
		quoted.Reset()
		encoder.SetEscapeHTML(escapeHTML)
		_ = encoder.Encode(value) // a string always encodes
		text := quoted.String()[1 : quoted.Len()-2]
		s.AddExact(text)
		s.AddExact(strings.ReplaceAll(text, "/", `\/`))
	}
	s.AddExact(value)
	s.AddExact(url.QueryEscape(value))
	s.AddExact(url.PathEscape(value))
	// Within longer base64, the characters that depend on the value alone come in
	// three forms, by how many bytes precede it.
	for before := range 3 {
		encoded := base64.RawStdEncoding.EncodeToString(append(make([]byte, before), value...))
		own := encoded[(before*8+5)/6 : (before+len(value))*8/6]
		s.AddExact(own)
		s.AddExact(strings.NewReplacer("+", "-", "/", "_").Replace(own))
	}
}

// AddExact hides one text.
func (s *Set) AddExact(text string) {
	if text != "" && !slices.ContainsFunc(s.texts, func(known []byte) bool { return string(known) == text }) {
		s.texts = append(s.texts, []byte(text))
	}
}

// cover overwrites in out each stretch of in that is one of the texts, overlapping
// ones too, and reports whether there was any.
func (s *Set) cover(out, in []byte) (found bool) {
	for _, text := range s.texts {
		for from, done := 0, 0; ; from++ {
			i := bytes.Index(in[from:], text)
			if i < 0 {
				break
			}
			from, found = from+i, true
			for done = max(done, from); done < from+len(text); done++ {
				out[done] = '*'
			}
		}
	}
	return found
}

// unfinished is the length of the longest end of in that begins one of the texts.
func (s *Set) unfinished(in []byte) (longest int) {
	for _, text := range s.texts {
		for n := min(len(text)-1, len(in)); n > longest; n-- {
			if tail := in[len(in)-n:]; tail[0] == text[0] && bytes.HasPrefix(text, tail) {
				longest = n
			}
		}
	}
	return longest
}

// String masks a whole text.
func (s *Set) String(text string) string {
	out := []byte(text)
	s.cover(out, []byte(text))
	return string(out)
}

// Header masks values, and drops a field whose very name holds a text.
func (s *Set) Header(header http.Header) {
	for name, values := range header {
		for i, value := range values {
			values[i] = s.String(value)
		}
		lower := bytes.ToLower([]byte(name))
		if slices.ContainsFunc(s.texts, func(text []byte) bool { return len(text) <= len(name) && bytes.Contains(lower, bytes.ToLower(text)) }) {
			delete(header, name)
		}
	}
}

// A stream masks bytes that come in pieces. It holds back only an end that may be
// the beginning of a text.
type stream struct {
	set *Set
	// raw and masked start with the bytes that were last returned, and go on with
	// those that are held back.
	raw, masked []byte
	returned    int
	found       bool
}

func (s *stream) held() int { return len(s.raw) - s.returned }

// push returns the bytes that are now safe, which are valid until the next call.
// With last set, it holds nothing back.
func (s *stream) push(piece []byte, last bool) []byte {
	s.raw = append(slices.Delete(s.raw, 0, s.returned), piece...)
	s.masked = append(slices.Delete(s.masked, 0, s.returned), piece...)
	s.found = s.set.cover(s.masked, s.raw) || s.found
	if s.returned = len(s.raw); !last {
		s.returned -= s.set.unfinished(s.raw)
	}
	return s.masked[:s.returned]
}

const pieceSize = 32 << 10

// pieces is a reader of what a function returns, until that fails.
type pieces struct {
	next  func() ([]byte, error)
	ready []byte
	err   error
}

func (r *pieces) Read(p []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil {
		r.ready, r.err = r.next()
	}
	n := copy(p, r.ready)
	if r.ready = r.ready[n:]; len(r.ready) > 0 {
		return n, nil
	}
	return n, r.err
}

// Reader masks r. If r breaks off, the bytes that were held back are dropped.
func (s *Set) Reader(r io.Reader) io.Reader {
	masking, buffer := &stream{set: s}, make([]byte, pieceSize)
	return &pieces{next: func() ([]byte, error) {
		n, err := r.Read(buffer)
		return masking.push(buffer[:n], err == io.EOF), err
	}}
}
