package attach

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/kilnvm/kiln/api"
)

// remote is a node with one process, whose events the test supplies.
type remote struct {
	*api.Client
	events  chan api.ProcessEvent
	signals chan api.SignalRequest
}

func newRemote(t *testing.T, input http.HandlerFunc) *remote {
	r := &remote{events: make(chan api.ProcessEvent, 8), signals: make(chan api.SignalRequest, 8)}
	r.events <- api.ProcessEvent{Type: api.EventProcess, Process: &api.Process{ID: "p"}}
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/sandboxes/s/exec/stream", func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		for {
			select {
			case <-req.Context().Done():
				return
			case event := <-r.events:
				_ = json.NewEncoder(w).Encode(event)
				w.(http.Flusher).Flush()
			}
		}
	})
	mux.HandleFunc("/v1/sandboxes/s/processes/p/signal", func(_ http.ResponseWriter, req *http.Request) {
		var signal api.SignalRequest
		_ = json.NewDecoder(req.Body).Decode(&signal)
		r.signals <- signal
	})
	if input != nil {
		mux.HandleFunc("/v1/sandboxes/s/processes/p/input", input)
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	r.Client, _ = api.NewClient(server.URL, "key")
	return r
}

func (r *remote) exit(exit api.Exit) { r.events <- api.ProcessEvent{Type: api.EventExit, Exit: &exit} }

func (r *remote) wantKilled(t *testing.T) {
	t.Helper()
	if len(r.signals) != 1 || <-r.signals != (api.SignalRequest{Signal: "9", Group: true}) {
		t.Error("the command was not killed")
	}
}

func TestStatusesAndNotes(t *testing.T) {
	for _, test := range []struct {
		exit   api.Exit
		status int
		note   string
	}{
		{api.Exit{Code: 3}, 3, "7 bytes of output"},
		{api.Exit{Code: 137, TimedOut: true}, 124, "timed out"},
		{api.Exit{Code: 137, OutOfMemory: true}, 137, "out of memory"},
		{api.Exit{Code: 256}, 125, ""},
	} {
		r := newRemote(t, nil)
		r.events <- api.ProcessEvent{Type: api.EventGap, Length: 7}
		r.events <- api.ProcessEvent{Type: api.EventStdout, Offset: 7, Data: []byte("out")}
		r.exit(test.exit)
		var out, notes strings.Builder
		status, err := Run(t.Context(), r.Client, "s", api.ExecRequest{}, Streams{Out: &out, Err: &notes})
		if err != nil || status != test.status || out.String() != "out" || !strings.Contains(notes.String(), test.note) {
			t.Errorf("%+v: status %d, %q, %q, %v", test.exit, status, out.String(), notes.String(), err)
		}
	}
}

func TestInputArrivesWholeAndThenEnds(t *testing.T) {
	sent := bytes.Repeat([]byte("0123456789\x00"), 400_000)
	var (
		got bytes.Buffer
		r   *remote
	)
	r = newRemote(t, func(_ http.ResponseWriter, req *http.Request) {
		_, _ = got.ReadFrom(req.Body)
		if req.FormValue("close") == "true" {
			if !bytes.Equal(got.Bytes(), sent) {
				t.Errorf("got %d bytes of %d, or other ones", got.Len(), len(sent))
			}
			r.exit(api.Exit{})
		}
	})
	if _, err := Run(t.Context(), r.Client, "s", api.ExecRequest{Stdin: true}, Streams{In: bytes.NewReader(sent)}); err != nil {
		t.Fatal(err)
	}
}

func TestCommandNeverGoesOnWithPartOfItsInput(t *testing.T) {
	for name, in := range map[string]io.Reader{
		"lost on the way": strings.NewReader("x"),
		"unreadable":      iotest.ErrReader(syscall.EIO),
	} {
		r := newRemote(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
		if _, err := Run(t.Context(), r.Client, "s", api.ExecRequest{Stdin: true}, Streams{In: in}); err == nil {
			t.Errorf("%s: no error", name)
		}
		r.wantKilled(t)
	}
}

func TestClosedOutputKillsTheCommand(t *testing.T) {
	reader, out, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	reader.Close()
	defer out.Close()
	r := newRemote(t, nil)
	r.events <- api.ProcessEvent{Type: api.EventStdout, Data: []byte("y\n")}
	if status, err := Run(t.Context(), r.Client, "s", api.ExecRequest{}, Streams{Out: out}); status != 141 || err != nil {
		t.Fatal(status, err)
	}
	r.wantKilled(t)
}

func TestInterruptIsForwardedAndThenEnforced(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	r := newRemote(t, func(http.ResponseWriter, *http.Request) { cancel(Interrupt{syscall.SIGINT}) })
	_, err := Run(ctx, r.Client, "s", api.ExecRequest{Stdin: true}, Streams{In: strings.NewReader("")})
	if !errors.Is(err, Interrupt{syscall.SIGINT}) {
		t.Fatal(err)
	}
	if first := <-r.signals; first.Signal != "2" {
		t.Errorf("first sent %+v", first)
	}
	r.wantKilled(t)
}

func TestAdded(t *testing.T) {
	for _, test := range [][3]string{{"", "ab", "ab"}, {"ab", "ab", ""}, {"ab", "abab", "ab"}, {"abc", "bcd", "d"}, {"ab", "xy", "xy"}} {
		if got := added(test[0], test[1]); got != test[2] {
			t.Errorf("%q: %q", test, got)
		}
	}
}
