package api_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func collect[T any](all iter.Seq2[T, error]) (values []T, err error) {
	for value, err := range all {
		if err != nil {
			return values, err
		}
		values = append(values, value)
	}
	return values, nil
}

// wholeOutput is the whole stream of a finished process.
var wholeOutput = []api.ProcessEvent{
	{Type: api.EventProcess, Process: &api.Process{ID: "p", NextOffset: 13, Exit: &api.Exit{Code: 3}}},
	{Type: api.EventStdout, Length: 2, Data: []byte("ab")},
	{Type: api.EventGap, Offset: 2, Length: 10},
	{Type: api.EventStderr, Offset: 12, Length: 1, Data: []byte{0xff}},
	{Type: api.EventExit, Exit: &api.Exit{Code: 3}},
}

func outputFrom(offset int64) []byte {
	var lines bytes.Buffer
	for _, e := range wholeOutput {
		if e.Length == 0 || e.Offset >= offset {
			_ = json.NewEncoder(&lines).Encode(e)
		}
	}
	return bytes.TrimSpace(lines.Bytes())
}

func TestExecStreamSurvivesACutAtEveryByte(t *testing.T) {
	var all sync.WaitGroup
	for cut := range len(outputFrom(0)) {
		var (
			requests atomic.Int32
			key      atomic.Value
		)
		c := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if sent := r.Header.Get(api.IdempotencyKeyHeader); r.Method == http.MethodPost {
				if first := key.Swap(sent); sent == "" || (first != nil && first != sent) {
					t.Errorf("cut at %d: started with key %v, then %q", cut, first, sent)
				}
			}
			offset, _ := strconv.ParseInt(r.FormValue("offset"), 10, 64)
			if requests.Add(1) > 1 {
				_, _ = w.Write(outputFrom(offset))
				return
			}
			_, _ = w.Write(outputFrom(0)[:cut])
			if write(w); cut%2 == 0 {
				panic(http.ErrAbortHandler)
			}
		})
		all.Go(func() {
			got, err := collect(c.ExecStream(t.Context(), "s", api.ExecRequest{Shell: "x"}))
			if err != nil || !reflect.DeepEqual(got, wholeOutput) {
				t.Errorf("cut at %d: %+v, %v", cut, got, err)
			}
		})
		if cut%50 == 49 {
			all.Wait()
		}
	}
	all.Wait()
}

func TestOutputThatStopsShortIsAnError(t *testing.T) {
	for lines := range len(wholeOutput) + 1 {
		c := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			for _, e := range wholeOutput[:lines] {
				write(w, e)
			}
		})
		got, err := collect(c.Output(t.Context(), "s", "p", 0, false))
		if len(got) != lines || (err == nil) != (lines == len(wholeOutput)) {
			t.Errorf("%d lines: got %d, %v", lines, len(got), err)
		}
	}
}

func TestOutputOfARunningProcessEndsWithoutExit(t *testing.T) {
	for written, whole := range map[int64]bool{2: true, 3: false} {
		c := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			write(w, api.ProcessEvent{Type: api.EventProcess, Process: &api.Process{ID: "p", NextOffset: written}}, wholeOutput[1])
		})
		if _, err := collect(c.Output(t.Context(), "s", "p", 0, false)); (err == nil) != whole {
			t.Errorf("2 of %d bytes: %v", written, err)
		}
	}
}

func TestStreamOutlivesARestart(t *testing.T) {
	var requests atomic.Int32
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch requests.Add(1) {
		case 1:
			write(w, wholeOutput[0], wholeOutput[1], api.ProcessEvent{Type: api.EventError, Error: api.Errorf(api.CodeInterrupted, "stopping")})
		case 2:
			http.Error(w, "no upstream", http.StatusBadGateway)
		default:
			offset, _ := strconv.ParseInt(r.FormValue("offset"), 10, 64)
			_, _ = w.Write(outputFrom(offset))
		}
	})
	server := httptest.NewServer(handler)
	defer server.Close()
	var dials atomic.Int32
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		if n := dials.Add(1); n == 2 || n == 3 {
			return nil, errors.New("connection refused")
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	c, _ := api.NewClient(server.URL, "key", api.WithHTTPClient(&http.Client{Transport: transport}))
	if got, err := collect(c.Output(t.Context(), "s", "p", 0, true)); err != nil || !reflect.DeepEqual(got, wholeOutput) {
		t.Fatalf("%+v, %v", got, err)
	}
}

func TestReattachingIsBounded(t *testing.T) {
	c := serve(t, func(w http.ResponseWriter, _ *http.Request) { write(w, wholeOutput[0]) }, api.WithReattachTimeout(50*time.Millisecond))
	if got, err := collect(c.ExecStream(t.Context(), "s", api.ExecRequest{})); len(got) != 1 || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatal(got, err)
	}
}

func TestOtherErrorEventsEndTheStream(t *testing.T) {
	var requests atomic.Int32
	c := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		write(w, wholeOutput[0], api.ProcessEvent{Type: api.EventError, Error: api.Errorf(api.CodeSandboxPaused, "paused")})
	})
	_, err := collect(c.ExecStream(t.Context(), "s", api.ExecRequest{}))
	if api.CodeOf(err) != api.CodeSandboxPaused || requests.Load() != 1 {
		t.Fatalf("%v after %d requests", err, requests.Load())
	}
}

func TestLeavingTheLoopHangsUp(t *testing.T) {
	gone := make(chan struct{})
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		write(w, wholeOutput[0])
		<-r.Context().Done()
		close(gone)
	})
	for range c.Output(t.Context(), "s", "p", 0, true) {
		break
	}
	<-gone
}

func TestEventsGoOnFromTheirCursor(t *testing.T) {
	var streams atomic.Int32
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/sandboxes" {
			write(w, api.SandboxList{Cursor: "10"})
			return
		}
		after, _ := strconv.Atoi(r.FormValue("cursor"))
		next := api.Event{Cursor: strconv.Itoa(after + 1)}
		switch streams.Add(1) {
		case 1: // before any event
			write(w)
			panic(http.ErrAbortHandler)
		case 2:
			write(w, next, api.Event{Error: api.Errorf(api.CodeInterrupted, "stopping")})
		case 3:
			write(w, next)
		default:
			refuse(w, api.CodeCursorExpired)
		}
	})
	got, err := collect(c.Events(t.Context(), "", true))
	if len(got) != 2 || fmt.Sprint(got[0].Cursor, got[1].Cursor) != "1112" || api.CodeOf(err) != api.CodeCursorExpired {
		t.Fatal(got, err)
	}
}
