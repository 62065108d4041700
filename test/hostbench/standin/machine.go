package main

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

const (
	// A boot fills bootSize of the memory, and a command reads the first commandSize of that.
	bootSize, commandSize = 32 << 20, 4 << 20
	// Between two captures, a guest dirties runs of runSize, spread over what the boot has filled.
	runs, runSize = 64, 16 << 10
)

// A machine answers Firecracker's API.
type machine struct {
	dropMarker string         // a file whose existence has the guest lose its first SYN
	clients    map[int][]byte // what each has sent of its request

	running    bool
	link       *link
	disks      []int
	bootMemory uint64
	memory     []byte // nil after a boot
}

func (m *machine) serveClient(fd int, buffer []byte) {
	n, _ := unix.Read(fd, buffer)
	if n <= 0 {
		delete(m.clients, fd)
		check(unix.Close(fd))
		return
	}
	m.clients[fd] = append(m.clients[fd], buffer[:n]...)
	if r, whole := parseRequest(m.clients[fd]); whole {
		m.clients[fd] = nil
		_, _ = unix.Write(fd, []byte(m.answer(r))) // the node may have given up
	}
}

func (m *machine) answer(r request) string {
	switch r.route {
	case "GET /machine-config":
		return reply("application/json", `{"vcpu_count": 1, "mem_size_mib": 128}`)
	case "PUT /machine-config":
		m.bootMemory = r.number("mem_size_mib") << 20
	case "PUT /logger":
		must(unix.Open(r.text("log_path"), unix.O_RDWR|unix.O_NONBLOCK, 0))
	case "PUT /actions":
		m.plugIn()
		m.running = true
		_, _ = os.Stdout.WriteString(protocol.ReadyLine + "\n")
	case "PUT /snapshot/load":
		m.bootMemory = binary.NativeEndian.Uint64(must(os.ReadFile(r.text("snapshot_path"))))
		m.mapMemory(r.text("backend_path"))
		m.plugIn()
		m.running = r.says(`"resume_vm":true`)
	case "PATCH /vm":
		m.running = r.says("Resumed")
	case "PUT /snapshot/create":
		m.save(r.text("snapshot_path"), r.text("mem_file_path"))
	}
	return noContent
}

// mapMemory closes the part that is yet to be added, as Firecracker does.
func (m *machine) mapMemory(path string) {
	fd := must(unix.Open(path, unix.O_RDONLY, 0))
	m.memory = must(unix.Mmap(fd, 0, int(must(unix.Seek(fd, 0, unix.SEEK_END))), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_NORESERVE))
	if region := m.memory[m.bootMemory:]; len(region) > 0 {
		check(unix.Mprotect(region, unix.PROT_NONE))
	}
}

func (m *machine) plugIn() {
	m.disks = []int{must(unix.Open("base.ext4", unix.O_RDONLY, 0)), must(unix.Open("disk.ext4", unix.O_RDWR, 0))}
	if empty, err := unix.Open("empty", unix.O_RDWR, 0); err == nil { // an earlier node has no bays
		m.disks = append(m.disks, slices.Repeat([]int{empty}, protocol.Bays)...)
	}
	attachTap("workload0")
	m.link = &link{tap: attachTap("control0"), conns: map[uint16]*conn{}, answer: m.answerAsAgent, dropSYN: unix.Access(m.dropMarker, unix.F_OK) == nil}
}

// save makes Firecracker's flushes, in its order.
func (m *machine) save(statePath, memoryPath string) {
	for _, disk := range m.disks {
		check(unix.Fsync(disk))
	}
	state, memory := must(unix.Open(statePath, unix.O_WRONLY, 0)), must(unix.Open(memoryPath, unix.O_WRONLY, 0))
	dirty, step := bytes.Repeat([]byte{1}, runSize), int64(bootSize/runs)
	must(unix.Write(state, append(binary.NativeEndian.AppendUint64(nil, m.bootMemory), dirty...)))
	check(unix.Fsync(state))
	if m.memory == nil {
		step = runSize
	}
	for offset := int64(0); offset < bootSize; offset += step {
		must(unix.Pwrite(memory, dirty, offset))
	}
	check(unix.Fsync(memory))
	check(unix.Close(state))
	check(unix.Close(memory))
}

// commandEvents is the stream of a command that prints "ready": a Process, an Output and an Exit,
// each in Connect's envelope, and then the stream's end.
const commandEvents = "\x00\x00\x00\x00\x02" + "\x0a\x00" +
	"\x00\x00\x00\x00\x0c" + "\x12\x0a\x08\x01\x1a\x06ready\n" +
	"\x00\x00\x00\x00\x02" + "\x22\x00" +
	"\x02\x00\x00\x00\x02" + "{}"

// startCommand is a message whose first field is a Process of the id "start".
const startCommand = "\x0a\x07" + "\x0a\x05start"

func (m *machine) answerAsAgent(r request) string {
	switch {
	case strings.HasSuffix(r.route, ".Exec/Start"):
		if m.memory != nil {
			check(unix.Madvise(m.memory[:commandSize], unix.MADV_POPULATE_READ))
		}
		return reply("application/connect+proto", commandEvents)
	case strings.HasSuffix(r.route, ".Exec/List"):
		return reply("application/proto", startCommand)
	case strings.HasSuffix(r.route, ".Exec/Output"): // of that command, which never ends
		return "HTTP/1.1 200 OK\r\nContent-Type: application/connect+proto\r\n\r\n" + "\x00\x00\x00\x00\x09" + startCommand
	case strings.HasSuffix(r.route, ".Control/Quiesce"):
		must(unix.Pwrite(m.disks[1], make([]byte, 4096), 1<<20))
		check(unix.Fsync(m.disks[1]))
	}
	return reply("application/proto", "")
}
