package microvm

import (
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
)

func TestNothingPassesAShutFence(t *testing.T) {
	errShut := errors.New("shut")
	var shut atomic.Bool
	// fenced returns an agent that answers with head, and then says what it is given.
	fenced := func(head string) (*Agent, chan<- string) {
		shut.Store(false)
		words := make(chan string, 1)
		t.Cleanup(func() { close(words) })
		agent := scriptedAgent(t, head, func(conn net.Conn) {
			go func() { _, _ = io.Copy(io.Discard, conn) }()
			for word := range words {
				_, _ = io.WriteString(conn, word)
			}
		})
		agent.SetFence(func() error {
			if shut.Load() {
				return errShut
			}
			return nil
		})
		return agent, words
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	wantShut := func(what string, n int, err error) {
		t.Helper()
		if n != 0 || !errors.Is(err, errShut) {
			t.Errorf("%s: got %d bytes and %v", what, n, err)
		}
	}
	call := func(agent *Agent, body io.Reader) error {
		response, err := agent.Request(t.Context(), http.MethodPost, "/", nil, body)
		if err == nil {
			_ = response.Body.Close()
		}
		return err
	}

	agent, words := fenced("HTTP/1.1 200 OK\r\n\r\n")
	response, err := agent.Request(t.Context(), http.MethodGet, "/", nil, nil)
	must(err)
	defer response.Body.Close()
	shut.Store(true)
	words <- "leak"
	n, err := response.Body.Read(make([]byte, 8))
	wantShut("the answer to a call under way", n, err)
	wantShut("a new call", 0, call(agent, nil))

	agent, _ = fenced("")
	body, feed := io.Pipe()
	go func() {
		_, _ = io.WriteString(feed, "before")
		shut.Store(true)
		_, _ = io.WriteString(feed, "leak")
	}()
	wantShut("the body of a call under way", 0, call(agent, body))

	agent, words = fenced("HTTP/1.1 101 Switching Protocols\r\n\r\n")
	conn, err := agent.Ports.Dial(t.Context(), 80)
	must(err)
	shut.Store(true)
	words <- "leak"
	n, err = conn.Read(make([]byte, 8))
	wantShut("a read from a port", n, err)
	n, err = io.WriteString(conn, "leak")
	wantShut("a write to a port", n, err)
	_, err = agent.Ports.Dial(t.Context(), 80)
	wantShut("a new connection", 0, err)
}
