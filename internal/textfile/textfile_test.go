package textfile_test

import (
	"testing"

	"github.com/kilnvm/kiln/internal/textfile"
)

func TestDecode(t *testing.T) {
	for content, want := range map[string]string{
		"":                           "",
		"a":                          "a",
		"\ufeff":                     "",
		"\ufeffé\r\n":                "é\r\n",
		"\xff\xfe\xe9\x00\r\x00":     "é\r",
		"\xfe\xff\x00\xe9\x00\r":     "é\r",
		"\xff\xfe\x3d\xd8\x25\xddx":  "🔥\ufffd",
		"Latin-1 \xe9 is left as is": "Latin-1 \xe9 is left as is",
		"\ufeffeven here: \xe9":      "even here: \xe9",
	} {
		if got := textfile.Decode([]byte(content)); string(got) != want {
			t.Errorf("%q: got %q, want %q", content, got, want)
		}
	}
}
