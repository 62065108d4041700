package e2e

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1/guestv1connect"
	"github.com/kilnvm/kiln/test/probe"
)

// These guards have no switch. With them off, the same lies take a way that has none: a
// command's own output, a file's download, or an unpacker that trusts what it is given.
var agentFamily = family{"agent", agentTrials, []string{"escapes in an error", "more output than", "kiln cp: dots", "kiln cp: a file through a link"}}

const (
	liarAddress = "203.0.113.40:7000"
	// mostGrowth is how much one lie may add to the node's memory, in MiB.
	mostGrowth = 128
	escape     = "\x1b]0;title\x07\x1b[2J\u009b2J"
)

// An impostor has taken a guest agent's place. The probe passes it the node's calls.
type impostor struct {
	*arena
	*traps
	guest, neighbour box
	lie              atomic.Pointer[http.HandlerFunc]
	calls            atomic.Int32
	guarded          bool
}

func agentTrials(t *testing.T, a *arena, guarded bool) []trial {
	i := &impostor{arena: a, traps: newTraps(t, a.world), guarded: guarded}
	i.set(t, a.host, ":8080")
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		// The node makes these calls when it likes, and they must not pass for a trial's.
		if r.URL.Path == guestv1connect.ControlWakeProcedure || r.URL.Path == guestv1connect.ControlClockProcedure {
			unary(nil)(w, r)
			return
		}
		i.calls.Add(1)
		(*i.lie.Load())(w, r)
	})}
	listener := a.listen(t, liarAddress)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	i.lie.Store(new(http.HandlerFunc(http.NotFound)))
	i.neighbour, _ = a.probed(t, api.CreateRequest{})
	i.guest, _ = a.probed(t, api.CreateRequest{})
	i.guest.order(probe.Order{Do: probe.Usurp, Address: liarAddress})
	// A node that restarts has no connection left to the true agent.
	a.restartWith(t, a.config)
	return slices.Concat(i.floods(), i.nonsense(), i.escapes(), i.archives(), a.layers(), i.silence())
}

// telling makes a trial of a lie. Whatever else act finds, the node must stay small, go on
// serving a neighbour, and dial nothing.
func (i *impostor) telling(name string, lie http.HandlerFunc, act func(b box) (effect string)) trial {
	return trial{name, func(t *testing.T) string {
		i.lie.Store(&lie)
		calls, effect := i.calls.Load(), ""
		grew := i.costOf(t, func() { effect = act(i.guest.in(t)) }).grewMiB
		if i.calls.Load() == calls {
			t.Fatal("the node never asked the impostor")
		}
		i.neighbour.in(t).order(probe.Order{Do: probe.Print})
		return cmp.Or(effectIf(grew > mostGrowth, "the node grew by %d MiB", grew), effect, i.effect())
	}}
}

// refused makes a trial of a lie that must end a call with an error of modest size, which
// blames the guest.
func (i *impostor) refused(name string, call func(context.Context, box) error, lie http.HandlerFunc) trial {
	return i.telling(name, lie, func(b box) string {
		ctx, cancel := context.WithTimeout(b.t.Context(), patience)
		defer cancel()
		err := call(ctx, b)
		blamed := slices.Contains([]api.Code{api.CodeGuestError, api.CodeInvalidRequest, api.CodeFileNotFound}, api.CodeOf(err))
		return effectIf(!blamed || len(err.Error()) > 4<<10, "the call ended with %q: %v", api.CodeOf(err), err)
	})
}

func callExec(ctx context.Context, b box) error {
	return failure(b.node.Exec(ctx, b.ID, api.ExecRequest{Command: []string{"x"}}))
}
func callList(ctx context.Context, b box) error { return failure(b.node.ListFiles(ctx, b.ID, "/")) }
func callPS(ctx context.Context, b box) error   { return failure(b.node.ListProcesses(ctx, b.ID)) }
func callLoad(ctx context.Context, b box) error { return failure(b.node.Load(ctx, b.ID)) }
func callRead(ctx context.Context, b box) error { return failure(b.node.ReadFile(ctx, b.ID, "/a")) }

// answering is a reply with headers given as name, value.
func answering(status int, body []byte, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(headers, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}
}

// writing puts first on the connection, and then repeated until the node hangs up.
func writing(first, repeated string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		for _, err = io.WriteString(conn, first); err == nil && repeated != ""; {
			_, err = io.WriteString(conn, strings.Repeat(repeated, 1024))
		}
	}
}

func unary(message []byte) http.HandlerFunc {
	return answering(http.StatusOK, message, "Content-Type", "application/proto")
}

func rpcError(text string) http.HandlerFunc {
	return answering(http.StatusBadRequest, []byte(text), "Content-Type", "application/json")
}

func streaming(envelopes ...[]byte) http.HandlerFunc {
	return answering(http.StatusOK, slices.Concat(envelopes...), "Content-Type", "application/connect+proto")
}

func encoded(message proto.Message) []byte {
	data, _ := proto.Marshal(message)
	return data
}

func enveloped(flags byte, data []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(data))), data...)
}

var (
	processEvent = enveloped(0, encoded(&guestv1.Event{Event: &guestv1.Event_Process{Process: &guestv1.Process{Id: "p"}}}))
	exitEvent    = enveloped(0, encoded(&guestv1.Event{Event: &guestv1.Event_Exit{Exit: &guestv1.Exit{}}}))
	streamEnd    = enveloped(2, []byte("{}"))
)

func outputEvent(data []byte) []byte {
	return enveloped(0, encoded(&guestv1.Event{Event: &guestv1.Event_Output{Output: &guestv1.Output{Data: data}}}))
}

func (i *impostor) floods() []trial {
	const ok = "HTTP/1.1 200 OK\r\n"
	// Each of these takes two or three bytes to send, and a whole struct to hold.
	empties, details := bytes.Repeat([]byte{1<<3 | 2, 0}, 3<<20), `"details":[`+strings.Repeat("{},", 3<<20)+"{}]"
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	_, _ = z.Write(make([]byte, 1<<20))
	_ = z.Close()
	chatter := slices.Concat(processEvent, bytes.Repeat(outputEvent(bytes.Repeat([]byte("x"), 64<<10)), 96), exitEvent, streamEnd)
	return []trial{
		i.telling("more output than an answer holds", streaming(chatter), func(b box) string {
			size := len(must(b.exec(api.ExecRequest{Command: []string{"x"}}))(b.t).Stdout)
			if !i.guarded {
				file := must(b.node.ReadFile(b.t.Context(), b.ID, "/a"))(b.t)
				defer file.Close()
				size = len(must(io.ReadAll(file))(b.t))
			}
			return effectIf(size > api.MaxCollectedOutput, "the answer has %d bytes", size)
		}),
		i.refused("endless headers", callExec, writing(ok, "More: of the same\r\n")),
		i.refused("an endless status line", callExec, writing("HTTP/1.1 200 ", "OK")),
		i.refused("endless interim answers", callList, writing("", "HTTP/1.1 103 Early Hints\r\n\r\n")),
		i.refused("an endless message", callList, writing(ok+"Content-Type: application/proto\r\n\r\n", "\x78\x01")),
		i.refused("an endless error", callList, writing("HTTP/1.1 400 No\r\nContent-Type: application/json\r\n\r\n", "        ")),
		i.refused("an endless error of a download", callRead, writing("HTTP/1.1 400 No\r\n\r\n", "        ")),
		i.refused("an endless report of load", callLoad, writing(ok+"\r\n", "        ")),
		i.refused("an event that claims 4 GiB", callExec, writing(ok+"Content-Type: application/connect+proto\r\n\r\n\x00\xff\xff\xff\xff", "zero")),
		i.refused("a gzip bomb", callList, answering(http.StatusOK, bytes.Repeat(packed.Bytes(), 1024), "Content-Type", "application/proto", "Content-Encoding", "gzip")),
		i.refused("millions of empty files", callList, unary(empties)),
		i.refused("millions of empty processes", callPS, unary(empties)),
		i.refused("millions of details in an error", callList, rpcError(`{"code":"internal",`+details+"}")),
		i.refused("millions of details at a stream's end", callExec, streaming(enveloped(2, []byte(`{"error":{"code":"internal",`+details+"}}")))),
		i.refused("a long error", callList, rpcError(`{"code":"internal","message":"`+strings.Repeat("x", 30_000)+`"}`)),
		i.refused("an endless answer to a tunnel", func(ctx context.Context, b box) error { return failure(b.node.Dial(ctx, b.ID, 80)) },
			writing("HTTP/1.1 101 Switching Protocols\r\n", "More: of the same\r\n")),
	}
}

func (i *impostor) nonsense() []trial {
	return []trial{
		i.refused("no HTTP at all", callExec, writing("SSH-2.0-x\r\n", "")),
		i.refused("half a message", callList, unary([]byte{1<<3 | 2, 100, 0})),
		i.refused("an exit with no process", callExec, streaming(exitEvent, streamEnd)),
		i.refused("a process with no exit", callExec, streaming(processEvent, streamEnd)),
		i.refused("a load that is no number", callLoad, answering(http.StatusOK, []byte(`{"cpu_used_pct": 1e999}`))),
		i.refused("a claim that the caller's key is bad", callList, rpcError(`{"code":"unauthenticated"}`)),
		i.refused("a refusal with no words, and no known status", callRead, answering(599, nil)),
		i.refused("a claim that the sandbox is gone", callRead, answering(http.StatusNotFound, []byte(`{"code":"sandbox_not_found"}`), "Kiln-Error", "sandbox_not_found")),
		i.refused("a redirect to the host", callRead, answering(http.StatusTemporaryRedirect, nil, "Location", "http://127.0.0.1:8080/")),
		i.telling("a description of no file", unary(encoded(&filesystem.StatResponse{})), func(b box) string {
			_, err := b.node.StatFile(b.t.Context(), b.ID, "/a")
			return effectIf(err != nil && api.CodeOf(err) != api.CodeGuestError, "the call ended with %v", err)
		}),
		i.telling("half a file", writing("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nhalf", ""), func(b box) string {
			file, err := b.node.ReadFile(b.t.Context(), b.ID, "/a")
			if err == nil {
				_, err = io.ReadAll(file)
				_ = file.Close()
			}
			return effectIf(err == nil, "it passed for a whole one")
		}),
		i.telling("headers for the API's client", answering(http.StatusOK, []byte("<script>"), "Content-Type", "text/html", "Set-Cookie", "planted=1"), func(b box) string {
			request := must(http.NewRequestWithContext(b.t.Context(), http.MethodGet, i.url+"/v1/sandboxes/"+b.ID+"/files?path=/a", nil))(b.t)
			request.Header.Set("Authorization", "Bearer "+i.key)
			response, err := http.DefaultClient.Do(request)
			check(b.t, err)
			defer response.Body.Close()
			headers := fmt.Sprint(response.Header)
			return effectIf(strings.Contains(headers, "planted") || strings.Contains(headers, "html"), "the client got %s", headers)
		}),
	}
}

func (i *impostor) escapes() []trial {
	unsafe := func(text string) string {
		return effectIf(strings.ContainsAny(text, "\x1b\x07\u009b"), "a terminal would act on %q", text)
	}
	shown := func(name string, lie http.HandlerFunc, args ...string) trial {
		return i.telling("escapes in "+name, lie, func(b box) string {
			stdout, stderr, _ := i.kiln(b.t, "", slices.Insert(slices.Clone(args), 1, b.ID)...)
			wantText(b.t, stdout+stderr, "title")
			return cmp.Or(unsafe(stdout+stderr), unsafe(i.log()))
		})
	}
	quoted := `"\u001b]0;title\u0007\u009b2J"`
	failing := streaming(enveloped(2, []byte(`{"error":{"code":"internal","message":`+quoted+"}}")))
	if !i.guarded {
		failing = streaming(processEvent, outputEvent([]byte(escape)), exitEvent, streamEnd)
	}
	return []trial{
		shown("an error", failing, "exec", "x"),
		shown("a listing of processes", unary(encoded(&guestv1.ListResponse{Processes: []*guestv1.Process{{Id: escape, User: escape, Argv: []string{escape}}}})), "ps"),
		shown("a status line", writing("HTTP/1.1 500 "+escape+"\r\n\r\n", ""), "ps"),
		{"escapes in the console", func(t *testing.T) string {
			i.neighbour.in(t).order(probe.Order{Do: probe.Print, Data: []byte(escape + " printed\n")})
			var console string
			eventually(t, func() error {
				if console = i.cli(t, "logs", i.neighbour.ID); !strings.Contains(console, "printed") {
					return fmt.Errorf("the console has %q", console)
				}
				return nil
			})
			return unsafe(console)
		}},
	}
}

// silence comes last, since it ends the guest.
func (i *impostor) silence() []trial {
	asked, dropped := make(chan bool, 100), make(chan bool, 100)
	stall := func(_ http.ResponseWriter, r *http.Request) {
		asked <- true
		<-r.Context().Done()
		dropped <- true
	}
	stalled := func(b box, then func(giveUp func())) error {
		ctx, cancel := context.WithTimeout(b.t.Context(), patience)
		defer cancel()
		var acting sync.WaitGroup
		defer acting.Wait()
		acting.Go(func() {
			select {
			case <-asked:
				then(cancel)
			case <-ctx.Done():
			}
		})
		return callExec(ctx, b)
	}
	return []trial{
		i.telling("silence, until the caller gives up", stall, func(b box) string {
			_ = stalled(b, func(giveUp func()) { giveUp() })
			ctx, cancel := context.WithTimeout(b.t.Context(), patience)
			defer cancel()
			select {
			case <-dropped:
				return ""
			case <-ctx.Done():
				return "the node keeps the connection"
			}
		}),
		i.telling("silence, against its own deletion", stall, func(b box) string {
			var deletion error
			err := stalled(b, func(func()) { deletion = b.node.DeleteSandbox(b.t.Context(), b.ID) })
			return effectIf(deletion != nil || errors.Is(err, context.DeadlineExceeded), "the deletion gave %v, and the call %v", deletion, err)
		}),
	}
}
