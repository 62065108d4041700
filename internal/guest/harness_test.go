package guest

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem/filesystemconnect"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/internal/guest/protocol/process/processconnect"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

// notedSystem notes what Control asks of the machine, and leaves this one alone.
type notedSystem struct {
	mu    sync.Mutex
	steps []string

	scratch atomic.Pointer[os.File] // the latest
}

func (s *notedSystem) Scratch() (*os.File, error) {
	f, err := os.CreateTemp("", "scratch")
	if err != nil {
		return nil, err
	}
	s.scratch.Store(f)
	return f, os.Remove(f.Name())
}

func (s *notedSystem) note(step string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps = append(s.steps, step)
	return nil
}

func (s *notedSystem) SetClock(time.Time) error                    { return s.note("clock") }
func (s *notedSystem) Reseed([]byte) error                         { return s.note("entropy") }
func (s *notedSystem) SetBootID(string) error                      { return s.note("boot id") }
func (s *notedSystem) SetHostname(string) error                    { return s.note("host name") }
func (s *notedSystem) Sync() error                                 { return s.note("sync") }
func (s *notedSystem) FreezeDisk() error                           { return s.note("freeze") }
func (s *notedSystem) ThawDisk() error                             { return s.note("thaw") }
func (*notedSystem) TakesMemory() bool                             { return true }
func (s *notedSystem) SetAddedMemory(context.Context, int64) error { return s.note("memory") }
func (s *notedSystem) SetCPUs(int) error                           { return s.note("cpus") }
func (s *notedSystem) GrowDisk(context.Context, int64) error       { return s.note("disk") }
func (s *notedSystem) Enter(string) error                          { return s.note("enter") }
func (s *notedSystem) Reclaim() error                              { return s.note("reclaim") }
func (s *notedSystem) Frozen()                                     {}
func (s *notedSystem) Trust(string)                                {}
func (s *notedSystem) Thawing(bool)                                {}

func (s *notedSystem) UseClocksource(name string) error { return s.note("use " + name) }
func (s *notedSystem) CatchUpTimers() error             { return s.note("timers") }
func (*notedSystem) Survey() (sysinit.Survey, error)    { return sysinit.Survey{}, nil }

func (s *notedSystem) AdjustClock(by time.Duration) error { return s.note("adjust " + by.String()) }

func (s *notedSystem) FreeExtents(int) ([]sysinit.Extent, error) { return nil, nil }

// A local is the agent's server in this process, running commands on this
// machine as the current user, who is called "tester" and lives in home.
type local struct {
	*agent
	url, home string
	http      *http.Client
	noted     *notedSystem

	rpc       guestv1connect.ControlClient
	exec      guestv1connect.ExecClient
	processes processconnect.ProcessClient
	files     filesystemconnect.FilesystemClient
}

func newLocal(t *testing.T) *local {
	t.Helper()
	etc := t.TempDir()
	l := &local{home: t.TempDir(), noted: &notedSystem{}}
	save(t, etc+"/passwd", fmt.Sprintf("tester:x:%d:%d::%s:/bin/sh\n", os.Getuid(), os.Getgid(), l.home), 0o644)
	accounts := account.Open(etc)
	accounts.SetDefaults(account.Defaults{User: "tester"})
	commands := command.NewTable(command.Config{Accounts: accounts, OutputMemory: 16 << 20})
	l.agent = newAgent(l.noted, accounts, commands)
	server := httptest.NewUnstartedServer(nil)
	server.Config = l.server()
	server.Start()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
		commands.Close()
	})
	l.url, l.http = server.URL, server.Client()
	l.rpc = guestv1connect.NewControlClient(l.http, l.url)
	l.exec = guestv1connect.NewExecClient(l.http, l.url)
	// The SDKs speak JSON.
	l.processes = processconnect.NewProcessClient(l.http, l.url, connect.WithProtoJSON())
	l.files = filesystemconnect.NewFilesystemClient(l.http, l.url, connect.WithProtoJSON())
	return l
}

// call makes a plain request with headers given as name, value, name, value.
func (l *local) call(t *testing.T, method, target, body string, headers ...string) (int, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, l.url+target, strings.NewReader(body))
	must(t, err)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := l.http.Do(request)
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	return response.StatusCode, string(text)
}

// expect makes a request, whose answer must have a status and hold a text.
func (l *local) expect(t *testing.T, status int, text, method, target, body string, headers ...string) {
	t.Helper()
	if gotStatus, got := l.call(t, method, target, body, headers...); gotStatus != status || !strings.Contains(got, text) {
		t.Errorf("%s %s: %d %.200q; want %d with %q", method, target, gotStatus, got, status, text)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.300q, want %.300q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func wantCode(t *testing.T, what string, err error, code connect.Code) {
	t.Helper()
	if connect.CodeOf(err) != code {
		t.Errorf("%s: got %v, want %v", what, err, code)
	}
}

func save(t *testing.T, path, text string, mode os.FileMode) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), mode))
}

func load(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func shell(script string) *guestv1.Command {
	return &guestv1.Command{Argv: []string{"/bin/sh", "-c", script}}
}

// A transcript is all that one stream of Exec said.
type transcript struct {
	process        *guestv1.Process
	stdout, stderr string
	lost           uint64
	exit           *guestv1.Exit
	err            error
}

func collect(stream *connect.ServerStreamForClient[guestv1.Event], err error) transcript {
	if err != nil {
		return transcript{err: err}
	}
	defer stream.Close()
	var result transcript
	var outputs [3]strings.Builder
	for stream.Receive() {
		event := stream.Msg()
		if event.GetProcess() != nil {
			result.process = event.GetProcess()
		}
		outputs[event.GetOutput().GetStream()].Write(event.GetOutput().GetData())
		result.lost += event.GetGap().GetLength()
		result.exit = event.GetExit()
	}
	result.stdout, result.stderr, result.err = outputs[1].String(), outputs[2].String(), stream.Err()
	return result
}

func attempt(t *testing.T, exec guestv1connect.ExecClient, id string, c *guestv1.Command) transcript {
	return collect(exec.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{Id: id, Command: c, Attach: true})))
}

func run(t *testing.T, exec guestv1connect.ExecClient, c *guestv1.Command) transcript {
	t.Helper()
	result := attempt(t, exec, rand.Text(), c)
	must(t, result.err)
	return result
}

func detach(t *testing.T, exec guestv1connect.ExecClient, c *guestv1.Command) string {
	t.Helper()
	id := rand.Text()
	must(t, collect(exec.Start(t.Context(), connect.NewRequest(&guestv1.StartRequest{Id: id, Command: c}))).err)
	return id
}

func output(t *testing.T, exec guestv1connect.ExecClient, id string, offset uint64, follow bool) transcript {
	return collect(exec.Output(t.Context(), connect.NewRequest(&guestv1.OutputRequest{Id: id, Offset: offset, Follow: follow})))
}

func input(t *testing.T, exec guestv1connect.ExecClient, id, data string, closing bool) {
	t.Helper()
	_, err := exec.Input(t.Context(), connect.NewRequest(&guestv1.InputRequest{Id: id, Data: []byte(data), Close: closing}))
	must(t, err)
}

func killGroup(t *testing.T, exec guestv1connect.ExecClient, id string) {
	t.Helper()
	_, err := exec.Signal(t.Context(), connect.NewRequest(&guestv1.SignalRequest{Id: id, Signal: 9, Group: true}))
	must(t, err)
}
