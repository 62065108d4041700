package appliance

import (
	"context"
	"fmt"
	"io"
	"os"
	"testing"
	"time"

	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/releases"
)

// releaseA is the small image from which most tests start.
func releaseA(t *testing.T) image { return small(t, "A", "raw,netboot") }

// leanA is serving for a test that reboots many times.
func leanA(t *testing.T) *machine {
	m := boot(t, options{disks: []string{newDisk(t, releaseA(t).file("kiln.raw"), 32<<30)}, config: hostConfig(""), lean: true})
	m.awaitBase(t)
	return m
}

// A witness is a sandbox with a process, and with a file that is only in memory.
type witness struct{ id, state string }

const testimony = `cat /dev/note; cut -d ' ' -f 1,2,22 /proc/$(pidof sleep)/stat`

func (m *machine) newWitness(t *testing.T) witness {
	t.Helper()
	w := witness{id: m.mustKiln(t, "create", "base", "--timeout", "1d")}
	m.mustKiln(t, "exec", "-d", w.id, "--", "sleep", "86400")
	w.state = m.mustKiln(t, "exec", w.id, "--", "sh", "-c", "cat /proc/sys/kernel/random/uuid >/dev/note; "+testimony)
	contains(t, "the witness", w.state, "(sleep)")
	return w
}

func (w witness) is(t *testing.T, m *machine, want api.State) {
	t.Helper()
	m.await(t, "the sandbox to be "+string(want), func() error {
		s, err := m.client.GetSandbox(t.Context(), w.id)
		if err == nil && s.State != want {
			err = fmt.Errorf("it is %s", s.State)
		}
		return err
	})
}

// survives checks that the sandbox runs, with the same process and memory.
func (w witness) survives(t *testing.T, m *machine) {
	t.Helper()
	w.is(t, m, api.StateRunning)
	if got := m.mustKiln(t, "exec", w.id, "--", "sh", "-c", testimony); got != w.state {
		t.Fatalf("the sandbox has %q, and had %q", got, w.state)
	}
}

// awaitSlots waits for the running and the other slot to be as in "b=B good, a=A good".
func (m *machine) awaitSlots(t *testing.T, want string) {
	t.Helper()
	m.await(t, want, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		h, err := m.client.Host(ctx)
		if err != nil {
			return err
		}
		got := fmt.Sprintf("%s=%s %s, %s=%s %s", h.Running.Name, h.Running.Version, h.Running.State, h.Other.Name, h.Other.Version, h.Other.State)
		if got != want || h.NotReady != "" {
			return fmt.Errorf("the slots are %q; %s", got, h.NotReady)
		}
		return nil
	})
}

func TestUpdates(t *testing.T) {
	b, c := bundle(t, "B"), bundle(t, "C")
	m := leanA(t)
	paused, running := m.newWitness(t), m.newWitness(t)
	m.mustKiln(t, "pause", paused.id)
	const identity = "cat /etc/machine-id /var/lib/kiln/system/ssh/host_key.pub"
	before := m.ssh(t, identity)

	m.mustKiln(t, "host", "update", b)
	m.awaitSlots(t, "b=B good, a=A good")
	running.survives(t, m)
	paused.is(t, m, api.StatePaused)

	m.mustKiln(t, "host", "update", c)
	m.awaitSlots(t, "a=C good, b=B good")
	running.survives(t, m)
	m.mustKiln(t, "resume", paused.id)
	paused.survives(t, m)

	m.mustKiln(t, "host", "rollback")
	m.awaitSlots(t, "b=B good, a=C good")
	running.survives(t, m)
	if after := m.ssh(t, identity); after != before {
		t.Errorf("the host's identity went from %q to %q", before, after)
	}
}

func TestAnUpdateOfFirecracker(t *testing.T) {
	wanted(t)
	earlier, err := releases.EarlierFirecracker()
	if err != nil {
		t.Skip(err)
	}
	first := small(t, "earlier", "raw", "--firecracker", earlier.Path)
	next, carrying := bundle(t, "B"), bundle(t, "carrying", "--earlier-firecracker", earlier.Path)
	m := boot(t, options{disks: []string{newDisk(t, first.file("kiln.raw"), 32<<30)}, config: hostConfig(""), lean: true})
	m.awaitBase(t)
	w := m.newWitness(t)
	m.mustKiln(t, "host", "update", next)
	w.survives(t, m)
	contains(t, "what is outdated", m.mustKiln(t, "cluster", "outdated"), w.id, earlier.Version)

	// A host that has never had the earlier release takes it from a bundle.
	m.ssh(t, "rm -r /var/lib/kiln/vmm/"+first.SnapshotFormat)
	m.mustKiln(t, "host", "update", carrying)
	w.survives(t, m)
}

// badBundles returns updates that must not take.
func badBundles(t *testing.T) (stranger, brokenNode, brokenJailer string) {
	wanted(t)
	stranger = bundle(t, "stranger", "--signing-key", signingKey(t, "stranger"))
	brokenNode = bundle(t, "broken-node", "--files", files(t, map[string]string{
		"usr/bin/kiln": "#!/bin/sh\nexit 1\n",
		"etc/systemd/system/kiln-trial-deadline.timer.d/soon.conf": "[Timer]\nOnStartupSec=\nOnStartupSec=30s\n",
	}))
	brokenJailer = bundle(t, "broken-jailer", "--files", files(t, map[string]string{
		"usr/bin/jailer": "#!/bin/sh\n[ \"$1\" = --version ] && firecracker --version | sed s/Firecracker/Jailer/\n",
	}))
	return stranger, brokenNode, brokenJailer
}

func TestFailedUpdates(t *testing.T) {
	stranger, brokenNode, brokenJailer := badBundles(t)
	m := leanA(t)
	w := m.newWitness(t)
	open := func(t *testing.T, path string) *os.File {
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		must(t, err)
		t.Cleanup(func() { _ = f.Close() })
		return f
	}
	returns := func(t *testing.T, version, reason string) {
		m.skipConsole()
		_, err := m.client.RebootHost(t.Context(), api.ForceRequest{})
		must(t, err)
		m.awaitConsole(t, reason)
		m.awaitSlots(t, "a=A good, b="+version+" failed")
		w.survives(t, m)
	}
	stage := func(t *testing.T, path string) {
		_, err := m.client.UpdateHost(t.Context(), open(t, path), false)
		must(t, err)
	}

	t.Run("signature", func(t *testing.T) {
		out, err := m.kiln(t, "host", "update", stranger)
		if contains(t, "the refusal", out, "signature"); err == nil {
			t.Error("the update succeeded")
		}
		m.awaitSlots(t, "a=A good, b= empty")
	})

	t.Run("bit", func(t *testing.T) {
		stage(t, bundle(t, "B"))
		disk := open(t, m.disks[0])
		table, err := gpt.Read(disk, 512, 512)
		must(t, err)
		// Most of a root is drivers and firmware that a boot never reads.
		at, one := int64(table.Partitions[2].Start)*512+100<<20, []byte{0}
		_, err = disk.ReadAt(one, at)
		must(t, err)
		_, err = disk.WriteAt([]byte{one[0] ^ 1}, at)
		must(t, err)
		returns(t, "B", "the root is damaged")
	})

	t.Run("node", func(t *testing.T) {
		stage(t, brokenNode)
		returns(t, "broken-node", "has not run a sandbox in time")
	})

	t.Run("sandbox", func(t *testing.T) {
		stage(t, brokenJailer)
		returns(t, "broken-jailer", "has failed its trial")
	})

	t.Run("sentinel", func(t *testing.T) {
		// New sandboxes would run under a kernel that withdraws a feature, and old ones would not.
		stage(t, bundle(t, "lesser-cpu", "--cmdline", emulatedArgs(t)+" clearcpuid=rdseed"))
		returns(t, "lesser-cpu", "a snapshot from before it does not restore.*CPUID 0x7.0 EBX bit 18")
	})

	t.Run("power", func(t *testing.T) {
		m.mustKiln(t, "pause", w.id)
		f := open(t, bundle(t, "B"))
		info, err := f.Stat()
		must(t, err)
		cut := readerFunc(func([]byte) (int, error) {
			m.cutPower()
			return 0, io.ErrUnexpectedEOF
		})
		if _, err := m.client.UpdateHost(t.Context(), io.MultiReader(io.LimitReader(f, info.Size()*3/4), cut), false); !m.isOff() {
			t.Fatalf("the update ended before the power cut: %v", err)
		}
		m.powerOn(t)
		m.awaitSlots(t, "a=A good, b= empty")
		m.mustKiln(t, "resume", w.id)
		w.survives(t, m)
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
