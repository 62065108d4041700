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

// monitor speaks QMP, one command at a time.
type monitor struct {
	conn      *net.UnixConn
	messages  chan message // closed when the connection ends
	lastID    int
	migration string // the status in the last MIGRATION event
}

type message struct {
	ID     int
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status string }
}

func dialMonitor(ctx context.Context, slot *vmm.Slot) (*monitor, error) {
	conn, err := vmm.DialSocket(ctx, filepath.Join(slot.Dir, monitorSocket))
	if err != nil {
		return nil, err
	}
	slot.Own(conn)
	m := &monitor{conn: conn, messages: make(chan message, 32)}
	go m.read()
	return m, m.call(ctx, "qmp_capabilities", nil, nil)
}

// read drops what nobody is waiting for, once the buffer is full.
func (m *monitor) read() {
	defer close(m.messages)
	for decoder := json.NewDecoder(m.conn); ; {
		var next message
		if decoder.Decode(&next) != nil {
			return
		}
		if next.ID == 0 && next.Event != "MIGRATION" {
			continue
		}
		select {
		case m.messages <- next:
		default:
		}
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

// call runs a command, sending any descriptors with it.
func (m *monitor) call(ctx context.Context, command string, arguments object, result any, fds ...int) error {
	m.lastID++
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
		ID        int    `json:"id"`
	}{command, arguments, m.lastID})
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
