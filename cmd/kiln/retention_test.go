package main

import (
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestTheRetentionFlag(t *testing.T) {
	for text, want := range map[string]int64{"30d": 2592000, "1ms": 1, "forever": api.KeepForever, "inherit": 0} {
		got := int64(7)
		if err := retentionFlag(&got).Set(text); err != nil || got != want {
			t.Errorf("%s gives %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"0", "0s", "-1", "never", ""} {
		if retentionFlag(new(int64)).Set(text) == nil {
			t.Errorf("%q is taken", text)
		}
	}
}
