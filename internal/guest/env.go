package guest

import (
	"encoding/json"
	"log"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// serveEnv serves protocol.EnvSocket. Unlike a file, it costs a wake nothing.
func (a *agent) serveEnv(address string) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address})
	if err != nil {
		log.Print(err)
		return
	}
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			time.Sleep(time.Second) // out of files, for now
			continue
		}
		if a.mayReadEnv(conn) {
			_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
			_ = json.NewEncoder(conn).Encode(a.accounts.Defaults().Env) // the reader has gone
		}
		_ = conn.Close()
	}
}

func (a *agent) mayReadEnv(conn *net.UnixConn) (may bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		user, unknown := a.accounts.Lookup("")
		may = err == nil && (peer.Uid == 0 || unknown == nil && peer.Uid == user.UID)
	})
	return may
}
