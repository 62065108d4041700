package e2e

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// rewriteHistory replaces text in all of a stopped node's records and manifests, as if
// they had been made on another platform.
func (n *testNode) rewriteHistory(t *testing.T, old, with string) {
	replace := func(content []byte) []byte {
		return bytes.ReplaceAll(content, []byte(`"`+old+`"`), []byte(`"`+with+`"`))
	}
	for _, manifest := range must(filepath.Glob(filepath.Join(n.dataDir, "snapshots", "*", "snapshot.json")))(t) {
		check(t, os.WriteFile(manifest, replace(must(os.ReadFile(manifest))(t)), 0o600))
	}
	db := must(bbolt.Open(filepath.Join(n.dataDir, "kiln.db"), 0o600, nil))(t)
	defer db.Close()
	check(t, db.Update(func(tx *bbolt.Tx) (err error) {
		for _, name := range []string{"templates", "sandboxes"} {
			bucket, changed := tx.Bucket([]byte(name)), map[string][]byte{}
			_ = bucket.ForEach(func(key, value []byte) error {
				changed[string(key)] = replace(value)
				return nil
			})
			for key, value := range changed {
				err = errors.Join(err, bucket.Put([]byte(key), value))
			}
		}
		return err
	}))
}

func TestAnotherPlatform(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	b.sh("echo kept >/file")
	b.pause(api.PauseRequest{})
	n.stop(syscall.SIGTERM)
	n.rewriteHistory(t, b.Platform.CPU, "GenuineOther/6/85")
	n.start(t)

	wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodePlatformMismatch, "GenuineOther/6/85", b.Platform.CPU, "--boot")
	equal(t, "the start", must(n.Resume(t.Context(), b.ID, api.ResumeRequest{Boot: true}))(t).StartedFrom, api.StartedFromBoot)
	b.expect("cat /file", "kept")

	fresh := n.create(t, api.CreateRequest{})
	if fresh.BuildID != b.BuildID || fresh.BakeID == b.BakeID || fresh.StartedFrom != api.StartedFromSnapshot {
		t.Errorf("the template was not baked again: %+v", fresh.Sandbox)
	}
	fresh.expect("ls /file 2>/dev/null; echo clean", "clean")
}

func TestAnOlderFirecrackerIsKeptWhileItIsNeeded(t *testing.T) {
	testenv.Slow(t)
	if shared(t).vmm(t) != "firecracker" {
		t.Skip("needs Firecracker; `make test-lab` runs this")
	}
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	b.startKeeper("kept")
	b.pause(api.PauseRequest{})
	n.stop(syscall.SIGTERM)
	// One release stands in for two: the node takes a kept one's format from its folder.
	older := filepath.Join(n.dataDir, "vmm", "v1.0.0")
	check(t, os.Rename(filepath.Join(n.dataDir, "vmm", b.Platform.Format), older))
	n.rewriteHistory(t, b.Platform.Format, "v1.0.0")
	n.start(t)

	equal(t, "the format of the resumed sandbox", b.resume().Platform.Format, "v1.0.0")
	equal(t, "the format of a new one", n.create(t, api.CreateRequest{}).Platform.Format, b.Platform.Format)
	n.restartWith(t, n.config)
	b.cycle()
	b.expect(askKeeper, "kept")
	b.delete()
	n.restartWith(t, n.config)
	if _, err := os.Stat(older); err == nil {
		t.Error("the older release is still there")
	}
}

func TestACPUTemplateIsPartOfThePlatform(t *testing.T) {
	testenv.Slow(t)
	if shared(t).vmm(t) != "firecracker" {
		t.Skip("needs Firecracker; `make test-lab` runs this")
	}
	// It hides POPCNT, bit 23 of ECX in leaf 1, so often that it passes Firecracker's usual
	// limit on a request.
	template := filepath.Join(t.TempDir(), "template.json")
	const hide = `{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": "0bxxxxxxxx0xxxxxxxxxxxxxxxxxxxxxxx"}]}`
	check(t, os.WriteFile(template, []byte(`{"cpuid_modifiers": [`+strings.Repeat(hide+",", 600)+hide+"]}"), 0o644))
	const popcnt = "grep -cw popcnt /proc/cpuinfo || true"
	shared(t).create(t, api.CreateRequest{}).expect(popcnt, "1")
	n := startNode(t, "cpu_template = '"+template+"'\n")
	b := n.create(t, api.CreateRequest{})
	b.expect(popcnt, "0")
	b.pause(api.PauseRequest{})
	n.restartWith(t, smallSandboxes)
	wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodePlatformMismatch, b.Platform.CPUTemplate)
}
