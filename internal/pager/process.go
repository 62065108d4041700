package pager

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/retry"
)

// programName is the first argument with which a node runs its own program as a pager.
const programName = "kiln-pager"

// The pager's descriptors, after its standard three.
const controlFD, faultsFD = 3, 4

// Any program that has a node in it can thus be that node's pager.
func init() {
	if len(os.Args) != 2 || os.Args[0] != programName {
		return
	}
	// The main goroutine must not serve, since it is tied to its thread during initialisation.
	done := make(chan error)
	go func() { done <- run(os.Args[1]) }()
	if err := <-done; err != nil {
		answer(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func run(user string) error {
	id, err := strconv.Atoi(user)
	if err != nil {
		return err
	}
	_ = os.WriteFile("/proc/self/comm", []byte(programName), 0)
	// All that it ever opens is the status of a VMM's thread.
	if err := errors.Join(syscall.Chroot("/proc"), syscall.Chdir("/"), syscall.Setgroups(nil), syscall.Setgid(id), syscall.Setuid(id)); err != nil {
		return fmt.Errorf("give up root: %w", err)
	}
	debug.SetMaxThreads(math.MaxInt32) // each file takes some
	var serving sync.WaitGroup
	defer serving.Wait()
	answer(nil)
	for {
		conn, r, ok := receive()
		if !ok {
			return nil
		}
		serve, err := prepare(conn, r)
		if err == nil {
			serving.Go(serve)
		}
		answer(err)
	}
}

func answer(err error) {
	text := answerOK
	if err != nil {
		text = err.Error()
	}
	_ = unix.Send(controlFD, []byte(text), unix.MSG_NOSIGNAL)
}

// receive undoes process.hand. It reports false once the node has gone.
func receive() (conn connection, r request, ok bool) {
	has, rights := make([]byte, len(r.files())), make([]byte, unix.CmsgSpace(4*(1+len(r.files()))))
	n, rightsSize, flags, _, err := unix.Recvmsg(controlFD, has, rights, 0)
	if errors.Is(err, unix.EINTR) {
		return receive()
	} else if err != nil || n < len(has) || flags&unix.MSG_CTRUNC != 0 {
		_ = unix.Close(controlFD)
		return 0, r, false
	}
	messages, _ := unix.ParseSocketControlMessage(rights[:rightsSize])
	fds, _ := unix.ParseUnixRights(&messages[0])
	conn, fds = connection(fds[0]), fds[1:]
	for i, f := range r.files() {
		if has[i] == 1 {
			*f, fds = os.NewFile(uintptr(fds[0]), "served file"), fds[1:]
		}
	}
	return conn, r, true
}

func ask(fault lazy.Fault) {
	record, _ := binary.Append(nil, binary.LittleEndian, fault)
	_, _ = unix.Write(faultsFD, record) // whole or not at all
}

// maxTransfer is the size of the largest read or write.
const maxTransfer = 128 << 10

// prepare returns what serves a connection until it is over.
func prepare(conn connection, r request) (serve func(), err error) {
	f := &file{RawFileSystem: fuse.NewDefaultRawFileSystem(), conn: conn}
	if f.lower, err = lazy.NewReader(r.data, r.present, ask); err == nil && r.disk != nil {
		f.disk, err = lazy.NewOverlay(r.disk, r.own, f.lower)
	}
	if err != nil {
		conn.close()
		return nil, err
	}
	server, err := fuse.NewServer(f, fmt.Sprint("/dev/fd/", conn), &fuse.MountOptions{
		Name: programName, MaxWrite: maxTransfer, MaxBackground: 64, ExplicitDataCacheControl: true, DisableSplice: true, DisableXAttrs: true,
	})
	if err != nil {
		return nil, err
	}
	if f.disk == nil {
		return func() {
			server.Serve()
			f.lower.Close()
		}, nil
	}
	return func() {
		ctx, stop := context.WithCancel(context.Background())
		var merging sync.WaitGroup
		merging.Go(func() {
			for ctx.Err() == nil && f.disk.Merge(ctx) != nil { // as on a full disk
				_ = retry.Sleep(ctx, time.Second)
			}
		})
		server.Serve()
		stop()
		merging.Wait()
		_ = f.disk.Flush() // as a plain file keeps what a dead VMM had written
		f.disk.Close()
	}, nil
}
