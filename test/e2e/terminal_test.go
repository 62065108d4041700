package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// localTerminal is a pseudo-terminal at which the test sits.
type localTerminal struct {
	t                 testing.TB
	keyboard, program *os.File
	before            unix.Termios
	unread            string
}

func startOnTerminal(t testing.TB, cmd *exec.Cmd, cols, rows uint16) *localTerminal {
	t.Helper()
	fd := must(unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))(t)
	term := &localTerminal{t: t, keyboard: os.NewFile(uintptr(fd), "terminal")}
	t.Cleanup(func() { term.keyboard.Close() })
	check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	term.program = must(os.OpenFile(fmt.Sprint("/dev/pts/", must(unix.IoctlGetInt(fd, unix.TIOCGPTN))(t)), os.O_RDWR|unix.O_NOCTTY, 0))(t)
	t.Cleanup(func() { term.program.Close() })
	term.resize(cols, rows)
	term.before = term.modes()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = term.program, term.program, term.program
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(t, cmd.Start())
	return term
}

func (term *localTerminal) resize(cols, rows uint16) {
	check(term.t, unix.IoctlSetWinsize(int(term.program.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Col: cols, Row: rows}))
}

func (term *localTerminal) modes() unix.Termios {
	return *must(unix.IoctlGetTermios(int(term.program.Fd()), unix.TCGETS))(term.t)
}

func (term *localTerminal) press(keys string) { must(term.keyboard.WriteString(keys))(term.t) }

// await reads the screen up to the end of text.
func (term *localTerminal) await(text string) {
	term.t.Helper()
	check(term.t, term.keyboard.SetReadDeadline(time.Now().Add(patience)))
	for buffer := make([]byte, 4096); !strings.Contains(term.unread, text); {
		count, err := term.keyboard.Read(buffer)
		if err != nil {
			term.t.Fatalf("waiting for %q after %q: %v", text, term.unread, err)
		}
		term.unread += string(buffer[:count])
	}
	_, term.unread, _ = strings.Cut(term.unread, text)
}

func TestSlowWorkShowsOnATerminalUntilCtrlC(t *testing.T) {
	bin := vmmtest.Binary(t, "kiln")
	silent := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }))
	t.Cleanup(silent.Close)
	cmd := exec.CommandContext(t.Context(), bin, "create", "base")
	cmd.Env = append(os.Environ(), "TERM=xterm", "KILN_URL="+silent.URL, "KILN_API_KEY=key")
	term := startOnTerminal(t, cmd, 80, 24)
	term.await("kiln create: ")
	term.press("\x03")
	term.await("\r\x1b[K")
	equal(t, "the status", exitStatusOf(cmd), 130)
}
