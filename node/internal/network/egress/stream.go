package egress

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/node/internal/network/egress/inspect"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

const (
	// dialAfter is how long the node waits for a web client to name its site, so as not
	// to dial in vain. On other ports it dials at once, as the server may speak first.
	dialAfter = 250 * time.Millisecond
	// refuseAfter is how long it waits for a name that could admit a connection, or to
	// learn in which protocol to refuse.
	refuseAfter = 3 * time.Second
)

// A serverConn is an *upstream.TCPConn, or TLS on one to a sandbox's own proxy.
type serverConn interface {
	net.Conn
	CloseWrite() error
}

// A stream is one TCP connection of a guest's.
type stream struct {
	*flow
	conn *net.TCPConn // to the guest
	to   policy.Destination

	opening *inspect.Opening // nil until the guest has spoken
	passed  int              // how much of the opening the server has

	server   serverConn    // nil until it is dialled
	asked    bool          // it has been sent something
	answered chan struct{} // closed when the server has spoken, or never will
	switched bool          // its first words were HTTP's 101
	drained  chan struct{} // closed when nothing more is copied to the guest
	leaving  atomic.Bool   // the server's end is not to be the guest's
}

func (s *stream) serve() {
	defer s.close()
	stop := context.AfterFunc(s.life, func() { reset(s.conn) })
	if err := s.run(); err == nil || s.explain(err) {
		stop()
		_ = s.conn.Close()
	}
}

func (s *stream) run() error {
	if s.isDNS(s.to) {
		s.answerStream(s.life, s.conn)
		return nil
	}
	spoken := make(chan *inspect.Opening, 1)
	go func(port uint16) { spoken <- inspect.Open(s.conn, port) }(s.to.Port)
	admitted := s.policy.Load().Check(s.to).Refusal == ""
	if web := s.to.Port == 80 || s.to.Port == 443; web || standIns.Contains(s.to.Addr) {
		patience := dialAfter
		if !admitted {
			patience = refuseAfter
		}
		select {
		case s.opening = <-spoken:
		case <-time.After(patience):
		}
	}
	if s.opening == nil {
		if err := s.connect(); err != nil {
			return err
		}
		s.opening = <-spoken
	} else if !admitted {
		s.redirect()
	}

	for {
		s.to.GuestName = cmp.Or(policy.CleanName(s.opening.Name), s.to.GuestName)
		if to, ok := s.intercepted(); ok {
			return s.intercept(to)
		}
		if err := s.checkOpening(); err != nil {
			s.refused(s.to, err.Error())
			return err
		}
		if err := s.connect(); err != nil {
			return err
		}
		if s.opening.Kind != inspect.Undecided || !s.guarded {
			return s.relay()
		}
		if _, err := s.toServer().Write(s.opening.Head); err != nil {
			return err
		}
		s.passed = len(s.opening.Head)
		s.opening.More()
	}
}

// requestedDestination is the destination that the guest's opening asks for, if the policy
// admits it.
func (s *stream) requestedDestination() (policy.Destination, bool) {
	to := policy.Destination{Protocol: policy.TCP, Name: policy.CleanName(s.opening.Name), Port: s.to.Port}
	return to, to.Name != "" && s.policy.Load().Check(to).Refusal == ""
}

// redirect turns a connection to a refused address into one to the name that it
// presents, if a domain rule admits that. The guest may have the address from before
// the policy or from its hosts file; it is never dialled.
func (s *stream) redirect() {
	to, ok := s.requestedDestination()
	if ok && s.to.Name == "" && (s.policy.Load().Check(to).ByName || s.to.Addr == standIn(to.Name)) {
		s.to = to
	}
}

// checkOpening checks the guest's opening against the destination.
func (s *stream) checkOpening() error {
	kind, name := s.opening.Kind, policy.CleanName(s.opening.Name)
	if err := s.admit(s.to); err != nil {
		return err
	}
	s.mu.Lock()
	s.sealed = kind == inspect.TLS
	s.mu.Unlock()
	switch strict := s.policy.Load().Strict; {
	case !s.guarded:
		return nil
	case kind == inspect.Garbled:
		return refusal("the node cannot tell which site the connection is for")
	case s.opening.Name != "" && name != s.to.Name:
		return refusal(fmt.Sprintf("%.100q was asked for on a connection to %s", s.opening.Name, s.to.Name))
	case kind == inspect.TLS && strict:
		return refusal("strict mode cannot end this TLS connection")
	case kind == inspect.TLS && name == "" && s.to.Port == 443:
		return refusal("HTTPS under a domain rule must name its server")
	case kind == inspect.Opaque && strict && len(s.opening.Head) > 0 && (s.to.Port == 80 || s.to.Port == 443):
		return refusal("strict mode lets only HTTP and TLS through to ports 80 and 443")
	}
	return nil
}

// connect dials the server, unless that is done, and starts to copy from it.
func (s *stream) connect() error {
	if s.server != nil {
		return nil
	}
	conn, err := s.dial(s.life, s.to)
	if err != nil {
		return err
	}
	s.server, s.answered, s.drained = conn.(serverConn), make(chan struct{}), make(chan struct{})
	context.AfterFunc(s.life, func() { _ = s.hangUpOn(conn) })
	go func() {
		defer close(s.drained)
		switch err := s.copyToGuest(); {
		case s.leaving.Load():
		case err == nil:
			_ = s.conn.CloseWrite()
		default:
			s.end()
		}
	}()
	return nil
}

func (s *stream) copyToGuest() error {
	first := make([]byte, 512)
	n, err := s.server.Read(first)
	s.switched = bytes.HasPrefix(first[:n], []byte("HTTP/1.1 101"))
	close(s.answered)
	if errors.Is(err, io.EOF) {
		return nil
	}
	if err == nil {
		err = s.paceReceived(n)
	}
	if err == nil {
		_, err = s.conn.Write(first[:n])
	}
	if err != nil {
		return err
	}
	return carry(s.conn, s.server, s.received, s.paceReceived)
}

// hangUp leaves the server, and keeps the guest's side open. A server that was sent
// something has a while to finish its answers. Any other is no longer heard, since it may
// reply to the hang-up itself, as OpenSSL does with an alert.
func (s *stream) hangUp() {
	if s.server == nil {
		return
	}
	s.leaving.Store(true)
	if s.asked {
		_ = s.server.SetReadDeadline(time.Now().Add(refuseAfter))
		_ = s.server.CloseWrite()
	} else {
		_ = s.server.SetReadDeadline(time.Now())
	}
	<-s.drained
	_ = s.server.Close()
}

// relay copies to the server until both sides have ended.
func (s *stream) relay() (err error) {
	all := io.MultiReader(bytes.NewReader(s.opening.Head), s.conn)
	switch kind := s.opening.Kind; {
	case s.guarded && kind == inspect.HTTP:
		err = inspect.CopyHTTP(s.toServer(), all, s.to.Name, func() bool {
			<-s.answered
			return s.switched
		})
	case s.guarded && kind == inspect.H2C:
		err = inspect.CopyH2C(s.toServer(), all, s.to.Name)
	default:
		if _, err = s.toServer().Write(s.opening.Head); err == nil {
			s.opening = &inspect.Opening{}
			err = carry(s.server, s.conn, s.sent, s.paceSent)
		}
	}
	if reason, ok := errors.AsType[inspect.Refusal](err); ok {
		s.refused(s.to, string(reason))
		return refusal(reason)
	}
	if err != nil {
		// A server may answer and close before it has read all, and its answer is
		// still on the way to the guest.
		select {
		case <-s.drained:
		case <-time.After(time.Second):
		}
		s.opening = nil
		return err
	}
	_ = s.server.CloseWrite()
	<-s.drained
	return nil
}

// toServer takes what the guest sent from its very start, and skips what has been passed.
func (s *stream) toServer() io.Writer { return &serverWriter{s, s.passed} }

type serverWriter struct {
	*stream
	skip int
}

func (w *serverWriter) Write(p []byte) (int, error) {
	skipped := min(w.skip, len(p))
	w.skip -= skipped
	if err := w.paceSent(len(p) - skipped); err != nil {
		return 0, err
	}
	n, err := w.server.Write(p[skipped:])
	w.asked = w.asked || n > 0
	return skipped + n, err
}

// explain tells the guest why its connection ends, if its protocol has a way to.
func (s *stream) explain(err error) bool {
	if s.opening == nil || s.life.Err() != nil {
		return false
	}
	const accessDenied = "\x15\x03\x03\x00\x02\x02\x31" // a fatal TLS alert
	var message string
	switch status, text := http.StatusBadGateway, "kiln: "+err.Error()+"\n"; {
	case s.opening.Kind == inspect.TLS && isRefusal(err):
		message = accessDenied
	case s.opening.Kind == inspect.HTTP:
		if isRefusal(err) {
			status = http.StatusForbidden
		}
		message = fmt.Sprintf("HTTP/1.1 %d %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
			status, http.StatusText(status), len(text), text)
	default:
		return false
	}
	_ = s.conn.SetDeadline(time.Now().Add(2 * refuseAfter))
	s.hangUp()
	if _, err = io.WriteString(s.conn, message); err == nil {
		// Closing with bytes unread would reset the connection, and lose the message.
		_ = s.conn.CloseWrite()
		_, _ = io.CopyN(io.Discard, s.conn, 1<<20)
	}
	return err == nil
}
