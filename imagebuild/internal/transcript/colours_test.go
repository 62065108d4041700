package transcript

import (
	"strings"
	"testing"
)

func TestOrdersToATerminalAreLeftOut(t *testing.T) {
	const output = "\x1b[1;31merror\x1b[0m\x1b(B: \x1b[2K\x1b[?25l\x1b]8;;http://a.test\x1b\\é\x1b]0;title\a [1m]\n"
	var lines []string
	transcript := &Transcript{Log: func(line string) { lines = append(lines, line) }}
	for i := range len(output) {
		_, _ = transcript.Write([]byte{output[i]})
	}
	if want := "error: é [1m]"; len(lines) != 1 || lines[0] != want || !strings.HasSuffix(transcript.String(), "\n"+want) {
		t.Errorf("the log has %q, and the error %q", lines, transcript)
	}
}
