package hostcheck

import (
	"errors"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestOnlyASuiteThatRanWholePasses(t *testing.T) {
	const start = "=== RUN   TestAll\n=== RUN   TestAll/one\n    a_test.go:1: chatter\n=== RUN   TestAll/two\n    a_test.go:2: the reason\n"
	ending := func(all, two string) string {
		return start + "--- " + all + ": TestAll (1s)\n    --- PASS: TestAll/one (1s)\n    --- " + two + ": TestAll/two (0s)\n"
	}
	for _, c := range []struct {
		output  string
		exit    error
		verdict api.Verdict
		detail  string
	}{
		{ending("PASS", "PASS"), nil, "", ""},
		{ending("PASS", "SKIP"), nil, api.VerdictWarn, "SKIP TestAll/two\n    a_test.go:2: the reason"},
		{ending("FAIL", "FAIL"), errors.New("status 1"), api.VerdictFail, "the reason"},
		{ending("PASS", "PASS"), errors.New("status 1"), api.VerdictFail, "status 1"},
		{"=== RUN   TestAll\n    a_test.go:3: no guests\n--- SKIP: TestAll (0s)\nPASS\n", nil, api.VerdictFail, "no guests"},
		{"testing: warning: no tests to run\nPASS\n", nil, api.VerdictFail, "no tests to run"},
		{start + "panic: broken\n", errors.New("status 2"), api.VerdictFail, "panic: broken"},
	} {
		got := judgeSuite(c.output, "TestAll", c.exit)
		if got.Verdict != c.verdict || !strings.Contains(got.Detail, c.detail) || c.exit == nil && strings.Contains(got.Detail, "chatter") {
			t.Errorf("%s\ngives %+v", c.output, got)
		}
	}
}
