package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestLaterPausesLoseNothing(t *testing.T) {
	n := shared(t)
	b := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{OnTimeout: api.OnTimeoutPause}})
	counter := b.start(api.ExecRequest{Shell: "mkfifo /ask /tell; while read -r _ </ask; do echo $$ $((i += 1)) >/tell; done"})
	var sums []string
	for round := 1; round <= 5; round++ {
		sums = append(sums, b.sh(fmt.Sprintf("head -c100000 /dev/urandom >/file%d; md5sum /file%[1]d", round)))
		if round%2 == 1 {
			equal(t, "the durability", b.pause(api.PauseRequest{}).Durability, api.DurabilityLocal)
		} else {
			must(n.UpdateSandbox(t.Context(), b.ID, api.UpdateRequest{TimeoutSeconds: new(int64(1))}))(t)
			b.await(api.StatePaused)
			must(n.UpdateSandbox(t.Context(), b.ID, api.UpdateRequest{TimeoutSeconds: new(int64(0))}))(t)
		}
		wantError(t, failure(b.exec(api.ExecRequest{Shell: "true"})), api.CodeSandboxPaused, "kiln resume")
		equal(t, "the start", b.resume().StartedFrom, api.StartedFromSnapshot)
		b.expect("md5sum /file*; echo >/ask; cat /tell", fmt.Sprint(strings.Join(sums, "\n"), "\n", counter.PID, " ", round))
	}
	b.expect("sync; echo 3 >/proc/sys/vm/drop_caches; md5sum /file*", strings.Join(sums, "\n"))
}

func TestADeadReaderSilencesNobody(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	b := n.create(t, api.CreateRequest{})
	echo := b.start(api.ExecRequest{Shell: "while read -r size; do head -c $size /dev/zero; done", Stdin: true})
	var offset int64
	attachAndNeverRead := func() io.Closer {
		url := fmt.Sprintf("%s/v1/sandboxes/%s/processes/%s/output?follow=true&offset=%d", n.url, b.ID, echo.ID, offset)
		request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil))(t)
		request.Header.Set("Authorization", "Bearer "+n.key)
		return must(http.DefaultClient.Do(request))(t).Body //nolint:bodyclose // the caller closes it
	}
	const cycles = 10
	for cycle := range cycles {
		defer attachAndNeverRead().Close() // the pause cuts this one off
		b.cycle()
		defer attachAndNeverRead().Close()
		size := int64(64 << 10)
		if cycle == cycles-1 {
			size = 12 << 20 // more than the output log and all socket buffers hold
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		end := offset + size + 5
		for event, err := range n.Output(ctx, b.ID, echo.ID, offset, true) {
			check(t, err)
			if event.Type == api.EventProcess {
				check(t, n.Input(ctx, b.ID, echo.ID, strings.NewReader(fmt.Sprintf("%d\n5\n", size)), false))
			}
			if offset += event.Length; offset == end {
				break
			}
		}
	}
}

func TestTheClockIsRightAtOnce(t *testing.T) {
	n := shared(t)
	time.Sleep(3*time.Second - time.Since(must(n.GetTemplate(t.Context(), busybox))(t).CreatedAt))
	b := n.create(t, api.CreateRequest{})
	wantRightTime(b, "date")
	b.pause(api.PauseRequest{})
	time.Sleep(rounds(3*time.Second, 2*time.Minute))
	b.resume()
	wantRightTime(b, "date")
}

func TestADiskOnlyPauseBoots(t *testing.T) {
	n := shared(t)
	b := n.create(t, api.CreateRequest{})
	b.startKeeper("kept")
	b.sh("echo unsynced >/file")
	equal(t, "disk only", b.pause(api.PauseRequest{DiskOnly: true}).DiskOnly, true)
	wantError(t, failure(n.Fork(t.Context(), b.ID, api.ForkRequest{})), api.CodeNoMemory, "boot")
	equal(t, "the start", b.resume().StartedFrom, api.StartedFromBoot)
	b.expect("cat /file; "+askKeeper+" || echo no keeper", "unsynced\nno keeper")
	b.startKeeper("again")
	b.cycle()
	b.expect(askKeeper, "again")
}

func TestTimeoutsAndIdleness(t *testing.T) {
	n := shared(t)
	doomed := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{TimeoutSeconds: 1}})
	b := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{IdleSeconds: 1, AutoResume: true}})
	b.startKeeper("kept")
	b.expect("sleep 2; echo a call under way is not idleness", "a call under way is not idleness")
	b.await(api.StatePaused)
	b.expect(askKeeper, "kept")
	doomed.awaitGone()
}

// The node checks, as the test ends, that all is back to the baseline.
func TestRoundsOfCreatePauseDelete(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	damages := []func(dir string) error{
		func(dir string) error { return os.Truncate(filepath.Join(dir, "state"), 100) },
		func(dir string) error { return flipByte(filepath.Join(dir, "state")) },
		func(dir string) error { return os.Remove(filepath.Join(dir, "memory")) },
		func(dir string) error { return os.WriteFile(filepath.Join(dir, "snapshot.json"), []byte("{"), 0o600) },
		os.RemoveAll,
	}
	// With the store out of reach, the damaged copy is the only one.
	unwritable := n.storeDir()
	check(t, os.Rename(unwritable, unwritable+".away"))
	check(t, os.WriteFile(unwritable, nil, 0o600))
	for round := range rounds(len(damages)+1, 200) {
		b := n.create(t, api.CreateRequest{})
		b.pause(api.PauseRequest{})
		eventually(t, func() error { return unless(len(n.vmPIDs()) == 0, "a paused sandbox has a VMM") })
		if round < len(damages) {
			check(t, damages[round](n.onlySnapshot(t)))
			wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodeSnapshotDamaged)
			equal(t, "the state after a failed resume", b.get().State, api.StatePaused)
		}
		b.delete()
		if round < len(damages) {
			n.wantNoStrays(t)
		} else if round == len(damages) {
			check(t, errors.Join(os.Remove(unwritable), os.Rename(unwritable+".away", unwritable)))
		}
	}
}

// onlySnapshot returns the folder of the one snapshot that is not busybox's.
func (n *testNode) onlySnapshot(t testing.TB) string {
	t.Helper()
	build := must(n.GetTemplate(t.Context(), busybox))(t).BuildID
	dirs := slices.DeleteFunc(must(filepath.Glob(filepath.Join(n.dataDir, "snapshots", "*")))(t), func(dir string) bool { return filepath.Base(dir) == build })
	if len(dirs) != 1 {
		t.Fatalf("the snapshots are %v, want one", dirs)
	}
	return dirs[0]
}

func flipByte(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	content[len(content)/2] ^= 1
	return os.WriteFile(path, content, 0o644)
}
