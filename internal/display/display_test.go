package display

import (
	"strings"
	"testing"
)

func TestNothingReachesTheTerminal(t *testing.T) {
	const hostile = "é日本 \x1b]0;x\a\u009b\u202e\xff\x7f\r|\r\n\t"
	const escaped = `é日本 \x1b]0;x\a\u009b\u202e\xff\x7f\r|`
	if got := Line(hostile); got != escaped+`\r\n\t` {
		t.Errorf("Line: %q", got)
	}
	if got := Text(hostile); got != escaped+"\n\t" {
		t.Errorf("Text: %q", got)
	}
}

func TestTable(t *testing.T) {
	var out strings.Builder
	err := Table(&out, [][]string{{"A", "B"}, {"é\n", ""}, {"", Shorten(Command([]string{"sh", "it's long"}), 12)}})
	if want := "A    B\né\\n\n     sh 'it'\\''s…\n"; err != nil || out.String() != want {
		t.Fatalf("%q, %v", out.String(), err)
	}
}
