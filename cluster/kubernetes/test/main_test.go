package test

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/go-logr/logr"
)

const checkout = "../../.."

// patience bounds each wait. Emulated guests on a busy machine are slow.
const patience = 5 * time.Minute

func TestMain(m *testing.M) {
	if port := os.Getenv(labVariable); port != "" {
		serveFromLab(port)
		return
	}
	log.SetLogger(logr.Discard())
	rest.SetDefaultWarningHandler(rest.NoWarnings{})
	os.Exit(m.Run())
}

// python has upstream's client.
var python = os.Getenv("KILN_TEST_KUBERNETES")

func wanted(t testing.TB) {
	t.Helper()
	if python == "" {
		t.Skip("needs an API server and guests: run `make test-kubernetes`")
	}
}

func long(t *testing.T) {
	t.Helper()
	if wanted(t); testing.Short() {
		t.Skip("takes too long for CI: run `make test-kubernetes`")
	}
}

func binary(name string) string { return filepath.Join(os.Getenv("KILN_TEST_BIN"), name) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q lacks %q", text, part)
		}
	}
}

// eventually repeats try until it returns no error.
func eventually(t testing.TB, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(100 * time.Millisecond) {
		if err := try(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// is returns an error unless two values print alike.
func is(got, want any) error {
	if fmt.Sprint(got) != fmt.Sprint(want) {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func write(t testing.TB, path, content string) string {
	check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o600)))
	return path
}

var ports struct {
	sync.Mutex
	next int
}

// freePort is below those that the kernel hands out, so a program that restarts gets it back.
func freePort(t testing.TB) int {
	ports.Lock()
	defer ports.Unlock()
	for ports.next = cmp.Or(ports.next, 12000+os.Getpid()%150*100); ports.next < 32000; {
		ports.next++
		if l, err := net.Listen("tcp", local(ports.next)); err == nil {
			check(t, l.Close())
			return ports.next
		}
	}
	t.Fatal("no port is free")
	return 0
}

func local(port int) string { return fmt.Sprint("127.0.0.1:", port) }

// A daemon is a program that is started again when it ends, as a Pod's would be.
type daemon struct {
	log string
	// quiet keeps its log out of a failure's report.
	quiet bool

	mu      sync.Mutex
	process *os.Process
	held    bool
}

func startDaemon(t testing.TB, env []string, argv ...string) *daemon {
	d := &daemon{log: filepath.Join(t.TempDir(), "log")}
	file := must(os.Create(d.log))(t)
	over, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for {
			cmd := exec.Command(argv[0], argv[1:]...)
			cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), file, file
			d.mu.Lock()
			if !d.held && cmd.Start() == nil {
				d.process = cmd.Process
			}
			d.mu.Unlock()
			_ = cmd.Wait()
			select {
			case <-over:
				return
			case <-time.After(200 * time.Millisecond):
			}
		}
	}()
	t.Cleanup(func() {
		close(over)
		d.hold(syscall.SIGKILL)
		<-done
		if check(t, file.Close()); t.Failed() && !d.quiet {
			lines := strings.SplitAfter(d.output(t), "\n")
			t.Logf("the log of %s ends with:\n%.8000s", filepath.Base(argv[0]), strings.Join(lines[max(len(lines)-15, 0):], ""))
		}
	})
	return d
}

func (d *daemon) output(t testing.TB) string { return string(must(os.ReadFile(d.log))(t)) }

func (d *daemon) signal(signal syscall.Signal) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.process == nil {
		return os.ErrProcessDone
	}
	return d.process.Signal(signal)
}

// hold ends the program, and keeps it down until release.
func (d *daemon) hold(signal syscall.Signal) {
	d.mu.Lock()
	d.held = true
	d.mu.Unlock()
	for err := d.signal(signal); err == nil; err = d.signal(0) {
		time.Sleep(10 * time.Millisecond)
	}
}

func (d *daemon) release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.held = false
}
