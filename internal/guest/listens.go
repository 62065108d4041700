package guest

import "net"

// Listens returns nil if a TCP port of the sandbox's own takes a connection.
func Listens(port string) error {
	conn, err := net.Dial("tcp", net.JoinHostPort("localhost", port))
	if err != nil {
		return err
	}
	return conn.Close()
}
