package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// cli runs a command line that must succeed, and returns its output, trimmed.
func (n *testNode) cli(t testing.TB, args ...string) string {
	t.Helper()
	stdout, stderr, status := n.kiln(t, "", args...)
	if status != 0 {
		t.Fatalf("kiln %q exited with %d:\n%s", args, status, stderr)
	}
	return strings.TrimSpace(stdout)
}

// cliCreate runs a command line that prints sandboxes' ids, and deletes them later.
func (n *testNode) cliCreate(t testing.TB, args ...string) []string {
	t.Helper()
	ids := strings.Split(n.cli(t, args...), "\n")
	for _, id := range ids {
		n.own(t, *must(n.GetSandbox(t.Context(), id))(t))
	}
	return ids
}

func TestCLIInsideASandbox(t *testing.T) {
	n := shared(t)
	id := n.cliCreate(t, "create", busybox, "-e", "A=sandbox")[0]

	t.Run("exec", func(t *testing.T) {
		binary := strings.Repeat("\x00\xff\r\n", 500_000)
		for _, test := range []struct {
			args                  []string
			stdin, stdout, stderr string
			status                int
		}{
			{args: []string{"-e", "B=flag", "-w", "/bin", id, "sh", "-c", "echo $A $B $PWD; echo oops >&2; exit 3"},
				stdout: "sandbox flag /bin\n", stderr: "oops\n", status: 3},
			{args: []string{"-u", "1234", id, "--", "id", "-u"}, stdout: "1234\n"},
			{args: []string{"-i", id, "cat"}, stdin: binary, stdout: binary},
			{args: []string{"-i", id, "head", "-n1"}, stdin: "first\n" + binary, stdout: "first\n"},
			{args: []string{id, "cat"}, stdin: "not passed on"},
			{args: []string{"--timeout", "100ms", id, "sleep", "1000"}, stderr: "timed out", status: 124},
			{args: []string{"nosuchsandbox", "true"}, stderr: "nosuchsandbox", status: 125},
			{args: []string{id, "/bin"}, stderr: "/bin", status: 126},
			{args: []string{id, "nosuchprogram"}, stderr: "nosuchprogram", status: 127},
		} {
			stdout, stderr, status := n.kiln(t, test.stdin, append([]string{"exec"}, test.args...)...)
			equal(t, fmt.Sprint("the status of ", test.args), status, test.status)
			equal(t, fmt.Sprint("the output of ", test.args), stdout, test.stdout)
			wantText(t, stderr, test.stderr)
		}
	})

	t.Run("detached", func(t *testing.T) {
		process := n.cli(t, "exec", "-d", id, "sh", "-c", "echo started; sleep 1000")
		eventually(t, func() error {
			if log := n.cli(t, "logs", id, process); log != "started" {
				return fmt.Errorf("the log is %q", log)
			}
			return nil
		})
		n.cli(t, "kill", id, process)
		equal(t, "the followed log", n.cli(t, "logs", "-f", id, process), "started")
		wantText(t, lastLines(n.cli(t, "ps", id), 1), process, "exited 137", "sleep 1000")
	})

	t.Run("terminal", func(t *testing.T) {
		cmd := n.command(t.Context(), "shell", id)
		term := startOnTerminal(t, cmd, 100, 40)
		term.await("# ")
		term.press("stty size\r")
		term.await("40 100")
		term.resize(120, 50)
		// Were the local terminal not raw, this Ctrl-C would end kiln itself.
		term.press(`until [ "$(stty size)" = "50 120" ]; do :; done; sh -c 'echo re""sized; exec sleep 1000'` + "\r")
		term.await("resized")
		term.press("\x03")
		term.await("# ")
		term.press("exit 4\r")
		equal(t, "the status", exitStatusOf(cmd), 4)
		equal(t, "the terminal's modes afterwards", term.modes(), term.before)
	})

	t.Run("cp", func(t *testing.T) {
		local := t.TempDir()
		check(t, os.MkdirAll(local+"/tree/empty", 0o755))
		check(t, os.WriteFile(local+"/tree/a b", []byte("#!/bin/sh\necho ran\n"), 0o755))
		check(t, os.Symlink("a b", local+"/tree/link"))
		n.cli(t, "cp", "-u", "1234", local+"/tree", id+":/renamed")
		equal(t, "the copy", n.cli(t, "exec", id, "sh", "-c",
			"cd /renamed; ./link; stat -c %u empty; mknod disk b 8 0; chmod 4755 'a b'"), "ran\n1234")

		_, warnings, status := n.kiln(t, "", "cp", id+":/renamed", local)
		equal(t, "the status", status, 0)
		wantText(t, warnings, `left out "disk"`)
		equal(t, "the link", must(os.Readlink(local+"/renamed/link"))(t), "a b")
		equal(t, "the mode", must(os.Stat(local+"/renamed/a b"))(t).Mode(), 0o755)
		equal(t, "the entries", len(must(filepath.Glob(local+"/renamed/*"))(t)), 3)
		n.cli(t, "cp", "-L", id+":/renamed/link", local+"/followed")
		equal(t, "the followed link", string(must(os.ReadFile(local+"/followed"))(t)), "#!/bin/sh\necho ran\n")

		archive, _, _ := n.kiln(t, "", "cp", id+":/renamed/.", "-")
		_, _, status = n.kiln(t, archive, "cp", "-", id+":/renamed/empty")
		equal(t, "the status", status, 0)
		equal(t, "the unpacked stream", n.cli(t, "exec", id, "/renamed/empty/link"), "ran")
	})
}

func TestCLIRunLeavesNoSandbox(t *testing.T) {
	n := shared(t)
	const label = "test=cli-run"
	stdout, stderr, status := n.kiln(t, "echo $((6 * 7)); exit 5\n", "run", "-v", "-l", label, busybox)
	equal(t, "the shell's result", fmt.Sprint(stdout, status), "42\n5")
	wantText(t, stderr, "created", api.StartedFromSnapshot)

	for want, end := range map[int]func(*exec.Cmd, *os.File) error{
		130: func(cmd *exec.Cmd, _ *os.File) error { return cmd.Process.Signal(syscall.SIGINT) },
		141: func(_ *exec.Cmd, output *os.File) error { return output.Close() },
	} {
		output, w, err := os.Pipe()
		check(t, err)
		defer output.Close()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		cmd := n.command(ctx, "run", "-l", label, busybox, "sh", "-c", "while echo tick; do sleep 0.1; done")
		cmd.Stdout = w
		check(t, cmd.Start())
		w.Close()
		equal(t, "the first line", must(bufio.NewReader(output).ReadString('\n'))(t), "tick\n")
		check(t, end(cmd, output))
		equal(t, "the status", exitStatusOf(cmd), want)
	}
	equal(t, "what is left", n.cli(t, "ls", "-q", "-l", label), "")
}

func TestCLILifeCycle(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	cursor := must(n.ListSandboxes(t.Context(), api.ListOptions{Limit: 1}))(t).Cursor
	n.cli(t, "template", "build", "cli", "--image", vmmtest.Busybox(t), "--disk", "100MiB", "--start", "echo one >/state; sleep 1000", "--ready", "test -s /state")
	t.Cleanup(func() { _ = n.DeleteTemplate(context.Background(), "cli") })
	wantText(t, n.cli(t, "template", "ls"), "100MiB")

	id := n.cliCreate(t, "create", "cli", "-l", "a=1")[0]
	n.cli(t, "update", id, "-l", "b=2", "--timeout", "1h")
	checkpoint := n.cli(t, "checkpoint", id, "before")
	equal(t, "the checkpoints", n.cli(t, "checkpoint", "ls", "-q", id), checkpoint)
	n.cli(t, "exec", id, "sh", "-c", "echo two >/state")
	n.cli(t, "pause", id)
	var paused []api.Sandbox
	check(t, json.Unmarshal([]byte(n.cli(t, "ls", "--json", "--template", "cli", "--state", "paused", "-l", "a=1", "-l", "b=2")), &paused))
	if len(paused) != 1 || paused[0].TimeoutSeconds != 3600 {
		t.Fatalf("the paused sandboxes are %+v", paused)
	}
	copies := n.cliCreate(t, "fork", "-n", "2", id)
	equal(t, "a copy's file", n.cli(t, "exec", copies[1], "cat", "/state"), "two")
	n.cli(t, "resume", id)
	n.cli(t, "rollback", id, "before")
	equal(t, "the file after the rollback", n.cli(t, "exec", id, "cat", "/state"), "one")
	wantText(t, n.cli(t, "inspect", id), `"state": "running"`)

	n.cli(t, append([]string{"rm", id}, copies...)...)
	n.cli(t, "template", "rm", "cli")
	wantText(t, n.cli(t, "events", "--cursor", cursor, "--follow=false", id), api.EventCreated, api.EventRolledBack, api.EventDeleted)
	wantText(t, n.cli(t, "events", id), api.EventCreated, api.EventRolledBack, api.EventDeleted)
}

func TestCLIFindsTheLocalNode(t *testing.T) {
	n := shared(t)
	// The node appears only once the command has started.
	late := filepath.Join(t.TempDir(), "data")
	var said strings.Builder
	cmd := n.command(t.Context(), "status")
	cmd.Env, cmd.Stdout = append(cmd.Env, "KILN_URL=", "KILN_API_KEY=", "KILN_DATA_DIR="+late), &said
	check(t, cmd.Start())
	time.Sleep(300 * time.Millisecond)
	check(t, os.Symlink(n.dataDir, late))
	check(t, cmd.Wait())
	wantText(t, said.String(), must(n.Node(t.Context()))(t).ID, n.vmm(t))
}

func exitStatusOf(cmd *exec.Cmd) int {
	_ = cmd.Wait() // the status says more
	return cmd.ProcessState.ExitCode()
}
