// Package bootslottest lays out an appliance's slots in a folder, and plays its
// boot loader.
package bootslottest

import (
	"bytes"
	"cmp"
	"crypto/ed25519"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
)

// SlotSize is the size of each slot.
const SlotSize = 64 << 10

// A Machine is an appliance's files, for bootslot.OpenAt.
type Machine struct {
	Root string
	// Key signs what Bundle returns. At first it is the one that the machine trusts.
	Key ed25519.PrivateKey
}

// New returns a machine that runs first from slot a.
func New(t testing.TB, first bootslot.Release) *Machine {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	m := &Machine{Root: t.TempDir(), Key: private}
	files, err := bootslot.FirstFiles(first, []byte("loader"), []byte("kernel "+first.Version))
	check(t, err)
	for name, content := range files {
		m.write(t, "efi/"+name, content)
	}
	m.write(t, bootslot.KeyDir+"/0.pem", bootslot.EncodePublicKey(public))
	m.write(t, bootslot.RunDir+"/a", make([]byte, SlotSize))
	m.write(t, bootslot.RunDir+"/b", make([]byte, SlotSize))
	m.Boot(t)
	return m
}

// Bundle returns a signed bundle.
func (m *Machine) Bundle(t testing.TB, r bootslot.Release, root []byte) []byte {
	m.write(t, "kernel", []byte("kernel "+r.Version))
	m.write(t, "root", root)
	var bundle bytes.Buffer
	check(t, bootslot.WriteBundle(&bundle, m.Key, r, filepath.Join(m.Root, "kernel"), filepath.Join(m.Root, "root")))
	return bundle.Bytes()
}

var entryName = regexp.MustCompile(`kiln-(\d+)-(.)[^/]*$`)

// Boot chooses an entry and counts the try, as systemd-boot does.
func (m *Machine) Boot(t testing.TB) *bootslot.Slots {
	entries, err := filepath.Glob(filepath.Join(m.Root, "efi/loader/entries/*.conf"))
	check(t, err)
	rank := func(path string) int {
		if strings.HasSuffix(path, "+0-1.conf") {
			return -1
		}
		sequence, _ := strconv.Atoi(entryName.FindStringSubmatch(path)[1])
		return sequence
	}
	chosen := slices.MaxFunc(entries, func(a, b string) int { return cmp.Compare(rank(a), rank(b)) })
	if stem, counted := strings.CutSuffix(chosen, "+1.conf"); counted {
		check(t, os.Rename(chosen, stem+"+0-1.conf"))
	}
	m.write(t, bootslot.RunDir+"/slot", []byte(entryName.FindStringSubmatch(chosen)[2]+"\n"))
	h, err := bootslot.OpenAt(m.Root)
	check(t, err)
	return h
}

func (m *Machine) write(t testing.TB, name string, content []byte) {
	path := filepath.Join(m.Root, name)
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, content, 0o644))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
