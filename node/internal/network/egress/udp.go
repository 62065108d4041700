package egress

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

const (
	udpIdle     = time.Minute
	maxDatagram = 64 << 10
)

// A udpFlow is the datagrams between one port of the guest's and one remote port.
type udpFlow struct {
	*flow
	path    network.Path
	lastUse atomic.Int64 // Unix nanoseconds

	sending sync.Mutex
	remote  net.Conn // nil until it is dialled
	early   [][]byte // what came before that
	held    int      // the size of early
}

func (l *link) receiveDatagrams() {
	// Many guests never send one, and need no buffer.
	if l.diversion.Await(); l.life.Err() != nil {
		return
	}
	buffer := make([]byte, maxDatagram)
	for l.life.Err() == nil {
		n, path, err := l.diversion.Receive(buffer)
		if err != nil {
			l.backOff(err)
			continue
		}
		l.mu.Lock()
		u := l.datagrams[path]
		l.mu.Unlock()
		if u == nil {
			to := l.destination(policy.UDP, path.Remote)
			if path.Remote != network.Resolver && !l.newFlows.Allow() {
				continue
			}
			if l.isDNS(to) {
				l.answerDatagram(buffer[:n], path)
				continue
			}
			if u, err = l.openUDP(path, to); err != nil {
				l.refused(to, err.Error())
				_ = l.diversion.Prohibit(path)
				continue
			}
		}
		u.send(buffer[:n])
	}
}

func (l *link) openUDP(path network.Path, to policy.Destination) (*udpFlow, error) {
	if reason := l.policy.Load().Check(to).Refusal; reason != "" {
		return nil, refusal(reason)
	}
	// Nothing says when a UDP flow is over, so at the limit the stalest gives way.
	var stalest *udpFlow
	l.mu.Lock()
	if len(l.datagrams) >= maxUDPFlows || len(l.flows) >= l.maxFlows {
		for _, u := range l.datagrams {
			if stalest == nil || u.lastUse.Load() < stalest.lastUse.Load() {
				stalest = u
			}
		}
	}
	l.mu.Unlock()
	if stalest != nil {
		stalest.forget()
	}
	f, err := l.openFlow()
	if err != nil {
		return nil, err
	}
	u := &udpFlow{flow: f, path: path}
	u.lastUse.Store(time.Now().UnixNano())
	l.mu.Lock()
	l.datagrams[path] = u
	l.mu.Unlock()
	go u.serve(to)
	return u, nil
}

func (u *udpFlow) forget() {
	u.close()
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.datagrams[u.path] == u {
		delete(u.datagrams, u.path)
	}
}

// send drops what is over the bandwidth limit.
func (u *udpFlow) send(datagram []byte) {
	const overhead = 28 // of the IP and UDP headers, so that empty datagrams count too
	now := time.Now()
	u.lastUse.Store(now.UnixNano())
	if !u.sent.AllowN(now, len(datagram)+overhead) {
		return
	}
	u.sending.Lock()
	defer u.sending.Unlock()
	if u.remote != nil {
		u.pass(u.remote, datagram)
	} else if u.held += len(datagram) + overhead; u.held <= 2*maxDatagram {
		u.early = append(u.early, slices.Clone(datagram))
	}
}

func (u *udpFlow) pass(remote net.Conn, datagram []byte) {
	if u.fenced() == nil {
		n, _ := remote.Write(datagram)
		u.meter(n)
	}
}

func (u *udpFlow) serve(to policy.Destination) {
	defer u.forget()
	remote, err := u.dial(u.life, to)
	if err != nil {
		_ = u.diversion.Prohibit(u.path)
		return
	}
	context.AfterFunc(u.life, func() { _ = remote.Close() })
	back, err := u.diversion.SendAs(u.path.Remote)
	if err != nil {
		return
	}
	defer back.Close()

	u.sending.Lock()
	for _, datagram := range u.early {
		u.pass(remote, datagram)
	}
	u.remote, u.early = remote, nil
	u.sending.Unlock()

	buffer := make([]byte, maxDatagram)
	for {
		deadline := time.Unix(0, u.lastUse.Load()).Add(udpIdle)
		if time.Now().After(deadline) || remote.SetReadDeadline(deadline) != nil {
			return
		}
		n, err := remote.Read(buffer)
		if errors.Is(err, syscall.ECONNREFUSED) {
			_ = u.diversion.Prohibit(u.path)
			return
		}
		if now := time.Now(); err == nil && u.fenced() == nil && u.received.AllowN(now, n) {
			u.lastUse.Store(now.UnixNano())
			_, _ = back.WriteToUDPAddrPort(buffer[:n], u.path.Guest)
		}
	}
}
