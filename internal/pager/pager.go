// Package pager serves partial files to VMMs, by FUSE, from a process of its own.
//
// The pager has no privilege, key or network. It reads the files that it is handed, and writes
// to a named pipe which blocks it lacks, for whichever node then runs. Each run of a node has its
// own pager, which ends once that node and the last VM that it serves have. So an upgrade never
// has a node instruct an older pager.
//
// Each file is a FUSE connection of its own, whose root is the file. No folder has it mounted: a
// mount is a descriptor, which goes to one VMM. So one file's waits hold up no other's, the VMs
// that share a file share its page cache, and nothing is left to clean up.
package pager

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/vmm"
)

// The named pipes in the pager's folder. Pagers of all releases share the first, which has
// little-endian lazy.Faults. The second is the latest pager's standard output.
const (
	faultsFile = "faults-v1"
	outputFile = "output"
)

// Config places a node's pagers.
type Config struct {
	// Dir is on the same file system as the slots.
	Dir string
	UID int
	// Cgroup is empty if the host has none to offer.
	Cgroup cgroup.Group
}

// A Client is a node's hold on its pager, which it starts when it is first needed, and again if it
// dies. It is safe for concurrent use.
type Client struct {
	config Config
	faults *os.File

	mu      sync.Mutex
	process *process
	// shared has the connection of each file that VMs may share, by the inode of its map.
	shared map[uint64]connection
}

type process struct {
	control *net.UnixConn
	ended   chan struct{}
}

// Open fails on a host where no pager can work.
func Open(config Config) (*Client, error) {
	if err := probe(); err != nil {
		return nil, err
	}
	path := filepath.Join(config.Dir, faultsFile)
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	if err := unix.Mkfifo(path, 0o600); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	faults, err := os.OpenFile(path, os.O_RDWR, 0)
	return &Client{config: config, faults: faults, shared: map[uint64]connection{}}, err
}

// Listen passes on the faults of all pagers, until Close.
func (c *Client) Listen(serve func(lazy.Fault)) {
	go func() {
		for fault := (lazy.Fault{}); binary.Read(c.faults, binary.LittleEndian, &fault) == nil; {
			serve(fault)
		}
	}()
}

// Close leaves the pager to its VMs.
func (c *Client) Close() {
	_ = c.faults.Close()
	c.mu.Lock()
	p := c.process
	c.forget(p)
	c.mu.Unlock()
	if p != nil {
		select {
		case <-p.ended:
		case <-time.After(200 * time.Millisecond):
		}
	}
	if c.config.Cgroup != "" {
		_ = c.config.Cgroup.Remove() // unless a pager still runs in it
	}
}

// forget lets go of a pager. Its connections must go too: while the node has one open, the
// requests to a dead pager would wait, and no signal could end them.
func (c *Client) forget(p *process) {
	if p == nil || p != c.process {
		return
	}
	for _, conn := range c.shared {
		conn.close()
	}
	clear(c.shared)
	_, c.process = p.control.Close(), nil
}

// Warm returns once a pager is ready to serve.
func (c *Client) Warm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.start()
}

func (c *Client) start() error {
	if c.process != nil {
		return nil
	}
	path := filepath.Join(c.config.Dir, outputFile)
	if err := errors.Join(os.RemoveAll(path), unix.Mkfifo(path, 0o600)); err != nil {
		return err
	}
	// The pager must never wait for a reader of either pipe, and os.OpenFile's files would be made to.
	var files []*os.File
	for _, name := range []string{outputFile, faultsFile} {
		fd, err := unix.Open(filepath.Join(c.config.Dir, name), unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return &os.PathError{Op: "open", Path: name, Err: err}
		}
		files = append(files, os.NewFile(uintptr(fd), name))
		defer files[len(files)-1].Close()
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "pager"), os.NewFile(uintptr(pair[1]), "node")
	defer ours.Close()
	defer theirs.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{programName, strconv.Itoa(c.config.UID)}, Dir: "/",
		Env:    []string{"GOMAXPROCS=4"}, // which is also how many threads wait for each file's requests
		Stdout: files[0], Stderr: files[0], ExtraFiles: []*os.File{theirs, files[1]},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET},
	}
	if group := c.config.Cgroup; group != "" {
		err := group.Make()
		dir, openErr := os.Open(string(group))
		if err := cmp.Or(err, openErr); err != nil {
			return err
		}
		defer dir.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	}
	control, err := net.FileConn(ours)
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return errors.Join(fmt.Errorf("start the pager: %w", err), control.Close())
	}
	p := &process{control: control.(*net.UnixConn), ended: make(chan struct{})}
	c.process = p
	go func() {
		_ = cmd.Wait()
		close(p.ended)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.forget(p)
	}()
	_ = theirs.Close() // or its death would not show
	if err := p.answer(); err != nil {
		c.forget(p)
		return fmt.Errorf("start the pager: %w", err)
	}
	return nil
}

// Serve returns a mount of a partial file for a slot's VMM, and ties the slot to the pager. With
// a disk, the mount is of that as a lazy.Overlay on the file. Without, it can only be read.
func (c *Client) Serve(slot *vmm.Slot, file, disk string) (mount *os.File, err error) {
	data, present, err := lazy.OpenFiles(file)
	if err != nil {
		return nil, err
	}
	defer data.Close()
	defer present.Close()
	r := request{data: data, present: present}
	if disk != "" {
		if r.disk, r.own, err = lazy.OpenOverlayFiles(disk); err != nil {
			return nil, err
		}
		defer r.disk.Close()
		defer r.own.Close()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.start(); err != nil {
		return nil, err
	}
	if err := slot.TieTo(filepath.Join(c.config.Dir, outputFile)); err != nil {
		return nil, err
	}
	if mount, err = c.mount(r); err != nil {
		return nil, fmt.Errorf("have the pager serve %s: %w", filepath.Base(file), err)
	}
	return mount, nil
}

func (c *Client) mount(r request) (*os.File, error) {
	for key, conn := range c.shared {
		if conn.isOver() {
			conn.close()
			delete(c.shared, key)
		}
	}
	// The pager has the map open for as long as the connection lasts, so no other file gets its inode.
	var key uint64
	if info, err := r.present.Stat(); err == nil && r.disk == nil {
		key = lazy.Inode(info)
	}
	if conn, ok := c.shared[key]; ok {
		if mount, err := conn.mount(); err == nil {
			return mount, nil
		}
		conn.close() // its last VM has only just gone
		delete(c.shared, key)
	}
	conn, err := connect()
	if err != nil {
		return nil, err
	}
	mount, err := conn.mount()
	if err == nil {
		err = c.process.hand(conn, r)
	}
	if err != nil || key == 0 {
		conn.close()
	} else {
		c.shared[key] = conn
	}
	if err != nil {
		_ = mount.Close()
		c.forget(c.process) // whose answer may yet come
		return nil, err
	}
	return mount, nil
}

// A request has the files of one connection. All but data may be nil.
type request struct{ data, present, disk, own *os.File }

func (r *request) files() []**os.File { return []**os.File{&r.data, &r.present, &r.disk, &r.own} }

// hand sends a byte for each of a request's files, which says whether it is there.
func (p *process) hand(conn connection, r request) error {
	fds, has := []int{int(conn)}, make([]byte, len(r.files()))
	for i, f := range r.files() {
		if *f != nil {
			fds, has[i] = append(fds, int((*f).Fd())), 1
		}
	}
	if _, _, err := p.control.WriteMsgUnix(has, unix.UnixRights(fds...), nil); err != nil {
		return err
	}
	return p.answer()
}

// answer waits for the "ok" or the error's text that follows the pager's start, and each request.
func (p *process) answer() error {
	_ = p.control.SetReadDeadline(time.Now().Add(time.Minute))
	answer := make([]byte, 1024)
	n, err := p.control.Read(answer)
	if errors.Is(err, io.EOF) {
		return errors.New("it has died")
	} else if err == nil && string(answer[:n]) != answerOK {
		return errors.New(vmm.Printable(string(answer[:n])))
	}
	return err
}

const answerOK = "ok"
