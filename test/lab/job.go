package main

import (
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// A job is one run of the lab, as the command line describes it.
type job struct {
	cpus     int
	memory   int64 // bytes
	timeout  time.Duration
	console  bool
	puts     []put
	env      []string
	loopback []uint16
	command  []string
	// endMark ends the command's output on both streams. It is random, so that
	// no output is taken for it.
	endMark string
}

// A put is a file or folder of this machine, and its place in the lab.
type put struct{ host, lab string }

var envName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*=`)

func parseJob(args []string, usage io.Writer) (*job, error) {
	j := &job{memory: 4 << 30, endMark: rand.Text()}
	flags := flag.NewFlagSet("lab", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.IntVar(&j.cpus, "cpus", 1, "give the lab `N` processors; only 1 is dependable for KVM guests")
	flags.Func("memory", "give the lab `SIZE` of memory (default 4GiB)", j.setMemory)
	flags.DurationVar(&j.timeout, "timeout", 30*time.Minute, "fail if boot and command take longer")
	flags.BoolVar(&j.console, "console", false, "copy the lab's console to standard error")
	flags.Func("put", "copy a file or folder into the lab, as `HOSTPATH=LABPATH` (repeatable)", j.addPut)
	flags.Func("env", "set the variable `NAME=VALUE` for the command (repeatable)", j.addEnv)
	flags.Func("loopback", "let the lab's 127.0.0.1:`PORT` reach this machine's, by TCP (repeatable)", j.addLoopback)
	if err := flags.Parse(args); err != nil {
		if errors.Is(err, flag.ErrHelp) {
			fmt.Fprintln(usage, "usage: lab [flags] -- CMD [ARG...]")
			flags.SetOutput(usage)
			flags.PrintDefaults()
		}
		return nil, err
	}
	j.command = flags.Args()
	switch {
	case len(j.command) == 0:
		return nil, errors.New("no command: give one after --, or see --help")
	case j.cpus < 1 || j.cpus > 64:
		return nil, errors.New("--cpus must be from 1 to 64")
	case j.timeout <= 0:
		return nil, errors.New("--timeout must be positive, such as 10m")
	}
	// A folder must be mounted before whatever is put inside it.
	slices.SortFunc(j.puts, func(a, b put) int { return strings.Compare(a.lab, b.lab) })
	return j, nil
}

func (j *job) setMemory(s string) (err error) {
	if j.memory, err = units.RAMInBytes(s); err != nil || j.memory < 512<<20 {
		return errors.New("want a size of at least 512MiB, such as 4GiB")
	}
	return nil
}

func (j *job) addPut(s string) error {
	i := strings.LastIndex(s, "=/")
	if i < 1 {
		return errors.New("want HOSTPATH=LABPATH, with an absolute LABPATH")
	}
	lab := path.Clean(s[i+1:])
	if lab == "/" || slices.ContainsFunc(j.puts, func(p put) bool { return p.lab == lab }) {
		return fmt.Errorf("%s is taken; choose another LABPATH", lab)
	}
	host, err := filepath.EvalSymlinks(s[:i])
	if err != nil {
		return err
	}
	j.puts = append(j.puts, put{host, lab})
	return nil
}

func (j *job) addEnv(s string) error {
	if !envName.MatchString(s) {
		return errors.New("want NAME=VALUE, with a NAME of letters, digits and underscores")
	}
	j.env = append(j.env, s)
	return nil
}

func (j *job) addLoopback(s string) error {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return errors.New("want a port from 1 to 65535")
	}
	if !slices.Contains(j.loopback, uint16(port)) {
		j.loopback = append(j.loopback, uint16(port))
	}
	return nil
}

// setupScript calls the functions that image/setup defines.
func (j *job) setupScript() string {
	var b strings.Builder
	for i, p := range j.puts {
		fmt.Fprintf(&b, "put %s %s\n", putName(i), quote(p.lab))
	}
	if len(j.loopback) > 0 {
		fmt.Fprintf(&b, "network %s\n", labAddress)
	}
	for _, port := range j.loopback {
		fmt.Fprintf(&b, "loopback %s %d\n", relayAddress, port)
	}
	return b.String()
}

// commandScript becomes the command. Arguments pass through a script because a
// unit file would expand their $ and % signs.
func (j *job) commandScript() string {
	var b strings.Builder
	for _, v := range j.env {
		fmt.Fprintf(&b, "export %s\n", quote(v))
	}
	b.WriteString("exec")
	for _, arg := range j.command {
		b.WriteString(" " + quote(arg))
	}
	return b.String() + "\n"
}

// finishScript runs after the command, with systemd's account of how it ended.
func (j *job) finishScript() string {
	line := `printf '\0%s%s %s\n' ` + j.endMark + ` "$EXIT_CODE" "$EXIT_STATUS"`
	return line + "\n" + line + " >&2\n"
}

func quote(s string) string {
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
