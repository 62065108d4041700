package volumes

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// A shared volume is Linux's own NFS 3 at both ends. Its server keeps nothing of its clients, and a
// handle is an inode's number, so open files outlast whatever becomes of either guest. All of it is on
// the control link, which no workload sees.

// rootHandle is the server's handle of the top of the export with the id 1.
var rootHandle = []byte{1, 0, 1, 0, 1, 0, 0, 0}

// clientOptions do not let a guest remember that a file was missing, or for more than a second
// anything else that it has not opened. Locks stay within the guest.
const clientOptions = "vers=3,proto=tcp,hard,nolock,noacl,nosharecache,lookupcache=positive,actimeo=1,sec=sys"

func (s *Set) mountShared(v *guestv1.Volume) error {
	return s.System.OnControlLink(func() error {
		const ok, flavors, authUnix = 0, 1, 1
		mountd, err := answerAll("127.0.0.1:0", slices.Concat(words(ok, len(rootHandle)), rootHandle, words(flavors, authUnix)))
		if err != nil {
			return err
		}
		defer mountd.Close()
		host := protocol.ControlLink.HostIP
		err = unix.Mount(host+":/", v.Path, "nfs", flags(v), fmt.Sprintf("%s,addr=%s,port=%d,mountproto=tcp,mountaddr=127.0.0.1,mountport=%d",
			clientOptions, host, protocol.SharePort+v.Index, mountd.Addr().(*net.TCPAddr).Port))
		if errors.Is(err, unix.ENODEV) {
			return errors.New("its kernel has no NFS; use the tuned kernel, or on the stock one a template of 256MiB or more")
		} else if err != nil {
			return err
		}
		return readFarAhead(v.Path)
	})
}

// readFarAhead keeps several whole requests under way. By default the kernel asks for 128 KiB at a time.
func readFarAhead(dir string) error {
	var st unix.Stat_t
	if err := unix.Stat(dir, &st); err != nil {
		return err
	}
	return os.WriteFile(fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", unix.Major(st.Dev), unix.Minor(st.Dev)), []byte("4096"), 0)
}

// The flags of an export, from linux/nfsd/export.h. Without that for asynchrony, a client's fsync
// reaches the host's disk.
const exportReadOnly, exportAnyPort, exportNoSubtreeCheck, exportHasID = 0x1, 0x2, 0x400, 0x2000

// Share serves the file system that is mounted at dir. It tells the kernel beforehand all that it
// would ask of mountd.
func (s *Set) Share(dir string) error {
	return s.System.OnControlLink(func() error {
		// The kernel does not serve NFS 3 unless it can register that.
		const done = 1
		if _, err := answerAll("127.0.0.1:111", words(done)); err != nil {
			return err
		}
		const control, caches, never = "/proc/fs/nfsd", "/proc/thread-self/net/rpc/", math.MaxInt32
		if err := unix.Mount("nfsd", control, "nfsd", 0, ""); err != nil {
			return fmt.Errorf("the guest's kernel cannot serve NFS: %w", err)
		}
		var errs []error
		tell := func(file, format string, args ...any) {
			errs = append(errs, os.WriteFile(file, fmt.Appendf(nil, format+"\n", args...), 0))
		}
		for client, flags := range map[string]int{protocol.ControlLink.HostIP: 0, protocol.ReaderIP: exportReadOnly} {
			const nobody = 65534
			tell(caches+"auth.unix.ip/channel", "nfsd %s %d %[1]s", client, never)
			tell(caches+"nfsd.export/channel", "%s %s %d %d %d %[5]d 1", client, dir, never, flags|exportAnyPort|exportNoSubtreeCheck|exportHasID, nobody)
			tell(caches+"nfsd.fh/channel", `%s 1 \x%x %d %s`, client, rootHandle[4:], never, dir)
		}
		tell(control+"/versions", "+3 -4")
		tell(control+"/max_block_size", "%d", 1<<20)
		_ = os.WriteFile(control+"/max_connections", []byte("65536\n"), 0) // later kernels have no such limit
		tell(control+"/portlist", "tcp %d", protocol.SharePort)
		tell(control+"/threads", "8")
		return errors.Join(errs...)
	})
}

func words(numbers ...int) (encoded []byte) {
	for _, n := range numbers {
		encoded = binary.BigEndian.AppendUint32(encoded, uint32(n))
	}
	return encoded
}

// answerAll gives every ONC RPC call the same result. Only the guest's own kernel can reach it.
func answerAll(address string, result []byte) (net.Listener, error) {
	listener, err := net.Listen("tcp4", address)
	if err != nil {
		return nil, err
	}
	const lastFragment, reply, accepted, noVerifier, success = 1 << 31, 1, 0, 0, 0
	body := append(words(reply, accepted, noVerifier, 0, success), result...)
	serve := func(conn net.Conn) {
		defer conn.Close()
		for {
			var head struct{ Length, ID uint32 }
			if binary.Read(conn, binary.BigEndian, &head) != nil {
				return
			}
			_, _ = io.CopyN(io.Discard, conn, int64(head.Length&^lastFragment)-4)
			_, _ = conn.Write(append(words(lastFragment|(4+len(body)), int(head.ID)), body...)) // a failure shows at the next read
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return listener, nil
}
