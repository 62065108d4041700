package size

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{
		"512MiB": 512 << 20, "512m": 512 << 20, "512Mi": 512 << 20, " 2G ": 2 << 30, "1.5 GB": 3 << 29, "4096": 4096, "0": 0,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "lots", "-1G", "1X", "1,5G", "99999999999P", "NaN"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("Parse(%q) = %d, want an error", text, got)
		}
	}
}
