package display

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAStatusGivesWayAndLeavesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var terminal strings.Builder
		s := ShowStatus(&terminal, "work")
		out := s.Above(&terminal)
		for _, text := range []string{"line\n", "half ", "a line\n"} {
			time.Sleep(1100 * time.Millisecond)
			fmt.Fprint(out, text)
		}
		time.Sleep(time.Second)
		s.Stop()
		time.Sleep(time.Minute)
		const want = "work: 1s|line\nwork: 2s|half a line\nwork: 4s|"
		if got := strings.ReplaceAll(terminal.String(), "\r\x1b[K", "|"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
