package mcptools

import (
	"strings"
	"testing"
)

func TestPartsSplitNoCharacter(t *testing.T) {
	for pad := range 4 {
		file, whole := []byte(strings.Repeat("x", pad)+strings.Repeat("😀", maxPart)), ""
		for offset := int64(0); ; {
			p := partOf(file[offset:min(len(file), int(offset)+maxPart+1)], offset)
			if whole, offset = whole+p.Text, p.NextOffset; offset == 0 {
				break
			}
		}
		if whole != string(file) {
			t.Errorf("after %d bytes of padding, the parts are not the file", pad)
		}
	}
	if p := partOf([]byte{0xff, 0}, 0); !p.Base64 || p.Text != "/wA=" {
		t.Errorf("bytes are read as %+v", p)
	}
}
