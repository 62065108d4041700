package owner

import (
	"fmt"
	"testing"
)

func TestEachNodeIsFirstForItsShareOfADeadNodesSandboxes(t *testing.T) {
	alive, first := map[string]bool{"aaaaaa": true, "bbbbbb": true, "cccccc": true, "dddddd": true}, map[string]int{}
	for i := range 1000 {
		taken := map[int]bool{}
		for node := range alive {
			r := rank(fmt.Sprint(i), node, alive)
			if taken[r] = true; r == 0 {
				first[node]++
			}
		}
		if len(taken) != len(alive) {
			t.Fatalf("the nodes share ranks: %v", taken)
		}
	}
	for node := range alive {
		if first[node] < 200 {
			t.Errorf("the shares are %v", first)
		}
	}
}
