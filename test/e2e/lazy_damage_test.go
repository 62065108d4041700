package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// A ledger is a line that a guest has in one file of a snapshot.
type ledger struct {
	name       string
	ofTemplate bool
	file       string // in the snapshot
	path       string // in the guest
}

func (l ledger) line() string { return "balance-1000 of " + l.name }

// write puts the line together in the guest, so that no script has it.
func (l ledger) write() string {
	return fmt.Sprintf(`echo balance-$((999 + 1)) "of %s" >%s; sync`, l.name, l.path)
}

// ledgers begins with the template's two.
func ledgers() []ledger {
	pausedMemory := vmm.StateFile
	if vmmtest.VMM() == firecracker.Name {
		pausedMemory = vmm.MemoryFile
	}
	return []ledger{
		{"a template's image", true, vmm.BaseFile, "/shipped"},
		{"a template's memory", true, vmm.MemoryFile, "/dev/shm/baked"},
		{"a pause's disk", false, vmm.DiskFile, "/written"},
		{"a pause's memory", false, pausedMemory, "/dev/shm/written"},
	}
}

// checkedLate is so much that a cold file is checked under the running guest, and not before.
const checkedLate = 132 * mib

func (n *testNode) bakeLedgers(t testing.TB, name string, bulk int) *api.Template {
	image, memory := ledgers()[0], ledgers()[1]
	request := api.BuildRequest{Name: name, NoCache: true, Start: memory.write() + "; touch /run/filled", Ready: "test -e /run/filled"}
	return n.bakeLayers(t, request, bulkyImage(t, 1, bulk, testimage.Layer{testimage.File(image.path[1:], image.line()+"\n")}))
}

// flip changes a bit of the line, in place. Rot, unlike a writer, leaves the file's time as it was,
// and is read only once the file has left the page cache.
func (l ledger) flip(t testing.TB, dir string, rot bool) {
	t.Helper()
	path := filepath.Join(dir, l.file)
	content, info := must(os.ReadFile(path))(t), must(os.Stat(path))(t)
	file := must(os.OpenFile(path, os.O_WRONLY, 0))(t)
	defer file.Close()
	if !bytes.Contains(content, []byte(l.line())) {
		t.Fatalf("%s lacks %q", path, l.line())
	}
	for at := bytes.Index(content, []byte(l.line())); at >= 0; at = bytes.Index(content, []byte(l.line())) {
		content[at] ^= 1
		must(file.WriteAt(content[at:at+1], int64(at)))(t)
	}
	if rot {
		check(t, errors.Join(os.Chtimes(path, info.ModTime(), info.ModTime()), file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)))
	}
}

// damage flips the line in a template, or in a new pause of it, and returns the start that needs it.
func (l ledger) damage(t testing.TB, n *testNode, template *api.Template, pause api.PauseRequest, rot bool) (start func() (*api.Sandbox, error)) {
	t.Helper()
	request, dir := api.CreateRequest{Template: template.BuildID}, filepath.Join(n.dataDir, "snapshots", template.BuildID)
	start = func() (*api.Sandbox, error) { return n.CreateSandbox(t.Context(), request) }
	if !l.ofTemplate {
		b := n.create(t, request)
		b.sh(l.write() + "; echo 3 >/proc/sys/vm/drop_caches")
		dir = n.pauseFolder(t, b).Dir
		b.pause(pause)
		start = func() (*api.Sandbox, error) { return n.Resume(t.Context(), b.ID, api.ResumeRequest{}) }
	}
	if l.file != vmm.StateFile { // whose checksum is in the manifest
		eventually(t, func() error {
			return unless(must(filepath.Glob(filepath.Join(dir, "."+l.file+".sum*")))(t) != nil, l.file+" has no checksums in "+dir)
		})
	}
	if rot {
		n.stop(syscall.SIGTERM)
		defer n.start(t)
	}
	l.flip(t, dir, rot)
	return start
}

// forEachDamage runs a subtest for each ledger, and each way to damage it.
func forEachDamage(t *testing.T, run func(t *testing.T, l ledger, rot bool)) {
	for _, l := range ledgers() {
		t.Run(l.name+" is overwritten", func(t *testing.T) { run(t, l, false) })
		t.Run(l.name+" rots", func(t *testing.T) { run(t, l, true) })
	}
}

func TestAFlippedBitIsMendedFromTheStore(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, "")
	n.start(t)
	template := n.bakeLedgers(t, "ledgers", checkedLate)
	// A lone node stores a template with its first pause.
	n.create(t, api.CreateRequest{Template: template.Name}).pause(stored)
	forEachDamage(t, func(t *testing.T, l ledger, rot bool) {
		b := n.own(t, *must(l.damage(t, n, template, stored, rot)())(t))
		b.expect("cat "+l.path, l.line())
		b.awaitFetched()
	})
}

func TestAFlippedBitWithNoStoredCopyIsRefused(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, privateStore)
	n.start(t)
	sound := n.bakeLedgers(t, "sound", 0)
	forEachDamage(t, func(t *testing.T, l ledger, rot bool) {
		template := sound
		if l.ofTemplate {
			bulk := 0
			if rot && l.file == vmm.BaseFile {
				bulk = checkedLate
			}
			template = n.bakeLedgers(t, "doomed", bulk)
			t.Cleanup(func() { check(t, n.DeleteTemplate(context.Background(), template.Name)) })
		}
		s, err := l.damage(t, n, template, api.PauseRequest{}, rot)()
		if err != nil {
			wantError(t, err, api.CodeSnapshotDamaged, l.file)
			return
		}
		t.Log("the sandbox has started")
		b := n.own(t, *s)
		if result, err := b.exec(api.ExecRequest{Shell: "cat " + l.path}); err == nil {
			t.Fatalf("the guest has read %q, with the errors %q", strings.TrimSpace(result.Stdout), result.Stderr)
		}
		wantText(t, b.await(api.StateFailed).Failure.Reason, "damaged", l.file)
	})
}
