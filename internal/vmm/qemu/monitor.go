package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

type object = map[string]any

// The ids of commands that are sent beside the calls.
const noReply, pingID = 0, -1

// monitor speaks QMP, one call at a time.
type monitor struct {
	conn      *net.UnixConn
	messages  chan message  // closed when the connection ends
	pongs     chan struct{} // likewise
	lastID    int
	migration string // the status in the last MIGRATION event
}

type message struct {
	ID     int
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status, Action, Reason string }
}

func dialMonitor(ctx context.Context, slot *vmm.Slot, diskError func(action, reason string)) (*monitor, error) {
	conn, err := vmm.DialSocket(ctx, filepath.Join(slot.Dir, monitorSocket))
	if err != nil {
		return nil, err
	}
	slot.Own(conn)
	m := &monitor{conn: conn, messages: make(chan message, 32), pongs: make(chan struct{}, 1)}
	go m.read(diskError)
	return m, nil
}

// read drops what nobody is waiting for, once the buffer is full.
func (m *monitor) read(diskError func(action, reason string)) {
	defer close(m.messages)
	defer close(m.pongs)
	for decoder := json.NewDecoder(m.conn); ; {
		var next message
		switch {
		case decoder.Decode(&next) != nil:
			return
		case next.Event == "BLOCK_IO_ERROR":
			diskError(next.Data.Action, next.Data.Reason)
		case next.ID == pingID:
			offer(m.pongs, struct{}{})
		case next.ID != noReply || next.Event == "MIGRATION":
			offer(m.messages, next)
		}
	}
}

func offer[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

// ping may be called beside call. QEMU answers from its main loop, under its global lock.
func (m *monitor) ping(ctx context.Context) error {
	if err := m.send("query-status", nil, pingID); err != nil {
		return err
	}
	select {
	case <-m.pongs:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m *monitor) next(ctx context.Context) (message, error) {
	select {
	case next, ok := <-m.messages:
		if !ok {
			return next, errors.New("QEMU closed its monitor")
		}
		if next.Event != "" {
			m.migration = next.Data.Status
		}
		return next, nil
	case <-ctx.Done():
		return message{}, fmt.Errorf("wait for QEMU: %w", ctx.Err())
	}
}

// send starts a command, with any descriptors. It may be called concurrently.
func (m *monitor) send(command string, arguments object, id int, fds ...int) error {
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
		ID        int    `json:"id"`
	}{command, arguments, id})
	if err != nil {
		return err
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	if _, _, err := m.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return fmt.Errorf("QEMU %s: %w", command, err)
	}
	return nil
}

// call runs a command, and waits for its reply.
func (m *monitor) call(ctx context.Context, command string, arguments object, result any, fds ...int) error {
	m.lastID++
	if err := m.send(command, arguments, m.lastID, fds...); err != nil {
		return err
	}
	for {
		reply, err := m.next(ctx)
		switch {
		case err != nil:
			return err
		case reply.ID != m.lastID:
		case reply.Error != nil:
			return fmt.Errorf("QEMU %s: %s", command, reply.Error.Desc)
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
}

// passSocket gives QEMU one end of a new socket pair and returns the other.
func (m *monitor) passSocket(ctx context.Context, name string) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	_ = unix.SetNonblock(pair[0], true) // so that Close interrupts a transfer
	ours := os.NewFile(uintptr(pair[0]), "QEMU's migration stream")
	if err := m.call(ctx, "getfd", object{"fdname": name}, nil, pair[1]); err != nil {
		_ = ours.Close()
		return nil, err
	}
	return ours, nil
}

func (m *monitor) awaitMigration(ctx context.Context) error {
	for m.migration != "completed" {
		if m.migration == "failed" || m.migration == "cancelled" {
			return errors.New("QEMU's transfer of the machine's state " + m.migration)
		}
		if _, err := m.next(ctx); err != nil {
			return err
		}
	}
	return nil
}
