package api

import "time"

// ExecRequest runs a command. Exactly one of Command and Shell is set.
type ExecRequest struct {
	Name           string            `json:"name,omitempty" maxLength:"64" pattern:"^[a-z0-9][a-z0-9-]*$" doc:"The process's id. A repeated request joins the process, as with an idempotency key."`
	Command        []string          `json:"command,omitempty" doc:"A program and its arguments; no shell reads them."`
	Shell          string            `json:"shell,omitempty" doc:"A script for /bin/sh -c."`
	Env            map[string]string `json:"env,omitempty" maxProperties:"1024" doc:"Over the sandbox's and the image's."`
	Workdir        string            `json:"workdir,omitempty"`
	User           string            `json:"user,omitempty" doc:"NAME, UID, or either with :GROUP. The default is the image's."`
	Input          string            `json:"input,omitempty" doc:"All of standard input."`
	Stdin          bool              `json:"stdin,omitempty" doc:"Instead of input, keep standard input open for the input call."`
	Terminal       *TerminalSize     `json:"terminal,omitempty" doc:"Run on a terminal, whose output is all stdout."`
	TimeoutSeconds float64           `json:"timeout_seconds,omitempty" minimum:"0" maximum:"315360000" doc:"Then kill it and all that it started. Zero means never."`

	// IdempotencyKey travels as a header. A repeated request joins the process
	// that the first one started, as long as the sandbox remembers it.
	IdempotencyKey string `json:"-"`
}

// StartProcessID is the id of a template's start command in its sandboxes.
const StartProcessID = "start"

// TerminalSize counts characters.
type TerminalSize struct {
	Cols int `json:"cols" minimum:"0" maximum:"65535"`
	Rows int `json:"rows" minimum:"0" maximum:"65535"`
}

// Exit is how a process ended.
type Exit struct {
	Code        int  `json:"exit_code" doc:"The exit status, or 128 plus the signal."`
	Signal      int  `json:"signal,omitempty"`
	TimedOut    bool `json:"timed_out,omitempty"`
	OutOfMemory bool `json:"out_of_memory,omitempty"`
}

// MaxCollectedOutput is how many bytes of each stream an ExecResult holds.
const MaxCollectedOutput = 4 << 20

// ExecResult is a finished command with its output.
type ExecResult struct {
	ProcessID string `json:"process_id"`
	Exit
	Stdout      string `json:"stdout" doc:"Bytes that are not UTF-8 appear as U+FFFD."`
	Stderr      string `json:"stderr"`
	StdoutBytes []byte `json:"stdout_base64,omitempty" doc:"The exact bytes, present only if they are not UTF-8."`
	StderrBytes []byte `json:"stderr_base64,omitempty"`
	Truncated   bool   `json:"truncated,omitempty" doc:"Output is missing: a stream passed 4 MiB, all of the tenant's answers under way passed 128 MiB, or output had left the output log."`
}

// Process is a command that runs, or has ended and is still remembered.
type Process struct {
	ID          string    `json:"id"`
	PID         int       `json:"pid"`
	Command     []string  `json:"command"`
	User        string    `json:"user,omitempty"`
	Terminal    bool      `json:"terminal,omitempty"`
	StartedAt   time.Time `json:"started_at"`
	FirstOffset int64     `json:"first_offset" doc:"Where its output log starts."`
	NextOffset  int64     `json:"next_offset" doc:"How many bytes it has written, on both streams together."`
	Exit        *Exit     `json:"exit,omitempty"`
}

// ProcessList lists processes, oldest first.
type ProcessList struct {
	Processes []Process `json:"processes"`
}

// The types of ProcessEvent.
const (
	EventProcess = "process" // always first
	EventStdout  = "stdout"
	EventStderr  = "stderr"
	EventGap     = "gap"   // Length bytes left the output log before they were read
	EventExit    = "exit"  // last, once the process has ended
	EventError   = "error" // last, if the stream breaks
)

// ProcessEvent is one line of a stream of output.
type ProcessEvent struct {
	Type    string   `json:"type" doc:"process, stdout, stderr, gap, exit or error."`
	Process *Process `json:"process,omitempty"`
	Offset  int64    `json:"offset,omitempty" doc:"Of the data or the gap. To go on after a lost connection, read from offset plus length."`
	Length  int64    `json:"length,omitempty"`
	Data    []byte   `json:"data,omitempty"`
	Exit    *Exit    `json:"exit,omitempty"`
	Error   *Error   `json:"error,omitempty"`
}

// SignalRequest signals a process.
type SignalRequest struct {
	Signal string `json:"signal" doc:"A name such as TERM or SIGKILL, or a number."`
	Group  bool   `json:"group,omitempty" doc:"Also signal all that it started."`
}
