package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/kilnvm/kiln/test/testenv"
)

// TestMain lets QEMU run the test binary as its relay.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == relayVerb {
		main()
		return
	}
	m.Run()
}

func TestBadArgumentsAreRefused(t *testing.T) {
	for args, want := range map[string]string{
		"":                             "no command",
		"--cpus 0 true":                "--cpus",
		"--memory 1MiB true":           "at least 512MiB",
		"--memory much true":           "at least 512MiB",
		"--timeout 0s true":            "--timeout",
		"--put . true":                 "HOSTPATH=LABPATH",
		"--put .=relative true":        "absolute",
		"--put .=/ true":               "taken",
		"--put .=/a --put .=/a/ true":  "taken",
		"--put no-such-file=/opt true": "no-such-file",
		"--env A true":                 "NAME=VALUE",
		"--env A;B=1 true":             "NAME=VALUE",
		"--loopback 65536 true":        "port",
	} {
		if _, err := parseJob(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", args, err, want)
		}
	}
}

func TestCopyToMark(t *testing.T) {
	const mark = "\x00END"
	for _, output := range []string{"", "line\n", "no newline", "\x00", "\x00EN", "\x00EN\n\x00\x00E"} {
		for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			var got bytes.Buffer
			status, err := copyToMark(&got, split(strings.NewReader(output+mark+"exited 3\nlate")), mark)
			if got.String() != output || status != "exited 3" || err != nil {
				t.Errorf("%q: got %q, %q, %v", output, &got, status, err)
			}
			got.Reset()
			if _, err := copyToMark(&got, split(strings.NewReader(output)), mark); err == nil || got.String() != output {
				t.Errorf("%q with no mark: got %q, %v; want all output and an error", output, &got, err)
			}
		}
	}
}

func TestExitCode(t *testing.T) {
	for status, want := range map[string]int{"exited 0": 0, "exited 7": 7, "killed KILL": 137, "dumped SEGV": 139} {
		if got, err := exitCode(status); got != want || err != nil {
			t.Errorf("%q: got %d, %v; want %d", status, got, err, want)
		}
	}
	for _, status := range []string{"", " ", "exited ", "killed NOTHING"} {
		if _, err := exitCode(status); err == nil {
			t.Errorf("%q passed for an exit code", status)
		}
	}
}

func TestLabRunsCommand(t *testing.T) {
	testenv.Slow(t)
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "script"), []byte(`#!/bin/sh -e
printf '%s\n' "$1" "$TEXT" "$TMPDIR"
cat /proc/1/comm /proc/self/cgroup
systemctl show lab -p Delegate
test -c /dev/kvm -a -c /dev/net/tun -a -c /dev/fuse
cp "$0" a && cp --reflink=always a b
echo changed >>"$0.log"
ip route show default
curl -sS "127.0.0.1:$OPEN" "127.0.0.1:$OPEN"
curl -s -m 5 "10.0.2.2:$SHUT" "10.0.2.100:$SHUT" || echo shut
sleep 1000 &
printf oops >/dev/stderr
exit 7
`), 0o755); err != nil {
		t.Fatal(err)
	}
	open, shut := serve(t, "open\n"), serve(t, "leak\n")
	const text = `it's "$HOME" 100% \n`
	var stdout, stderr bytes.Buffer
	code, err := run(t.Context(), []string{
		"--put", dir + "=/tmp/a folder", "--loopback", open,
		"--env", "TEXT=" + text, "--env", "OPEN=" + open, "--env", "SHUT=" + shut,
		"--", "/tmp/a folder/script", text,
	}, &stdout, &stderr)
	if code != 7 || err != nil {
		t.Errorf("got code %d, %v; want 7", code, err)
	}
	want := text + "\n" + text + "\n/data/tmp\nsystemd\n0::/system.slice/lab.service\nDelegate=yes\nopen\nopen\nshut\n"
	if stdout.String() != want || !strings.HasSuffix(stderr.String(), "oops") {
		t.Errorf("got stdout %q and stderr %q, want %q and oops", &stdout, &stderr, want)
	}
	if _, err := os.Stat(filepath.Join(dir, "script.log")); err == nil {
		t.Error("a write in the lab reached this machine")
	}
}

// The race that loses an interrupt cannot be brought about at will, so this shows that
// the remedy is at work whatever the lab is doing.
func TestTheLabKeepsBeingInterrupted(t *testing.T) {
	testenv.Slow(t)
	const script = `mkdir debug; mount -t debugfs none debug
received() { sed -n 's/^bytes_received: //p' debug/virtio-ports/vport*p3; }
want=$(($(received) + 3))
until [ "$(received)" -ge $want ]; do sleep 1; done`
	var stderr bytes.Buffer
	if code, err := run(t.Context(), []string{"--timeout", "5m", "--", "sh", "-ec", script}, io.Discard, &stderr); code != 0 || err != nil {
		t.Errorf("got code %d, %v: %s", code, err, &stderr)
	}
}

func TestLabFailureIsAnError(t *testing.T) {
	testenv.Slow(t)
	for _, c := range []struct {
		name, want string
		args       []string
	}{
		{"panic", "Kernel panic", []string{"sh", "-c", "echo c >/proc/sysrq-trigger"}},
		{"power off", "stopped before", []string{"busybox", "poweroff", "-f"}},
		{"setup", "lab setup failed", []string{"--put", ".=/etc/hostname", "true"}},
		{"timeout", "did not end within", []string{"--timeout", "1s", "sleep", "1000"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			if _, err := run(t.Context(), c.args, io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}

// TestKillLeavesNoQEMU reads a pipe that QEMU inherits, which therefore ends
// only when QEMU has.
func TestKillLeavesNoQEMU(t *testing.T) {
	testenv.Slow(t)
	lab := filepath.Join(t.TempDir(), "lab")
	if out, err := exec.Command("go", "build", "-o", lab, ".").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for name, command := range map[string][]string{"program": {lab}, "go run": {"go", "run", "."}} {
		t.Run(name, func(t *testing.T) {
			r, w, err := os.Pipe()
			if err != nil {
				t.Fatal(err)
			}
			defer r.Close()
			ctx, kill := context.WithCancel(t.Context())
			defer kill()
			cmd := exec.CommandContext(ctx, command[0], append(command[1:], "--", "sh", "-c", "echo; sleep 1000")...)
			// The descriptor is high enough not to be reused for QEMU's own files.
			cmd.Stdout, cmd.ExtraFiles = w, append(make([]*os.File, 50), w)
			err = cmd.Start()
			w.Close()
			if err != nil {
				t.Fatal(err)
			}
			if _, err := r.Read(make([]byte, 1)); err != nil {
				t.Fatalf("the lab did not start: %v", err)
			}
			kill()
			_ = cmd.Wait()
			_ = r.SetReadDeadline(time.Now().Add(time.Minute))
			if _, err := io.Copy(io.Discard, r); err != nil {
				t.Errorf("a process outlived the kill: %v", err)
			}
		})
	}
}

// serve returns the port of a server on loopback that answers with text.
func serve(t *testing.T, text string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, text)
	}))
	t.Cleanup(server.Close)
	return fmt.Sprint(server.Listener.Addr().(*net.TCPAddr).Port)
}
