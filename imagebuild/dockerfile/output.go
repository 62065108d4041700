package dockerfile

import (
	"cmp"
	"io"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// Of one step's output, so much is logged, and so much of its end goes into an error.
const (
	maxLogged = 2 << 20
	maxLine   = 4 << 10
	tailSize  = 2 << 10
)

// A transcript logs a step's output by lines, and keeps its end.
type transcript struct {
	log        func(string)
	line, tail []byte
	logged     int
}

func (t *transcript) Write(p []byte) (int, error) {
	t.tail = append(t.tail, p...)
	t.tail = t.tail[max(len(t.tail)-tailSize, 0):]
	for _, c := range p {
		// A progress bar draws each state after a carriage return.
		if c == '\n' || c == '\r' {
			t.flush()
		} else if t.line = append(t.line, c); len(t.line) >= maxLine {
			t.flush()
		}
	}
	return len(p), nil
}

func (t *transcript) flush() {
	if len(t.line) > 0 && t.logged < maxLogged {
		t.log(string(t.line))
		if t.logged += len(t.line) + 1; t.logged >= maxLogged {
			t.log("(the rest of this step's output is not shown)")
		}
	}
	t.line = t.line[:0]
}

// String is the end of an error message.
func (t *transcript) String() string {
	if text := strings.TrimSpace(string(t.tail)); text != "" {
		return "; its output ended with:\n" + text
	}
	return ""
}

// maxSize bounds each thing that is received, as rootfs bounds what it unpacks to.
func (b *build) maxSize() int64 { return cmp.Or(b.Limits.Size, 128<<30) }

// A boundedWriter fails rather than take more than limit bytes.
type boundedWriter struct {
	w            io.Writer
	limit, taken int64
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	if w.taken += int64(len(p)); w.taken > w.limit {
		return 0, api.Errorf(api.CodeTooLarge, "it is larger than the limit of %s", size.Format(w.limit))
	}
	return w.w.Write(p)
}
