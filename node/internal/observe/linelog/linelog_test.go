package linelog

import (
	"os"
	"path/filepath"
	"testing"
)

func TestTheLogKeepsTheLatestWithinItsBound(t *testing.T) {
	const bound, first, last, line = 8 << 10, 100_000, 103_000, 7
	dir := t.TempDir()
	open := func() *Log[int] {
		l, err := Open[int](dir, bound)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(l.Close)
		return l
	}
	l := open()
	for number := first; number <= last; number++ {
		if err := l.Append(number); err != nil {
			t.Fatal(err)
		}
		if number%700 == 0 { // a crash tears a line
			_, _ = l.last.WriteString(`{"`)
			l.Close()
			l = open()
		}
	}
	var size int64
	files, _ := filepath.Glob(dir + "/*")
	for _, file := range files {
		info, _ := os.Stat(file)
		size += info.Size()
	}
	if size > bound+line || size < bound*3/4 {
		t.Errorf("the log has %d bytes", size)
	}
	var kept []int
	err := l.Each(t.Context(), func(number int) bool {
		kept = append(kept, number)
		return true
	})
	if err != nil || len(kept) < bound/line*3/4 {
		t.Errorf("only %d lines are kept: %v", len(kept), err)
	}
	for i, number := range kept {
		if want := last - len(kept) + i + 1; number != want {
			t.Fatalf("line %d is %d, want %d", i, number, want)
		}
	}
}
