package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Hold keeps the packets that the node sends to a guest in a queue of the kernel's. To TCP they are
// merely slow, so none is lost, and none waits for a second try.
type Hold struct {
	queue   *netlink.Conn
	arrived func()
	reading sync.WaitGroup
}

const (
	// No hold keeps what is sent to the agent from these ports, which the kernel does not hand out.
	firstPassing, passingPorts = 16384, 16384
	// maxHeld bounds the queue. Each socket's own buffer bounds its part of that.
	maxHeld = 1024
)

// From linux/netfilter/nfnetlink_queue.h.
const (
	queueConfig, queueVerdicts                    = 2, 3 // messages
	configCommand, configParameters, configLength = 1, 2, 3
	configMask, configFlags, verdictHeader        = 4, 5, 2
	commandBind, copyOnlyMetadata, verdictAccept  = 1, 1, 1
	flagFailOpen, flagWholeSegments               = 1, 4
)

// Hold begins one, and calls arrived for each packet. A namespace has one at a time.
func (ns *Namespace) Hold(arrived func()) (*Hold, error) {
	h := &Hold{arrived: arrived}
	err := ns.Do(func() (err error) {
		if !ns.queued.Load() {
			if err := installQueue(); err != nil {
				return err
			}
			ns.queued.Store(true)
		}
		h.queue, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	})
	if err == nil {
		if err = h.bind(); err != nil {
			_ = h.queue.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("hold the guest's packets, for which the host's kernel needs nft_compat, xt_NFQUEUE and nfnetlink_queue: %w", err)
	}
	h.reading.Go(h.read)
	return h, nil
}

func (h *Hold) bind() error {
	bind := message(queueConfig, append(length(maxHeld, 0),
		netlink.Attribute{Type: configCommand, Data: []byte{commandBind, 0, 0, 0}},
		netlink.Attribute{Type: configParameters, Data: []byte{0, 0, 0, 0, copyOnlyMetadata}})...)
	bind.Header.Flags |= netlink.Acknowledge
	for err := h.send(bind); ; h.arrived() { // a packet may come before the answer
		var answers []netlink.Message
		if err == nil {
			answers, err = h.queue.Receive()
		}
		if err != nil || len(answers) > 0 && answers[0].Header.Type == netlink.Error {
			return err
		}
	}
}

// read keeps the socket empty, since the kernel drops a packet of which it cannot tell.
func (h *Hold) read() {
	if raw, err := h.queue.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			for {
				if _, err := unix.Read(int(fd), make([]byte, 1)); errors.Is(err, unix.EAGAIN) {
					return false
				}
				h.arrived()
			}
		})
	}
}

// Release sends the packets on, and ends the hold.
func (h *Hold) Release() error {
	// The ids count up from one, and are compared as on a circle.
	all := message(queueVerdicts, netlink.Attribute{Type: verdictHeader, Data: binary.BigEndian.AppendUint64(nil, verdictAccept<<32|math.MaxInt32)})
	// The queue is then made to let all pass, since to close it drops what it has.
	return errors.Join(h.send(all, message(queueConfig, length(0, flagFailOpen)...), all), h.Close())
}

// Close drops the packets, and ends the hold.
func (h *Hold) Close() error {
	defer h.reading.Wait()
	return h.queue.Close()
}

func (h *Hold) send(messages ...netlink.Message) error {
	_, err := h.queue.SendMessages(messages)
	return err
}

func length(packets uint32, flags byte) []netlink.Attribute {
	return []netlink.Attribute{
		{Type: configLength, Data: binary.BigEndian.AppendUint32(nil, packets)},
		{Type: configMask, Data: []byte{0, 0, 0, flagFailOpen | flagWholeSegments}},
		{Type: configFlags, Data: []byte{0, 0, 0, flags | flagWholeSegments}},
	}
}

// message is about queue 0.
func message(kind netlink.HeaderType, attributes ...netlink.Attribute) netlink.Message {
	data, _ := netlink.MarshalAttributes(attributes) // which fails only for what is too long
	return netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_QUEUE<<8 | kind, Flags: netlink.Request},
		Data:   append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, 0}, data...),
	}
}

// installQueue has these applied to all that the namespace sends. They do nothing while no hold listens.
//
//	oifname control0  th sport PASSING  accept
//	oif != lo         queue flags bypass to 0
//
// The last is in the form that iptables gives it, which more kernels have than that of nftables.
func installQueue() error {
	return replaceChain(&nftables.Chain{Name: "hold", Hooknum: nftables.ChainHookOutput}, func(add func(...expr.Any)) {
		port := func(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }
		add(&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte(ControlTap + "\x00")},
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 2},
			&expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: port(firstPassing), ToData: port(firstPassing + passingPorts - 1)},
			&expr.Verdict{Kind: expr.VerdictAccept})
		var target xt.Unknown // a struct xt_NFQ_info_v3: the first queue, their number, the flag and padding
		for _, word := range []uint16{0, 1, 1, 0} {
			target = binary.NativeEndian.AppendUint16(target, word)
		}
		add(&expr.Meta{Key: expr.MetaKeyOIF, Register: 1}, &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: binary.NativeEndian.AppendUint32(nil, loopbackIndex)},
			&expr.Target{Name: "NFQUEUE", Rev: 3, Info: &target})
	})
}
