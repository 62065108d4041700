package bootslot_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

func TestATwinBootsWhatIsRunning(t *testing.T) {
	m, twin := bootslottest.New(t, release("A")), bootslottest.New(t, release("stranger"))
	for _, version := range []string{"x", "y", "z"} {
		must(t, update(t, twin, version).MarkGood())
	}
	config := filepath.Join(twin.Root, "efi/kiln/host.toml")
	must(t, errors.Join(os.MkdirAll(filepath.Dir(config), 0o700), os.WriteFile(config, []byte("another's"), 0o600)))
	var written string
	copied := func(s *bootslot.Slots, wantWritten, want string) {
		t.Helper()
		must(t, s.CopyTo(twin.Root, func(slot string) error { written += slot; return nil }))
		if expect(t, twin.Boot(t), want); written != wantWritten {
			t.Errorf("the slots %q have been written, want %q", written, wantWritten)
		}
	}
	copied(m.Boot(t), "a", "a=A good, b= empty")
	copied(m.Boot(t), "a", "a=A good, b= empty")
	if _, err := os.Stat(config); err == nil {
		t.Error("the twin keeps another host's config")
	}

	s := update(t, m, "B")
	if edition, err := s.Edition(); edition != "" || err != nil {
		t.Errorf("a release on trial has the edition %q, %v", edition, err)
	}
	must(t, s.MarkGood())
	refused := s.CopyTo(twin.Root, func(string) error { return errors.New("the power fails") })
	if expect(t, twin.Boot(t), "a=A good, b= empty"); refused == nil {
		t.Error("the copy succeeded")
	}
	copied(s, "ab", "b=B good, a=A good")
	must(t, s.Rollback())
	s = m.Boot(t)
	must(t, s.MarkGood())
	copied(s, "ab", "a=A good, b=B good")
}
