package testenv

import (
	"os"
	"testing"
)

// Generated fails unless a file has the given content. Under `make references` it writes that.
func Generated(t testing.TB, path, content string) {
	t.Helper()
	if os.Getenv("KILN_GENERATE") != "" {
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, _ := os.ReadFile(path); string(got) != content {
		t.Errorf("%s is stale; run `make references`", path)
	}
}
