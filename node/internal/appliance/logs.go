package appliance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
)

const defaultLines = 200

// Logs sends entries of the journal until they or ctx end, or send reports false.
func Logs(ctx context.Context, o api.HostLogOptions, send func(api.HostLogEntry) bool) error {
	args := []string{
		"--quiet", "--all", "--output=json", "--output-fields=MESSAGE,PRIORITY,SYSLOG_IDENTIFIER",
		"--lines=" + strconv.Itoa(cmp.Or(o.Lines, defaultLines)), "--boot=0",
	}
	if o.Previous {
		args[len(args)-1] = "--boot=-1"
	} else if o.Follow {
		args = append(args, "--follow")
	}
	if o.Unit != "" {
		args = append(args, "--unit="+o.Unit)
	}
	if o.Sandbox != "" {
		args = append(args, "KILN_SANDBOX="+o.Sandbox)
	}
	reading, stop := context.WithCancel(ctx)
	defer stop()
	cmd := exec.CommandContext(reading, "journalctl", args...)
	var complaint strings.Builder
	cmd.Stderr = &complaint
	output, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	if err := sendEntries(output, send); !errors.Is(err, io.EOF) {
		stop()
		_ = cmd.Wait()
		return cmp.Or(ctx.Err(), err)
	}
	if err := cmd.Wait(); err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("read the journal: %w: %s", err, strings.TrimSpace(complaint.String())))
	}
	return nil
}

func sendEntries(output io.Reader, send func(api.HostLogEntry) bool) error {
	for entries := json.NewDecoder(output); ; {
		var fields map[string]json.RawMessage
		if err := entries.Decode(&fields); err != nil {
			return err
		}
		micros, _ := strconv.ParseInt(text(fields["__REALTIME_TIMESTAMP"]), 10, 64)
		priority, _ := strconv.Atoi(cmp.Or(text(fields["PRIORITY"]), "6"))
		if !send(api.HostLogEntry{
			Time: time.UnixMicro(micros).UTC(), Source: text(fields["SYSLOG_IDENTIFIER"]), Priority: priority, Message: text(fields["MESSAGE"]),
		}) {
			return nil
		}
	}
}

// text reads a field, which journalctl gives as an array of bytes unless it is printable.
func text(field json.RawMessage) string {
	var s string
	if json.Unmarshal(field, &s) == nil {
		return s
	}
	var b []byte
	_ = json.Unmarshal(field, &b)
	return string(b)
}
