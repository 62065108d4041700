package testenv

import (
	"os"
	"regexp"
	"testing"
)

var shellBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```$")

// Commands returns the shell blocks of a page of the manual.
func Commands(t testing.TB, page string) (blocks []string) {
	t.Helper()
	text, err := os.ReadFile(page)
	for _, match := range shellBlock.FindAllSubmatch(text, -1) {
		blocks = append(blocks, string(match[1]))
	}
	if blocks == nil {
		t.Fatalf("%s has no commands: %v", page, err)
	}
	return blocks
}
