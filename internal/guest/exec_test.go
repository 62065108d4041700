package guest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

func TestNoOutputIsLostAtExit(t *testing.T) {
	l := newLocal(t)
	var want strings.Builder
	for i := range 100_000 {
		fmt.Fprintln(&want, i, "€\xff")
	}
	save(t, l.home+"/lines", want.String(), 0o644)
	for range 20 {
		got := run(t, l.exec, shell("cat - lines; echo oops >&2; exit 3"))
		if got.stdout != want.String() || got.stderr != "oops\n" || got.exit.GetCode() != 3 {
			t.Fatalf("%d of %d bytes, stderr %q, exit %v", len(got.stdout), want.Len(), got.stderr, got.exit)
		}
	}
	terminal := shell("cat lines")
	terminal.Terminal = &guestv1.TerminalSize{}
	equal(t, "on a terminal", strings.ReplaceAll(run(t, l.exec, terminal).stdout, "\r", ""), want.String())
}

func TestBackgroundChildrenNeitherDelayTheExitNorDie(t *testing.T) {
	l := newLocal(t)
	got := run(t, l.exec, shell(`(until [ -e go ]; do echo waiting >&2; sleep 0.01; done; head -c 1000000 /dev/zero && touch alive) & echo done`))
	equal(t, "output", got.stdout, "done\n")
	save(t, l.home+"/go", "", 0o644)
	eventually(t, "the child has written after the exit", func() bool { _, err := os.Stat(l.home + "/alive"); return err == nil })
}

func TestInput(t *testing.T) {
	l := newLocal(t)
	c := shell("wc -c")
	c.Stdin = true
	id := detach(t, l.exec, c)
	input(t, l.exec, id, strings.Repeat("x", 1<<20), true)
	equal(t, "count", strings.TrimSpace(output(t, l.exec, id, 0, true).stdout), "1048576")

	_, err := l.exec.Input(t.Context(), connect.NewRequest(&guestv1.InputRequest{Id: detach(t, l.exec, shell("sleep 600")), Data: []byte("x")}))
	wantCode(t, "input that was not asked for", err, connect.CodeFailedPrecondition)
}

func TestTerminal(t *testing.T) {
	l := newLocal(t)
	c := shell("stty size </dev/tty; cat >/dev/null; stty size")
	c.Terminal = &guestv1.TerminalSize{Cols: 100, Rows: 30}
	id := detach(t, l.exec, c)
	eventually(t, "the size is printed", func() bool { return output(t, l.exec, id, 0, false).stdout == "30 100\r\n" })
	_, err := l.exec.Resize(t.Context(), connect.NewRequest(&guestv1.ResizeRequest{Id: id, Size: &guestv1.TerminalSize{Cols: 50, Rows: 10}}))
	must(t, err)
	input(t, l.exec, id, "", true)
	equal(t, "after a resize", output(t, l.exec, id, 8, true).stdout, "10 50\r\n")
}

func TestOutputAndExitOutliveTheClient(t *testing.T) {
	l := newLocal(t)
	const size = command.OutputLogSize + 1<<20
	c := shell(fmt.Sprintf("read x; head -c %d /dev/zero; echo end; exit 7", size-4))
	c.Stdin = true
	ctx, cancel := context.WithCancel(t.Context())
	stream, err := l.exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{Id: "one", Command: c, Attach: true}))
	must(t, err)
	stream.Receive()
	pid := stream.Msg().GetProcess().GetPid()
	cancel()
	input(t, l.exec, "one", "\n", false)
	eventually(t, "it has ended", func() bool { _, ended := l.commands.Get("one").Exit(); return ended })

	again := attempt(t, l.exec, "one", c)
	equal(t, "pid of a repeated start", again.process.GetPid(), pid)
	equal(t, "exit", again.exit.GetCode(), 7)
	if again.lost == 0 || len(again.stdout) < command.OutputLogSize || again.lost+uint64(len(again.stdout)) != size {
		t.Errorf("lost %d and got %d of %d", again.lost, len(again.stdout), size)
	}
	equal(t, "from an offset", output(t, l.exec, "one", size-4, false).stdout, "end\n")
	wantCode(t, "past the end", output(t, l.exec, "one", size+1, false).err, connect.CodeOutOfRange)
	wantCode(t, "another command", attempt(t, l.exec, "one", shell("true")).err, connect.CodeAlreadyExists)
	wantCode(t, "another id", output(t, l.exec, "two", 0, false).err, connect.CodeNotFound)
}

func TestAStuckReaderHoldsUpNeitherOthersNorATimeout(t *testing.T) {
	l := newLocal(t)
	c := shell("yes")
	c.TimeoutMillis = 300
	stuck, err := l.exec.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{Id: "timed", Command: c, Attach: true}))
	must(t, err)
	stuck.Receive()
	eventually(t, "it has timed out", func() bool { exit, _ := l.commands.Get("timed").Exit(); return exit.TimedOut })
	if rest := collect(stuck, nil); rest.lost != 0 || rest.exit.GetCode() != 137 {
		t.Errorf("the only reader lost %d, exit %v", rest.lost, rest.exit)
	}

	stuck, err = l.exec.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{Id: "big", Command: shell("head -c 40000000 /dev/zero"), Attach: true}))
	must(t, err)
	stuck.Receive()
	live := output(t, l.exec, "big", 0, true)
	equal(t, "the live reader's bytes", live.lost+uint64(len(live.stdout)), 40_000_000)
}

func TestOnlyTheLatestFinishedAreRemembered(t *testing.T) {
	l := newLocal(t)
	running := detach(t, l.exec, shell("sleep 600"))
	first := run(t, l.exec, shell(":")).process.Id
	descriptors, _ := os.ReadDir("/proc/self/fd")
	for range command.MaxFinished {
		run(t, l.exec, shell(":"))
	}
	if l.commands.Get(first) != nil || l.commands.Get(running) == nil || len(l.commands.List()) != command.MaxFinished+1 {
		t.Errorf("%d processes are listed", len(l.commands.List()))
	}
	eventually(t, "no descriptor is left over", func() bool { now, _ := os.ReadDir("/proc/self/fd"); return len(now) <= len(descriptors)+4 })
}

// elfNeeding is the least of an executable that makes the kernel look for a loader.
func elfNeeding(loader string) string {
	le, file := binary.LittleEndian, make([]byte, 64+56)
	copy(file, "\x7fELF\x02\x01\x01")
	le.PutUint16(file[16:], 2)
	le.PutUint16(file[18:], map[string]uint16{"amd64": 62, "arm64": 183}[runtime.GOARCH])
	le.PutUint64(file[32:], 64)
	le.PutUint16(file[54:], 56)
	le.PutUint16(file[56:], 1)
	le.PutUint32(file[64:], 3)
	le.PutUint64(file[64+8:], uint64(len(file)))
	le.PutUint64(file[64+32:], uint64(len(loader)+1))
	return string(file) + loader + "\x00"
}

func TestStartFailuresNameTheirCause(t *testing.T) {
	l := newLocal(t)
	save(t, l.home+"/script", "#! /no/python -u\n", 0o755)
	save(t, l.home+"/dos", "#!/bin/sh\r\n", 0o755)
	save(t, l.home+"/musl", elfNeeding("/no/ld-musl.so.1"), 0o755)
	save(t, l.home+"/text", "hello\n", 0o755)
	save(t, l.home+"/plain", "#!/bin/sh\n", 0o644)
	program := func(name string) *guestv1.Command { return &guestv1.Command{Argv: []string{name}} }
	const missing, unusable = guestv1.StartFailure_REASON_PROGRAM_NOT_FOUND, guestv1.StartFailure_REASON_PROGRAM_NOT_EXECUTABLE
	for _, test := range []struct {
		command *guestv1.Command
		reason  guestv1.StartFailure_Reason
		text    string
	}{
		{program("nonesuch"), missing, `"nonesuch" is not in PATH`},
		{program("/no/such"), missing, `"/no/such" does not exist`},
		{program("./script"), missing, `interpreter "/no/python"`},
		{program("./dos"), missing, "Windows line endings"},
		{program("./musl"), missing, `ELF loader "/no/ld-musl.so.1"`},
		{program("./text"), unusable, "#!"},
		{program("./plain"), unusable, "permission denied"},
		{&guestv1.Command{Argv: []string{"plain"}, Env: map[string]string{"PATH": l.home}}, unusable, "chmod"},
		{&guestv1.Command{Argv: []string{"sh"}, User: "ghost"}, guestv1.StartFailure_REASON_UNKNOWN_USER, `"ghost"`},
		{&guestv1.Command{Argv: []string{"sh"}, Workdir: "plain"}, guestv1.StartFailure_REASON_BAD_WORKDIR, "not a directory"},
		{&guestv1.Command{Argv: []string{"sh"}, Env: map[string]string{"A=B": ""}}, 0, `"A=B"`},
		{shell("\x00"), 0, "NUL"},
		{shell(strings.Repeat("x", 3<<20)), 0, "too long"},
		{nil, 0, "empty"},
	} {
		var failure *connect.Error
		if err := attempt(t, l.exec, "id", test.command).err; !errors.As(err, &failure) || len(failure.Details()) != 1 || !strings.Contains(err.Error(), test.text) {
			t.Errorf("got %v, want %q", err, test.text)
			continue
		}
		detail, err := failure.Details()[0].Value()
		must(t, err)
		equal(t, test.text, detail.(*guestv1.StartFailure).Reason, test.reason)
	}
	equal(t, "processes", len(l.commands.List()), 0)
}
