package display

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestPulseFillsOnlyASilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lines := make(chan string, 10)
		log, stop := Pulse(func(line string) { lines <- line })
		for _, pause := range []int{20, 20, 70} {
			log("step")
			time.Sleep(time.Duration(pause) * time.Second)
		}
		stop()
		time.Sleep(time.Hour)
		close(lines)
		var got []string
		for line := range lines {
			got = append(got, strings.TrimSpace(line))
		}
		if want := "step|step|step|still at work, after 30s with no output|still at work, after 1m0s with no output"; strings.Join(got, "|") != want {
			t.Errorf("got %q", got)
		}
	})
}
