package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"iter"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// streamed is all that a stream of output held.
type streamed struct {
	process        *api.Process
	stdout, stderr bytes.Buffer
	lost           int64
	exit           *api.Exit
}

func collect(t testing.TB, events iter.Seq2[api.ProcessEvent, error]) *streamed {
	t.Helper()
	s := &streamed{}
	for event, err := range events {
		check(t, err)
		switch event.Type {
		case api.EventProcess:
			s.process = event.Process
		case api.EventStdout:
			s.stdout.Write(event.Data)
		case api.EventStderr:
			s.stderr.Write(event.Data)
		case api.EventGap:
			s.lost += event.Length
		case api.EventExit:
			s.exit = event.Exit
		}
	}
	return s
}

func numbered(count int) string {
	var lines strings.Builder
	for i := 1; i <= count; i++ {
		fmt.Fprintln(&lines, i)
	}
	return lines.String()
}

func TestNoOutputIsLostAtExit(t *testing.T) {
	b := shared(t).create(t, api.CreateRequest{})
	want := numbered(100_000)
	check(t, b.node.WriteFile(t.Context(), b.ID, "/lines", strings.NewReader(want)))
	request := api.ExecRequest{Shell: "cat /lines; echo last >&2; exit 3"}
	for round := range rounds(6, 200) {
		var got string
		if round%2 == 0 {
			result := must(b.exec(request))(t)
			got = fmt.Sprint(result.Stdout == want, result.Stderr, result.Code)
		} else {
			s := collect(t, b.node.ExecStream(t.Context(), b.ID, request))
			got = fmt.Sprint(s.stdout.String() == want, s.stderr.String(), s.exit.Code)
		}
		equal(t, fmt.Sprint("round ", round), got, fmt.Sprint(true, "last\n", 3))
	}
}

func TestCommands(t *testing.T) {
	n := shared(t)
	sandbox := n.create(t, api.CreateRequest{})

	t.Run("a character split across chunks", func(t *testing.T) {
		b := sandbox.in(t)
		cjk := strings.Repeat("窯は火を守る。", 50_000)
		check(t, n.WriteFile(t.Context(), b.ID, "/cjk", strings.NewReader(cjk)))
		const valid = `printf '\342'; sleep 0.2; printf '\202'; sleep 0.2; printf '\254'; cat /cjk`
		result := must(b.exec(api.ExecRequest{Shell: valid}))(t)
		equal(t, "collected text", result.Stdout, "€"+cjk)
		equal(t, "the length of its exact bytes", len(result.StdoutBytes), 0)

		invalid := api.ExecRequest{Shell: valid + `; printf '\377'`}
		equal(t, "streamed bytes", collect(t, n.ExecStream(t.Context(), b.ID, invalid)).stdout.String(), "€"+cjk+"\xff")
		result = must(b.exec(invalid))(t)
		equal(t, "collected text", result.Stdout, "€"+cjk+"\ufffd")
		equal(t, "collected bytes", string(result.StdoutBytes), "€"+cjk+"\xff")
	})

	t.Run("a background child does not keep the command open", func(t *testing.T) {
		b := sandbox.in(t)
		b.expect("sleep 6000 & echo $! >/quiet; echo done", "done")
		wantText(t, b.sh("(while echo noise; do echo >>/beats; sleep 0.1; done) & echo $! >/noisy; echo done"), "done")
		b.sh(`: >/beats; until [ $(wc -l </beats) -ge 3 ]; do kill -0 $(cat /noisy) || exit 1; sleep 0.1; done; kill $(cat /quiet /noisy)`)
	})

	t.Run("standard input", func(t *testing.T) {
		b := sandbox.in(t)
		b.expect("cat; echo ended", "ended")
		equal(t, "input in the request", must(b.exec(api.ExecRequest{Command: []string{"wc", "-c"}, Input: strings.Repeat("x", 200_000)}))(t).Stdout, "200000\n")

		p := b.start(api.ExecRequest{Command: []string{"wc", "-c"}, Stdin: true})
		check(t, n.Input(t.Context(), b.ID, p.ID, bytes.NewReader(make([]byte, 1<<20)), false))
		if exit := must(n.GetProcess(t.Context(), b.ID, p.ID))(t).Exit; exit != nil {
			t.Fatalf("it ended before its input did: %+v", exit)
		}
		check(t, n.Input(t.Context(), b.ID, p.ID, strings.NewReader(""), true))
		equal(t, "streamed input", collect(t, n.Output(t.Context(), b.ID, p.ID, 0, true)).stdout.String(), "1048576\n")
	})

	t.Run("a timeout kills all that the command started", func(t *testing.T) {
		b := sandbox.in(t)
		const listening = "netstat -ltn | grep -c :8080"
		result := must(b.exec(api.ExecRequest{Shell: "setsid httpd -f -p 8080 & wait", TimeoutSeconds: 2}))(t)
		equal(t, "timed out", result.TimedOut, true)
		b.expect(listening+" || true", "0")
		b.sh("httpd -p 8080; killall httpd")
	})

	t.Run("what cannot start is named", func(t *testing.T) {
		b := sandbox.in(t)
		wantError(t, failure(b.exec(api.ExecRequest{Command: []string{"no-such-program"}})), api.CodeProgramNotFound, "no-such-program")
		wantError(t, failure(b.exec(api.ExecRequest{Command: []string{"/etc/hosts"}})), api.CodeProgramNotExecutable, "/etc/hosts")
		wantError(t, failure(b.exec(api.ExecRequest{Shell: "true", User: "nemo"})), api.CodeInvalidRequest, "nemo")
		wantError(t, failure(b.exec(api.ExecRequest{Shell: "true", Workdir: "/nowhere"})), api.CodeInvalidRequest, "/nowhere")
		wantError(t, failure(b.exec(api.ExecRequest{})), api.CodeInvalidRequest, "command")
		wantError(t, failure(n.GetProcess(t.Context(), b.ID, "absent")), api.CodeProcessNotFound)
	})

	t.Run("arguments stay text", func(t *testing.T) {
		const text = "$(reboot -f); `x` 'a\" \n<b>"
		result := must(sandbox.in(t).exec(api.ExecRequest{Command: []string{"sh", "-c", `printf %s%s "$1" "$V"`, "-", text}, Env: map[string]string{"V": text}}))(t)
		equal(t, "the echo", result.Stdout, text+text)
	})

	t.Run("a key makes exec safe to repeat", func(t *testing.T) {
		b := sandbox.in(t)
		request := api.ExecRequest{Shell: "cat >>/once; cat /once", Input: "x", IdempotencyKey: "a key"}
		first, second := must(b.exec(request))(t), must(b.exec(request))(t)
		equal(t, "the repeat", second.ProcessID+second.Stdout, first.ProcessID+"x")
		b.expect("cat /once", "x")
		request.Shell = "true"
		wantError(t, failure(b.exec(request)), api.CodeIdempotencyMismatch)
	})

	t.Run("output and exit outlive a dropped client", func(t *testing.T) {
		b := sandbox.in(t)
		ctx, drop := context.WithCancel(t.Context())
		defer drop()
		var id string
		var offset int64
		for event, err := range n.ExecStream(ctx, b.ID, api.ExecRequest{Shell: "echo one; until [ -e /go ]; do sleep 0.1; done; echo two; exit 7"}) {
			check(t, err)
			if event.Process != nil {
				id = event.Process.ID
			} else {
				offset = event.Offset + event.Length
				break
			}
		}
		drop()
		b.sh("touch /go")
		for range 10 {
			rest := collect(t, n.Output(t.Context(), b.ID, id, offset, true))
			equal(t, "the rest", fmt.Sprint(rest.stdout.String(), rest.exit.Code), "two\n7")
		}
	})

	t.Run("the output log is bounded and says what it lost", func(t *testing.T) {
		b := sandbox.in(t)
		const size = 5 << 20
		request := api.ExecRequest{Shell: "dd if=/dev/zero bs=64k count=80 2>/dev/null"}
		p := b.start(request)
		b.sh(fmt.Sprintf("while [ -e /proc/%d ]; do sleep 0.1; done", p.PID))
		late := collect(t, n.Output(t.Context(), b.ID, p.ID, 0, true))
		if late.lost == 0 || late.lost+int64(late.stdout.Len()) != size {
			t.Errorf("a late reader got %d bytes and a gap of %d, of %d", late.stdout.Len(), late.lost, size)
		}
		equal(t, "what an attached reader got", collect(t, n.ExecStream(t.Context(), b.ID, request)).stdout.Len(), size)
		result := must(b.exec(request))(t)
		equal(t, "the collected output", fmt.Sprint(len(result.Stdout), result.Truncated), fmt.Sprint(api.MaxCollectedOutput, true))
	})

	t.Run("processes are listed and signalled", func(t *testing.T) {
		b := sandbox.in(t)
		p := b.start(api.ExecRequest{Command: []string{"sleep", "6000"}})
		list := must(n.ListProcesses(t.Context(), b.ID))(t)
		equal(t, "the newest process", list[len(list)-1].ID, p.ID)
		wantError(t, n.Signal(t.Context(), b.ID, p.ID, api.SignalRequest{Signal: "NOPE"}), api.CodeInvalidRequest, "NOPE")
		check(t, n.Signal(t.Context(), b.ID, p.ID, api.SignalRequest{Signal: "term"}))
		equal(t, "its exit", *collect(t, n.Output(t.Context(), b.ID, p.ID, 0, true)).exit, api.Exit{Code: 143, Signal: 15})
	})

	t.Run("a terminal", func(t *testing.T) {
		b := sandbox.in(t)
		p := b.start(api.ExecRequest{Shell: "read -r line; stty size; echo got $line", Terminal: &api.TerminalSize{Cols: 80, Rows: 24}})
		check(t, n.Resize(t.Context(), b.ID, p.ID, api.TerminalSize{Cols: 132, Rows: 50}))
		check(t, n.Input(t.Context(), b.ID, p.ID, strings.NewReader("hello\r"), false))
		wantText(t, collect(t, n.Output(t.Context(), b.ID, p.ID, 0, true)).stdout.String(), "50 132\r\n", "got hello")
	})

	t.Run("files", func(t *testing.T) {
		ctx, id := t.Context(), sandbox.ID
		const path, content = "/new folder/é & ?.bin", "\x00\xff\r\n"
		check(t, n.WriteFile(ctx, id, path, strings.NewReader(content)))
		file := must(n.ReadFile(ctx, id, path))(t)
		defer file.Close()
		equal(t, "the content", string(must(io.ReadAll(file))(t)), content)
		equal(t, "the size", must(n.StatFile(ctx, id, path))(t).Size, int64(len(content)))
		equal(t, "the listing", must(n.ListFiles(ctx, id, "/new folder"))(t)[0].Path, path)
		wantError(t, failure(n.ReadFile(ctx, id, "/new folder")), api.CodeInvalidRequest)
		nemo := api.AsUser("nemo")
		for _, err := range []error{
			failure(n.ReadFile(ctx, id, path, nemo)), n.WriteFile(ctx, id, path, strings.NewReader(""), nemo),
			failure(n.StatFile(ctx, id, path, nemo)), failure(n.ListFiles(ctx, id, "/", nemo)), n.RemoveFile(ctx, id, path, nemo),
		} {
			wantError(t, err, api.CodeInvalidRequest, "nemo")
		}
		check(t, n.RemoveFile(ctx, id, "/new folder"))
		wantError(t, failure(n.ReadFile(ctx, id, path)), api.CodeFileNotFound)
		wantError(t, failure(n.StatFile(ctx, id, path)), api.CodeFileNotFound)
	})
}
