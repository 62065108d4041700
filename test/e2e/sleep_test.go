package e2e

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/test/testenv"
)

func (b box) awaitAsleep() {
	b.t.Helper()
	eventually(b.t, func() error {
		s := b.get()
		if s.SleepProblem != "" || s.State != api.StateRunning {
			b.t.Fatalf("the sandbox is %s, and %s", s.State, s.SleepProblem)
		} else if !s.Asleep {
			return errors.New("the sandbox is awake")
		}
		return nil
	})
}

// nap lets a sandbox sleep for so long that its next sleep is not put off.
func (b box) nap() {
	b.t.Helper()
	b.awaitAsleep()
	time.Sleep(2 * time.Second)
}

// guestMemory is what the VMMs of the node's guests have resident.
func (n *testNode) guestMemory(t testing.TB) (bytes int64) {
	for _, pid := range n.vmPIDs() {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // it may just have ended
		if match := regexp.MustCompile(`RssAnon:\s+(\d+)`).FindSubmatch(status); match != nil {
			bytes += must(strconv.ParseInt(string(match[1]), 10, 64))(t) << 10
		}
	}
	return bytes
}

func TestASleeperKeepsEveryConnection(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	remote, n := w.listen(t, "203.0.113.10:7"), w.startNode(t, "")
	id := strings.TrimSpace(n.show(t, "create", busybox, "--sleep-after", "1s", "--timer-slack", "0"))
	b := n.own(t, *must(n.GetSandbox(t.Context(), id))(t))
	s := b.serveInGuest()

	b.start(api.ExecRequest{Shell: "nc 203.0.113.10 7 -e cat"})
	outbound := must(remote.Accept())(t)
	defer outbound.Close()
	echoes := func(conn net.Conn) func() {
		return func() {
			check(t, conn.SetDeadline(time.Now().Add(patience)))
			must(io.WriteString(conn, "a line\n"))(t)
			equal(t, "the echo", must(bufio.NewReader(conn).ReadString('\n'))(t), "a line\n")
		}
	}
	types := func(cmd *exec.Cmd) func() {
		term := startOnTerminal(t, cmd, 80, 24)
		term.press("kept=7; echo $((kept * 5))\n")
		term.await("35")
		return func() {
			term.press("echo $((kept * 6))\n")
			term.await("42")
		}
	}
	socket := s.webSocket()
	uses := map[string]func(){
		"an outbound connection": echoes(outbound),
		"a tunnel":               echoes(s.dial(echoesBytes)),
		"a new connection":       func() { s.wantName(onLoopback) },
		"a terminal":             types(n.command(t.Context(), "exec", "-it", id, "sh")),
		"a WebSocket": func() {
			check(t, socket.Write(t.Context(), websocket.MessageText, []byte("frame")))
			_, echo, err := socket.Read(t.Context())
			check(t, err)
			equal(t, "the frame", string(echo), "frame")
		},
	}
	testenv.Program(t, "ssh")
	ssh := n.command(t.Context(), "ssh", "-tt", id)
	ssh.Env = append(ssh.Env, "KILN_CACHE_DIR="+t.TempDir(), "PATH="+filepath.Dir(n.bin)+":"+os.Getenv("PATH"))
	uses["SSH"] = types(ssh)
	for name, use := range uses {
		b.nap()
		t.Log(name)
		use()
	}

	b.nap()
	wantText(t, n.show(t, "ls"), "running (asleep)")
	described := must(n.Node(t.Context()))(t)
	equal(t, "the sleepers, and the CPUs and memory that are promised", fmt.Sprint(described.Asleep, described.Capacity.CPU.Reserved, described.Capacity.Memory.Reserved), "1 0 0")
	wantText(t, string(must(n.Metrics(t.Context()))(t)), "kiln_sleeping_sandboxes 1", `kiln_wake_seconds_count{cause="packet"}`, `kiln_wake_seconds_count{cause="call"}`)
	if usage := must(n.Usage(t.Context(), api.UsageOptions{Sandbox: id}))(t).Total; usage.AsleepSeconds < 2*float64(len(uses)) {
		t.Errorf("its usage is %+v", usage)
	}
}

func TestASleepersTimersFire(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	// Each is how many seconds something in the guest waits for, and how late that may be.
	var waits []func()
	for _, c := range []struct {
		name         string
		slack        int64
		request      api.ExecRequest
		wait, latest float64
	}{
		{"a sleep with no slack", 0, api.ExecRequest{Shell: "sleep 20"}, 20, 20},
		{"one with some", 6, api.ExecRequest{Shell: "sleep 14"}, 14, 20},
		{"a command's timeout, whatever the slack", 3600, api.ExecRequest{Shell: "sleep 999", TimeoutSeconds: 20}, 20, 20},
	} {
		b := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{SleepAfterSeconds: 1, TimerSlackSeconds: &c.slack}})
		b.sh("sleep 0")
		process, began, ended := b.start(c.request), time.Now(), make(chan float64, 1)
		go func() {
			for range n.Output(t.Context(), b.ID, process.ID, 0, true) { //nolint:revive // it ends with the process
			}
			ended <- time.Since(began).Seconds()
		}()
		b.awaitAsleep()
		waits = append(waits, func() {
			took := <-ended
			// The margins are for a busy machine. A timer that is missed never fires, or is 30 s late.
			if t.Logf("%s took %.2f s", c.name, took); took < c.wait-3 || took > c.latest+10 {
				t.Errorf("that is not between %v and %v s", c.wait, c.latest)
			}
		})
	}
	for _, wait := range waits {
		wait()
	}
}

func TestASleeperTakesEveryOperation(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	n.show(t, "tenant", "update", "default", "--sleep-after", "1s")
	b, awake := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{SleepAfterSeconds: api.NeverSleep}})
	const whole = "kill -0 $(cat /pid) && cat /dev/shm/f /f"
	b.sh("echo memory >/dev/shm/f; echo disk >/f; sleep 99999 >/dev/null 2>&1 & echo $! >/pid")
	for _, operation := range []func(){
		b.cycle,
		func() { must(n.CreateCheckpoint(t.Context(), b.ID, api.CheckpointRequest{Name: "c"}))(t) },
		func() {
			child := b.fork(1)[0]
			child.expect(whole, "memory\ndisk")
			child.awaitAsleep()
			child.delete()
		},
		func() { must(n.Rollback(t.Context(), b.ID, api.RollbackRequest{Checkpoint: "c"}))(t) },
		func() { b.update(api.UpdateRequest{Size: api.Size{CPUs: 2, MemoryBytes: 256 << 20}}) },
		func() {
			n.stop(syscall.SIGKILL)
			n.start(t)
			equal(t, "that it sleeps on under a new node", b.get().Asleep, true)
		},
	} {
		b.nap()
		operation()
		b.expect(whole, "memory\ndisk")
	}
	b.expect("nproc", "2")
	equal(t, "that the one which has opted out sleeps", awake.get().Asleep, false)

	v := n.volume(t, api.VolumeRequest{SizeBytes: 64 << 20})
	writer := n.create(t, mounting(v))
	writer.sh("echo unsynced >/v/f")
	writer.awaitAsleep()
	writer.delete()
	n.create(t, reading(v)).expect("cat /v/f", "unsynced")
}

// A timer that the node does not learn of would never fire, and the test would wait in vain.
func TestEveryKindOfTimerWakesASleeper(t *testing.T) {
	testenv.Slow(t)
	b := withBase(t).create(t, api.CreateRequest{Template: api.DefaultTemplate, Lifecycle: api.Lifecycle{SleepAfterSeconds: 1, TimerSlackSeconds: new(int64)}})
	waits := []string{
		"select.select([], [], [], 12)", "select.epoll().poll(12)", "threading.Event().wait(12)", "signal.alarm(12); signal.sigwait([14])",
		"fd = os.timerfd_create(time.CLOCK_REALTIME); os.timerfd_settime(fd, initial=12); os.read(fd, 8)",
		"s, _ = socket.socketpair(); s.setsockopt(1, socket.SO_RCVTIMEO, struct.pack('ll', 12, 0)); ctypes.CDLL(None).read(s.fileno(), None, 1)",
	}
	for i, wait := range waits {
		slept := func() float64 {
			return must(b.node.Usage(t.Context(), api.UsageOptions{Sandbox: b.ID}))(t).Total.AsleepSeconds
		}
		before := slept()
		result := must(b.exec(api.ExecRequest{Command: []string{"python3", "-c", `import ctypes, os, select, signal, socket, struct, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [14]); began = time.monotonic()
` + wait + "\nprint(time.monotonic() - began)"}}))(t)
		t.Logf("%s took %s%s s, of which %.1f asleep", wait, strings.TrimSpace(result.Stdout), result.Stderr, slept()-before)
		// The last has no known time, and so keeps the guest awake.
		if took := must(strconv.ParseFloat(strings.TrimSpace(result.Stdout), 64))(t); took < 12 || i == len(waits)-1 && slept() > before+6 {
			t.Error("that is wrong")
		}
	}
}

func TestE2BSandboxSleepsByItsTenantsSetting(t *testing.T) {
	sdkFolder(t)
	n := withBase(t)
	n.show(t, "tenant", "update", "default", "--sleep-after", "1s")
	defer n.show(t, "tenant", "update", "default", "--sleep-after", "inherit")
	wantText(t, n.sdk(t, `python -c '
import subprocess, time
from e2b import Sandbox
with Sandbox.create() as sandbox:
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    while subprocess.run(f"kiln ls | grep {sandbox.sandbox_id}.*asleep", shell=True).returncode:
        time.sleep(0.5)
    print(sandbox.get_info().state.value)
    sandbox.commands.send_stdin(command.pid, "it\n")
    print(command.wait().stdout)'`), "running\ngot it")
}

func TestKilnBenchOfDensity(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	var report bench.Report
	check(t, json.Unmarshal([]byte(n.show(t, "bench", busybox, "-n", "1", "--only", "density", "--json")), &report))
	for _, name := range []string{"turn-awake", "turn-asleep"} {
		equal(t, "the samples of "+name, report.Find(name).Samples, 16)
	}
	// Other tests move the host's memory too.
	if d := report.Density; d == nil {
		wantText(t, fmt.Sprint(report.Skipped), "the host's use of memory fell")
	} else if d.PerGiB <= 0 || d.PerGiBAwake <= 0 {
		t.Errorf("the density is %+v", d)
	}
}
