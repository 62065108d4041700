// Package transcript logs the output of a command in a guest, and keeps its end for an
// error message.
package transcript

import (
	"regexp"
	"strings"
)

const (
	maxLogged = 2 << 20
	maxLine   = 4 << 10
	// TailSize is how many bytes of the end are kept.
	TailSize = 2 << 10
)

// terminalOrder matches what would colour text, move the cursor or name a window.
var terminalOrder = regexp.MustCompile(`\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])`)

func plain(output []byte) string { return string(terminalOrder.ReplaceAll(output, nil)) }

// A Transcript takes one command's output.
type Transcript struct {
	// Log, unless nil, gets each line of the first 2 MiB.
	Log func(line string)

	line, tail []byte
	logged     int
}

func (t *Transcript) Write(p []byte) (int, error) {
	t.tail = append(t.tail, p...)
	t.tail = t.tail[max(len(t.tail)-TailSize, 0):]
	for _, c := range p {
		// A progress bar draws each state after a carriage return.
		if c == '\n' || c == '\r' {
			t.Flush()
		} else if t.line = append(t.line, c); len(t.line) >= maxLine {
			t.Flush()
		}
	}
	return len(p), nil
}

// Flush logs a line that has not ended.
func (t *Transcript) Flush() {
	if t.Log != nil && len(t.line) > 0 && t.logged < maxLogged {
		t.Log(plain(t.line))
		if t.logged += len(t.line) + 1; t.logged >= maxLogged {
			t.Log("(the rest of this step's output is not shown)")
		}
	}
	t.line = t.line[:0]
}

// String is the end of an error message.
func (t *Transcript) String() string {
	if text := strings.TrimSpace(plain(t.tail)); text != "" {
		return "; its output ended with:\n" + text
	}
	return ""
}
