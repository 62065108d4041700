package testenv

import (
	"strings"

	"golang.org/x/text/encoding/unicode"
)

// UTF16 returns text as PowerShell saves it: in UTF-16, with a byte order mark and CRLF.
func UTF16(text string) string {
	saved, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n"))
	return saved
}
