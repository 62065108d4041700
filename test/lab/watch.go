package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// silenceLimit bounds the boot, and the gap between two beats of the pulse
	// that the lab sends every few seconds. It allows for a very busy machine.
	silenceLimit = 3 * time.Minute
	tailLines    = 60
)

// watch copies the command's output until it ends or the lab fails. QEMU is
// gone when it returns.
func (m *machine) watch(ctx context.Context, j *job, stdout, stderr io.Writer) (int, error) {
	defer m.closeStreams()
	var console tail
	consoleDone := make(chan struct{})
	go func() {
		defer close(consoleDone)
		var w io.Writer = &console
		if j.console {
			w = io.MultiWriter(w, stderr)
		}
		_, _ = io.Copy(w, m.console)
	}()

	go nudge(m.pulse)
	code, err := m.await(ctx, j, stdout, stderr)
	// Nothing in the lab is kept, so it needs no orderly shutdown. The group
	// is ours until Wait.
	_ = unix.Kill(-m.qemu.Process.Pid, unix.SIGKILL)
	_ = m.qemu.Wait()
	if err == nil || ctx.Err() != nil {
		return code, err
	}
	_ = m.console.SetReadDeadline(time.Now().Add(5 * time.Second))
	<-consoleDone
	return 0, fmt.Errorf("%w; the console's last lines:\n%s", err, &console)
}

// nudge interrupts the lab each second, until the stream is closed. At every nested
// VM exit, QEMU 10.0 rewrites the processor's pending requests without a lock, and may
// drop one that arrives just then. If that was the one-shot timer's, the lab stands
// still until some other interrupt has the APIC ask again.
func nudge(stream io.Writer) {
	for range time.Tick(time.Second) {
		if _, err := stream.Write([]byte{'\n'}); err != nil {
			return
		}
	}
}

func (m *machine) await(ctx context.Context, j *job, stdout, stderr io.Writer) (int, error) {
	type ending struct {
		status string
		err    error
	}
	endings := make(chan ending, 2)
	for from, to := range map[io.Reader]io.Writer{m.stdout: stdout, m.stderr: stderr} {
		go func() {
			status, err := copyToMark(to, from, "\x00"+j.endMark)
			endings <- ending{status, err}
		}()
	}
	silence := time.NewTimer(silenceLimit)
	go func() {
		for beat := make([]byte, 64); ; silence.Reset(silenceLimit) {
			if _, err := m.pulse.Read(beat); err != nil {
				return
			}
		}
	}()
	timeout := time.After(j.timeout)

	var last ending
	for range cap(endings) {
		select {
		case last = <-endings:
			if last.err != nil {
				return 0, last.err
			}
		case <-silence.C:
			return 0, fmt.Errorf("the lab hangs: no sign of life for %v", silenceLimit)
		case <-timeout:
			return 0, fmt.Errorf("the command did not end within %v (see --timeout)", j.timeout)
		case <-ctx.Done():
			return 0, errors.New("interrupted")
		}
	}
	return exitCode(last.status)
}

var errStopped = errors.New("the lab stopped before the command ended")

// copyToMark copies r to w up to mark, and returns the rest of that line. The
// mark's first byte must not recur in it. Only bytes that may be the start of
// the mark are held back.
func copyToMark(w io.Writer, r io.Reader, mark string) (string, error) {
	var held []byte
	for buf := make([]byte, 64<<10); ; {
		n, readErr := r.Read(buf)
		held = append(held, buf[:n]...)
		output := bytes.Index(held, []byte(mark))
		if output < 0 {
			output = bytes.LastIndexByte(held, mark[0])
			if output < 0 || readErr != nil || !strings.HasPrefix(mark, string(held[output:])) {
				output = len(held)
			}
		}
		if _, err := w.Write(held[:output]); err != nil {
			return "", fmt.Errorf("copy the command's output: %w", err)
		}
		held = append(held[:0], held[output:]...)
		if line, _, whole := bytes.Cut(held, []byte("\n")); whole {
			return string(line[len(mark):]), nil
		}
		if readErr != nil {
			return "", errStopped
		}
	}
}

// exitCode turns systemd's $EXIT_CODE and $EXIT_STATUS into a shell's code.
func exitCode(status string) (int, error) {
	switch how, detail, _ := strings.Cut(status, " "); how {
	case "exited":
		return strconv.Atoi(detail)
	case "killed", "dumped":
		if signal := unix.SignalNum("SIG" + detail); signal != 0 {
			return 128 + int(signal), nil
		}
	}
	return 0, fmt.Errorf("systemd gave the command no exit code, but %q", status)
}

// A tail keeps the end of what is written to it.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p...)
	t.text = t.text[max(0, len(t.text)-64<<10):]
	return len(p), nil
}

func (t *tail) String() string {
	text := strings.TrimSpace(strings.ReplaceAll(string(t.text), "\r", ""))
	if text == "" {
		return "(none)"
	}
	lines := strings.Split(text, "\n")
	return strings.Join(lines[max(0, len(lines)-tailLines):], "\n")
}
