package bootslot_test

import (
	"bytes"
	"crypto/ed25519"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

func release(version string) bootslot.Release { return bootslot.Release{Version: version} }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, text string) {
	t.Helper()
	if api.CodeOf(err) == "" || !strings.Contains(err.Error(), text) {
		t.Fatalf("error = %v, want a refusal with %q", err, text)
	}
}

func status(t *testing.T, s *bootslot.Slots) string {
	t.Helper()
	running, idle, err := s.Status()
	must(t, err)
	return fmt.Sprintf("%s=%s %s, %s=%s %s", running.Name, running.Release.Version, running.State, idle.Name, idle.Release.Version, idle.State)
}

func expect(t *testing.T, s *bootslot.Slots, want string) {
	t.Helper()
	if got := status(t, s); got != want {
		t.Fatalf("slots are %q, want %q", got, want)
	}
}

func stage(t *testing.T, s *bootslot.Slots, bundle []byte) error {
	_, err := s.Stage(t.Context(), bytes.NewReader(bundle), nil, nil)
	return err
}

func update(t *testing.T, m *bootslottest.Machine, version string) *bootslot.Slots {
	t.Helper()
	must(t, stage(t, m.Boot(t), m.Bundle(t, release(version), []byte("root "+version))))
	return m.Boot(t)
}

func TestUpdatesAlternateWhateverTheVersionsAreCalled(t *testing.T) {
	m := bootslottest.New(t, release("99"))
	for i := 1; i <= 12; i++ {
		version, slot, other := fmt.Sprint(99-i), "ab"[i%2:][:1], "ba"[i%2:][:1]
		s := update(t, m, version)
		expect(t, s, fmt.Sprintf("%s=%s trial, %s=%d good", slot, version, other, 100-i))
		must(t, errors.Join(s.MarkGood(), s.MarkGood()))
		expect(t, m.Boot(t), fmt.Sprintf("%s=%s good, %s=%d good", slot, version, other, 100-i))
		root, _ := os.ReadFile(filepath.Join(m.Root, bootslot.RunDir, slot))
		kernel, _ := os.ReadFile(filepath.Join(m.Root, "efi/EFI/kiln", slot+".efi"))
		if !bytes.HasPrefix(root, []byte("root "+version)) || string(kernel) != "kernel "+version {
			t.Fatalf("slot %s holds %.10q and %q", slot, root, kernel)
		}
	}
}

func TestAnUnblessedBootReturns(t *testing.T) {
	m := bootslottest.New(t, release("A"))
	s := update(t, m, "B")
	refused(t, stage(t, s, m.Bundle(t, release("C"), nil)), "on trial")
	refused(t, s.Rollback(), "on trial")
	s = m.Boot(t)
	expect(t, s, "a=A good, b=B failed")
	refused(t, s.Rollback(), "failed its trial")
	expect(t, update(t, m, "C"), "b=C trial, a=A good")
}

func TestRollback(t *testing.T) {
	m := bootslottest.New(t, release("A"))
	s := m.Boot(t)
	refused(t, s.Rollback(), "empty")
	must(t, stage(t, s, m.Bundle(t, release("B"), nil)))
	expect(t, s, "a=A good, b=B next")
	must(t, s.Rollback())
	expect(t, m.Boot(t), "a=A good, b= empty")

	s = update(t, m, "B")
	must(t, errors.Join(s.MarkGood(), s.Rollback()))
	expect(t, m.Boot(t), "a=A trial, b=B good")
	expect(t, m.Boot(t), "b=B good, a=A failed")
}

func TestRefusalsBeforeTheWriteKeepBothSlots(t *testing.T) {
	m := bootslottest.New(t, release("A"))
	s := update(t, m, "B")
	must(t, s.MarkGood())
	sound := m.Bundle(t, release("C"), []byte("root"))

	refused(t, stage(t, s, nil), "not an update bundle")
	refused(t, stage(t, s, bytes.Repeat([]byte("disk image"), 1000)), "not an update bundle")
	refused(t, stage(t, s, m.Bundle(t, release("C"), make([]byte, bootslottest.SlotSize+1))), "a slot holds")
	refused(t, stage(t, s, m.Bundle(t, release("C\nefi /other"), nil)), "not a version")
	_, err := s.Stage(t.Context(), bytes.NewReader(sound), func(r bootslot.Release) error {
		refused(t, stage(t, s, sound), "being written")
		return api.Errorf(api.CodePlatformMismatch, "not %s", r.Version)
	}, nil)
	refused(t, err, "not C")
	_, m.Key, _ = ed25519.GenerateKey(nil)
	refused(t, stage(t, s, m.Bundle(t, release("C"), nil)), "signature")

	expect(t, m.Boot(t), "b=B good, a=A good")
}

// Padding is not signed, so some damage is harmless. None may reach a slot that boots.
func TestNoDamagedBundleBoots(t *testing.T) {
	m := bootslottest.New(t, release("A"))
	s := m.Boot(t)
	root := bytes.Repeat([]byte("root"), 200)
	sound := m.Bundle(t, release("B"), root)
	for at := 0; at < len(sound); at += 131 {
		flipped := bytes.Clone(sound)
		flipped[at] ^= 4
		for _, damaged := range [][]byte{flipped, sound[:at]} {
			if err := stage(t, s, damaged); err != nil {
				refused(t, err, "bundle")
				expect(t, s, "a=A good, b= empty")
				continue
			}
			expect(t, s, "a=A good, b=B next")
			written, _ := os.ReadFile(filepath.Join(m.Root, bootslot.RunDir, "b"))
			kernel, _ := os.ReadFile(filepath.Join(m.Root, "efi/EFI/kiln/b.efi"))
			if !bytes.HasPrefix(written, root) || string(kernel) != "kernel B" {
				t.Fatalf("damage at byte %d was staged", at)
			}
			must(t, s.Rollback())
		}
	}
}

func TestKeysAsPeopleSaveThem(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	path := filepath.Join(t.TempDir(), "key.pem")
	must(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(string(bootslot.EncodePrivateKey(private)), "\n", "\r\n")), 0o600))
	if got, err := bootslot.ReadPrivateKey(path); err != nil || !got.Equal(private) {
		t.Fatalf("ReadPrivateKey: %v", err)
	}
	must(t, os.WriteFile(path, bootslot.EncodePublicKey(public), 0o600))
	if _, err := bootslot.ReadPrivateKey(path); err == nil || !strings.Contains(err.Error(), "openssl genpkey") {
		t.Fatalf("a public key as the private one: %v", err)
	}
}

func TestOtherHosts(t *testing.T) {
	if _, err := bootslot.OpenAt(t.TempDir()); !errors.Is(err, bootslot.ErrNotAppliance) {
		t.Fatal(err)
	}
}
