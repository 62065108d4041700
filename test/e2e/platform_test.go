package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/releases"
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

func onFirecracker(t *testing.T) {
	t.Helper()
	if testenv.Guests(t); vmmtest.VMM() == qemu.Name {
		t.Skip("needs Firecracker; `make test-lab` runs this")
	}
}

// earlierFirecracker returns the path of a release with another snapshot format.
func earlierFirecracker(t *testing.T) string {
	t.Helper()
	onFirecracker(t)
	earlier, err := releases.EarlierFirecracker()
	if err != nil {
		t.Skip(err)
	}
	return earlier.Path
}

func TestAFirecrackerUpgradeOnOneNode(t *testing.T) {
	testenv.Slow(t)
	earlier := earlierFirecracker(t)
	n := newNode(t, "")
	n.start(t, "KILN_FIRECRACKER="+earlier)
	n.bakeBusybox(t)
	running, paused := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	running.startKeeper("running")
	paused.startKeeper("paused")
	paused.sh("echo kept >/file")
	paused.pause(api.PauseRequest{})
	n.restartWith(t, n.config)
	now := must(n.Node(t.Context()))(t).Platform
	if now.Format == running.Platform.Format {
		t.Fatalf("both releases have the format %s", now.Format)
	}

	running.cycle()
	running.expect(askKeeper, "running")
	equal(t, "the VMM of an old sandbox", running.get().Platform.Version, running.Platform.Version)
	equal(t, "the VMM of a new one", n.create(t, api.CreateRequest{}).Platform.Version, now.Version)
	listed := n.cli(t, "cluster", "outdated")
	wantText(t, listed, running.ID, paused.ID, running.Platform.Version, now.Version, "a boot")
	equal(t, "the lines", strings.Count(listed, "\n"), 2)
	wantText(t, string(must(n.Metrics(t.Context()))(t)), "kiln_outdated_sandboxes 2")

	_, refusal, status := n.kiln(t, "", "cluster", "renew")
	wantText(t, refusal, "--boot")
	equal(t, "the status", status, 1)
	running.expect(askKeeper, "running")
	equal(t, "what was renewed", n.cli(t, "cluster", "renew", "--boot", paused.ID), paused.ID)
	equal(t, "what is outdated", n.cli(t, "cluster", "outdated", "-q"), running.ID)
	equal(t, "its VMM", paused.resume().Platform.Version, now.Version)
	paused.expect("cat /file", "kept")

	// A node that has never had the earlier release is given it.
	running.pause(api.PauseRequest{})
	n.stop(syscall.SIGTERM)
	check(t, os.RemoveAll(filepath.Join(n.dataDir, "vmm", running.Platform.Format)))
	n.start(t)
	wantError(t, failure(n.Resume(t.Context(), running.ID, api.ResumeRequest{})), api.CodePlatformMismatch, running.Platform.Format)
	n.restartWith(t, fmt.Sprintf("earlier_firecrackers = [%q]\n", earlier)+n.config)
	running.resume()
	running.expect(askKeeper, "running")
}

func TestAFirecrackerUpgradeStrandsNothingInAFleet(t *testing.T) {
	testenv.Slow(t)
	earlier := earlierFirecracker(t)
	f := newFleet(t, shortLeases, shortLeases, shortLeases)
	f.a.start(t, "KILN_FIRECRACKER="+earlier)
	f.a.bakeBusybox(t)
	paused, recovers := f.a.createOn(t, f.a, api.Lifecycle{}), f.a.createOn(t, f.a, recovering)
	paused.startKeeper("paused")
	recovers.startKeeper("recovers")
	recovers.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored})
	paused.pause(api.PauseRequest{})
	f.a.restart(t)

	// A release that anyone else has put in the store is never run.
	ran := filepath.Join(t.TempDir(), "ran")
	for _, program := range []string{"firecracker", "jailer"} {
		check(t, f.objects.Put(t.Context(), "vmms/1/v1.0.0/v1.0.0/"+program, []byte("#!/bin/sh\ntouch "+ran+"\n")))
	}
	// The other nodes have never had the earlier release.
	f.b.start(t)
	f.awaitMembers(t)
	f.a.kill()
	paused, recovers = paused.through(f.b), recovers.through(f.b)
	resumed := whenAvailable(t, func() (*api.Sandbox, error) { return f.b.Resume(t.Context(), paused.ID, api.ResumeRequest{}) })
	equal(t, "the node", resumed.Node, f.b.id)
	equal(t, "the VMM", resumed.Platform.Version, paused.Platform.Version)
	paused.expect(askKeeper, "paused")
	recovers.awaitRecovery(1)
	wantText(t, recovers.patiently(askKeeper), "recovers")
	recovers.delete()

	f.c.start(t)
	f.awaitMembers(t)
	f.b.cli(t, "cluster", "drain", f.b.id)
	equal(t, "the node after a drain", paused.get().Node, f.c.id)
	paused.expect(askKeeper, "paused")
	if _, err := os.Stat(ran); err == nil {
		t.Error("a node ran what it found in the store")
	}
	wantText(t, f.b.log(), "is not what a node of this fleet wrote")
}

func TestASentinelShowsWhatANewKernelRestores(t *testing.T) {
	testenv.Slow(t)
	onFirecracker(t)
	n := newNode(t, "sentinel = true\n")
	// Under this the kernel calls itself 2.6.
	oldKernel := []string{testenv.Program(t, "setarch"), "x86_64", "--uname-2.6"}
	n.wrapper = oldKernel
	n.start(t)
	awaitSentinel := func(series string) (dir string) {
		dir = filepath.Join(n.dataDir, "sentinels", series)
		eventually(t, func() error { return failure(os.Stat(dir)) })
		return dir
	}
	state := filepath.Join(awaitSentinel("2.6"), vmm.StateFile)
	n.bakeBusybox(t)
	b := n.create(t, api.CreateRequest{})
	b.startKeeper("kept")
	b.pause(api.PauseRequest{})

	sound := must(os.ReadFile(state))(t)
	check(t, os.WriteFile(state, make([]byte, len(sound)), 0o644))
	n.wrapper = nil
	n.restartWith(t, n.config)
	wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodePlatformMismatch, `host kernel "2.6"`)
	node := must(n.Node(t.Context()))(t)
	wantText(t, strings.Join(node.Warnings, "\n"), "under Linux 2.6, does not restore now")
	awaitSentinel(node.Platform.HostKernel)

	check(t, os.WriteFile(state, sound, 0o644))
	n.restartWith(t, n.config)
	equal(t, "the kernel of the resumed sandbox", b.resume().Platform.HostKernel, node.Platform.HostKernel)
	b.expect(askKeeper, "kept")

	// Nothing is known of the way back.
	b.pause(api.PauseRequest{})
	n.wrapper = oldKernel
	n.restartWith(t, n.config)
	wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodePlatformMismatch, "host kernel")
}

func TestASnapshotNeedsTheCPUThatItWasGiven(t *testing.T) {
	testenv.Slow(t)
	onFirecracker(t)
	withTemplate := func(text string) string {
		file := filepath.Join(t.TempDir(), "template.json")
		check(t, os.WriteFile(file, []byte(text), 0o644))
		return "cpu_template = '" + file + "'\n"
	}
	const popcnt, flags = "grep -cw popcnt /proc/cpuinfo || true", "grep flags /proc/cpuinfo"
	n := startNode(t, "")
	config, plain := n.config, n.create(t, api.CreateRequest{})
	plain.expect(popcnt, "1")
	allFlags := plain.sh(flags)
	plain.pause(api.PauseRequest{})

	// That of a fleet of one hides nothing, and Firecracker takes it.
	n.restartWith(t, withTemplate(n.cli(t, "cluster", "cpu-template"))+config)
	n.create(t, api.CreateRequest{}).expect(flags, allFlags)

	// This hides POPCNT, bit 23 of ECX in leaf 1, so often that it passes Firecracker's usual
	// limit on a request.
	const hide = `{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": "0bxxxxxxxx0xxxxxxxxxxxxxxxxxxxxxxx"}]}`
	n.restartWith(t, withTemplate(`{"cpuid_modifiers": [`+strings.Repeat(hide+",", 600)+hide+"]}")+config)
	lesser := n.create(t, api.CreateRequest{})
	lesser.expect(popcnt, "0")
	lesser.pause(api.PauseRequest{})
	equal(t, "the features of a sandbox from before the template", plain.resume().Platform.CPUFeatures, plain.Platform.CPUFeatures)
	plain.pause(api.PauseRequest{})

	// The first is now from a host that had one feature more.
	richer := must(cpu.Parse(plain.Platform.CPUFeatures))(t)
	richer[len(richer)-1] |= 1 << 31
	n.stop(syscall.SIGTERM)
	n.rewriteHistory(t, plain.Platform.CPUFeatures, richer.String())
	n.restartWith(t, config)
	wantError(t, failure(n.Resume(t.Context(), plain.ID, api.ResumeRequest{})), api.CodePlatformMismatch, "CPUID 0x80000021.0 EAX bit 31")
	equal(t, "the platform of a sandbox from under the template", lesser.resume().Platform, lesser.Platform)

	n.stop(syscall.SIGTERM)
	// No processor suits both static templates.
	static := map[bool]string{true: "T2S", false: "T2A"}[strings.HasPrefix(plain.Platform.CPU, "AuthenticAMD")]
	for setting, reason := range map[string]string{
		"cpu_template = '" + static + "'\n":                                   "Skylake",
		withTemplate(`{"cpuid_modifier": []}`):                                `unknown field "cpuid_modifier"`,
		withTemplate(`{"msr_modifiers": [{"addr": "0x4", "bitmap": "0b0"}]}`): "does not boot",
		withTemplate(`{"cpuid_modifiers": [{"leaf": "0x80000021", "subleaf": "0x0", "modifiers": [{"register": "eax", "bitmap": "0b1` + strings.Repeat("x", 31) + `"}]}]}`): "what this host lacks",
	} {
		n.config = setting + config
		if err := n.tryStart(t); err == nil {
			t.Fatalf("the node started with %s", setting)
		}
		_, said, _ := strings.Cut(n.log()[strings.LastIndex(n.log(), "kiln: "):], "cpu_template cannot work")
		wantText(t, said, reason)
	}
	n.restartWith(t, config)
	lesser.expect(popcnt, "0")
}

func TestARunningGuestsClockFollowsTheHosts(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	// A node looks within 15 s of a start, and then only every five minutes. So a sandbox whose
	// clock was set back too late gives way to another.
	eventually(t, func() error {
		b := n.create(t, api.CreateRequest{})
		defer b.delete()
		shown := b.sh(`date -s @1000000000 >/dev/null; for i in $(seq 30); do [ $(date +%s) -gt 1100000000 ] || sleep 1; done; date +%s`)
		if behind := time.Now().Unix() - must(strconv.ParseInt(shown, 10, 64))(t); behind > 10 {
			return fmt.Errorf("the guest is %d s behind", behind)
		}
		return nil
	})
}
