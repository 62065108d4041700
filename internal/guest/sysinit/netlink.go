package sysinit

import (
	"encoding/binary"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// netlink sends one request in the calling thread's network namespace, and
// returns the payloads of the replies. The agent makes too few kinds of request
// to carry a netlink library in every guest's memory.
func netlink(family int, kind, flags uint16, parts ...[]byte) ([][]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, family)
	if err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	defer unix.Close(fd)
	body := slices.Concat(parts...)
	request := make([]byte, unix.SizeofNlMsghdr, unix.SizeofNlMsghdr+len(body))
	native.PutUint32(request, uint32(cap(request)))
	native.PutUint16(request[4:], kind)
	native.PutUint16(request[6:], flags|unix.NLM_F_REQUEST|unix.NLM_F_ACK)
	if _, err := unix.Write(fd, append(request, body...)); err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	var replies [][]byte
	buffer := make([]byte, 8<<10)
	for {
		n, err := unix.Read(fd, buffer)
		if err != nil {
			return nil, os.NewSyscallError("netlink", err)
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return nil, os.NewSyscallError("netlink", err)
		}
		for _, message := range messages {
			if message.Header.Type != unix.NLMSG_ERROR && message.Header.Type != unix.NLMSG_DONE {
				replies = append(replies, slices.Clone(message.Data))
				continue
			}
			if code := int32(native.Uint32(message.Data)); code < 0 {
				return nil, unix.Errno(-code)
			}
			return replies, nil
		}
	}
}

// encode lays out a kernel struct or a number.
func encode(value any) []byte {
	b, err := binary.Append(nil, native, value)
	if err != nil {
		panic(err) // the type has no fixed size
	}
	return b
}

func attribute(kind uint16, value []byte) []byte {
	header := encode(unix.RtAttr{Len: uint16(unix.SizeofRtAttr + len(value)), Type: kind})
	return slices.Concat(header, value, make([]byte, -len(value)&3))
}
