package node

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/undo"
)

func TestPassedSocketsServeTheKeysThatNameThem(t *testing.T) {
	open := func() net.Listener {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		return l
	}
	var u undo.Stack
	defer u.Run()

	config := DefaultConfig()
	ports, main := open(), open()
	config.Sockets, config.Ingress.Listen, config.OperatorListen = []net.Listener{ports, main}, ports.Addr().String(), "127.0.0.1:0"
	l, err := listen(&u, config)
	if err != nil || l.main != main || l.ingress != ports || l.operator == nil {
		t.Errorf("got %+v, %v", l, err)
	}

	config = DefaultConfig()
	stray := open()
	config.Sockets, config.Listen = []net.Listener{stray}, fmt.Sprint("0.0.0.0:", addressOf(stray).Port)
	if _, err := listen(&u, config); err == nil || !strings.Contains(err.Error(), "systemctl edit kiln.socket") {
		t.Errorf("a socket that contradicts listen gave %v", err)
	}
}
