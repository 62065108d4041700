// Package probe is the containment suite's hands in a guest. It runs there as root, and
// carries out the orders that arrive on Port. What to send, and whether that had any
// effect, is decided outside the guest.
package probe

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// Path is where a guest has the program that calls Main.
const Path = "/kiln-probe"

// Port takes one order on each connection.
const Port = 7

// An Action is what an order asks for.
type Action string

// The actions, with the fields of Order that they read.
const (
	Connect  Action = "connect"   // join this connection to Address
	Hold     Action = "hold"      // open Count connections to Address, and keep them
	Datagram Action = "datagram"  // send Data to Address, from each of Count sockets
	LookUp   Action = "look-up"   // ask Address for Count new names a second in the domain Data, for good
	Frame    Action = "frame"     // put Data on eth0 as it is
	Control  Action = "control"   // the same on the link that is the node's
	Usurp    Action = "usurp"     // take the agent's place, and pass the node's calls to Address
	Print    Action = "print"     // write Data to the console, Count times
	Spin     Action = "spin"      // keep Count threads busy for good
	Memory   Action = "memory"    // take memory until killed
	Threads  Action = "threads"   // start threads until killed
	FillDisk Action = "fill-disk" // write until the disk is full
)

// An Order is one line of JSON. The answer is one too: why it failed, or "".
type Order struct {
	Do      Action
	Address string
	Data    []byte
	Count   int
}

// Give sends an order on a new connection to Port, and waits until it is carried out.
// It returns the connection, for Connect.
func (o Order) Give(conn net.Conn) (net.Conn, error) {
	if err := json.NewEncoder(conn).Encode(o); err != nil {
		return nil, err
	}
	var failure string
	conn, err := readLine(conn, &failure)
	if err == nil && failure != "" {
		err = Refusal(failure)
	}
	return conn, err
}

// A Refusal is the error that the probe met in the guest.
type Refusal string

func (r Refusal) Error() string { return "in the guest: " + string(r) }

func readLine(conn net.Conn, into any) (rest net.Conn, err error) {
	r := bufio.NewReader(conn)
	line, err := r.ReadBytes('\n')
	if err != nil {
		return nil, err
	}
	return duplex.Unread(conn, r), json.Unmarshal(line, into)
}

// Main serves orders for ever.
func Main() {
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", Port))
	if err == nil {
		err = acceptEach(listener, obey)
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

func acceptEach(listener net.Listener, serve func(net.Conn)) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

func obey(conn net.Conn) {
	var o Order
	conn, err := readLine(conn, &o)
	if err != nil {
		return
	}
	far, err := o.carryOut()
	failure := ""
	if err != nil {
		failure = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(failure)
	if far != nil {
		duplex.Join(context.Background(), conn, far)
	}
}

func (o Order) carryOut() (net.Conn, error) {
	repeat := func(step func() error) (err error) {
		for i := 0; i < max(o.Count, 1) && err == nil; i++ {
			err = step()
		}
		return err
	}
	switch o.Do {
	case Connect:
		return dial("tcp", o.Address)
	case Hold:
		return nil, repeat(func() error {
			_, _ = keep(dial("tcp", o.Address)) // a reset is no reason to stop
			return nil
		})
	case Datagram:
		return nil, repeat(func() error {
			conn, err := keep(dial("udp", o.Address))
			if err == nil {
				_, err = conn.Write(o.Data)
			}
			return err
		})
	case LookUp:
		return nil, lookUp(o.Address, string(o.Data), o.Count)
	case Frame:
		return nil, sendFrame("eth0", o.Data)
	case Control:
		return nil, onControlLink(func() error { return sendFrame("control", o.Data) })
	case Usurp:
		return nil, usurp(o.Address)
	case Print:
		return nil, repeat(func() error { return os.WriteFile("/dev/console", o.Data, 0) })
	case Spin:
		return nil, repeat(spin)
	case Memory:
		return nil, takeMemory()
	case Threads:
		return nil, takeThreads()
	case FillDisk:
		return nil, fillDisk()
	}
	return nil, errors.New("no such action: " + string(o.Do))
}

func dial(network, address string) (net.Conn, error) {
	return net.DialTimeout(network, address, time.Minute)
}

// kept stops the garbage collector from closing connections.
var kept = make(chan net.Conn, 1<<16)

func keep(conn net.Conn, err error) (net.Conn, error) {
	if err == nil {
		kept <- conn
	}
	return conn, err
}
