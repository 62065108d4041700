package vmm

import (
	"context"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

func TestTheConsoleIsBoundedAndHarmless(t *testing.T) {
	var c Console
	c.Follow(strings.NewReader(strings.Repeat("flood ", 50_000) + "\r\nred \x1b[31m \x9b \u009b \u202e bell \a\r\nlast\tline é\r\n"))
	c.drain(time.Minute)
	if got, want := c.Tail(2), "red �[31m � � � bell �\nlast\tline é"; got != want {
		t.Errorf("the tail is %q, want %q", got, want)
	}
	if len(c.data) != consoleSize || len(c.Tail(3)) > 4096 {
		t.Errorf("it holds %d bytes, and its tail has %d", len(c.data), len(c.Tail(3)))
	}
}

func TestAwaitFindsTextThatComesInPieces(t *testing.T) {
	var c Console
	c.Follow(iotest.OneByteReader(strings.NewReader("..ready..")))
	if err := c.Await(t.Context(), "ready"); err != nil {
		t.Error(err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if c.Await(ended, "never") == nil {
		t.Error("it found what was never printed")
	}
}
