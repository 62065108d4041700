package hostbench

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/bbolt"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

// A bareDB commits records of a sandbox's size, to a database like the node's on the same disk.
type bareDB struct{ *bbolt.DB }

func (h host) openDB(t testing.TB) bareDB {
	db := must(bbolt.Open(filepath.Join(h.disk, "bare.db"), 0o600, nil))(t)
	db.MaxBatchDelay = time.Millisecond
	t.Cleanup(func() { check(t, db.Close()) })
	return bareDB{db}
}

func putRecord(key string) func(*bbolt.Tx) error {
	return func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists([]byte("records"))
		if err != nil {
			return err
		}
		return bucket.Put([]byte(key), make([]byte, 1024))
	}
}

// A bareVM is a place in which VMs are started and ended one after another, with the calls,
// commits and spawns that a node makes, and with nothing else: its namespace and files are made once.
type bareVM struct {
	host
	db  bareDB
	dir string
	ns  *network.Namespace

	process *exec.Cmd
}

func (h host) newBareVM(t testing.TB, db bareDB) *bareVM {
	vm := &bareVM{host: h, db: db, dir: must(os.MkdirTemp(h.disk, "bare"))(t), ns: must(network.Bare(0))(t)}
	t.Cleanup(vm.ns.Close)
	check(t, os.MkdirAll(vm.jail(), 0o700))
	for _, name := range []string{vmm.BaseFile, vmm.DiskFile, vmm.MemoryFile, vmm.StateFile, firecracker.EmptyFile} {
		check(t, os.WriteFile(filepath.Join(vm.jail(), name), make([]byte, 4096), 0o600))
	}
	return vm
}

// barePause is the time that the guest and the VMM themselves take over a pause of a node's template.
func (h host) barePause(t testing.TB, s *subject) time.Duration {
	vm, template := h.newBareVM(t, bareDB{}), must(filepath.Glob(s.dataDir + "/snapshots/*/" + vmm.MemoryFile))(t)[0]
	check(t, clone.Path(filepath.Join(vm.jail(), "captured"), template))
	check(t, durable.SyncDir(vm.jail()))
	api, agent, err := vm.start()
	check(t, err)
	time.Sleep(3 * rest)
	start := time.Now()
	check(t, errors.Join(call(agent, "POST /kiln.guest.v1.Control/Quiesce", ""), call(api, "PATCH /vm", "Paused"),
		call(api, "PUT /snapshot/create", `{"snapshot_path":"state","mem_file_path":"captured"}`)))
	took := time.Since(start)
	check(t, errors.Join(api.Close(), agent.Close(), vm.end()))
	return took
}

// bareCycle returns a function that has a server create and delete a VM.
func (h host) bareCycle(t testing.TB, db bareDB) func() error {
	vm := h.newBareVM(t, db)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := map[string]func() error{"/create": vm.create, "/delete": vm.delete}[r.URL.Path](); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}))
	t.Cleanup(server.Close)
	post := func(path string) error {
		return refusal(server.Client().Post(server.URL+path, "application/json", strings.NewReader("{}")))
	}
	return func() error { return errors.Join(post("/create"), post("/delete")) }
}

func refusal(response *http.Response, err error) error {
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode >= 300 {
		return errors.New(string(body))
	}
	return err
}

func (vm *bareVM) jail() string { return filepath.Join(vm.dir, "firecracker", "vm", "root") }

func (vm *bareVM) create() error {
	api, agent, err := vm.start()
	if err != nil {
		return err
	}
	return errors.Join(call(agent, "POST /kiln.guest.v1.Control/Wake", rand.Text()), vm.db.Batch(putRecord(vm.dir)), api.Close(), agent.Close())
}

func (vm *bareVM) start() (api, agent net.Conn, err error) {
	vm.process = exec.Command(vm.standIn, "--id", "vm", "--exec-file", vm.standIn, "--chroot-base-dir", vm.dir, "--api-sock", "api.sock")
	vm.process.Env = []string{}
	if err := vm.ns.Do(vm.process.Start); err != nil {
		return nil, nil, err
	}
	for start := time.Now(); api == nil; time.Sleep(max(200*time.Microsecond, time.Since(start)/8)) {
		if conn, err := vmm.DialSocket(background, filepath.Join(vm.jail(), "api.sock")); err == nil {
			api = conn
		} else if time.Since(start) > time.Minute {
			return nil, nil, err
		}
	}
	err = errors.Join(call(api, "GET /machine-config", ""), call(api, "PUT /logger", `{"log_path":"/dev/null"}`),
		call(api, "PUT /snapshot/load", `{"snapshot_path":"state","backend_path":"memory","resume_vm":true}`))
	if err == nil {
		agent, err = vm.ns.DialAgent(background)
	}
	return api, agent, err
}

func (vm *bareVM) delete() error { return errors.Join(vm.db.Batch(putRecord(vm.dir)), vm.end()) }

func (vm *bareVM) end() error {
	err := vm.process.Process.Kill()
	_ = vm.process.Wait() // which tells of the signal
	return errors.Join(err, os.Remove(filepath.Join(vm.jail(), "api.sock")))
}

func call(conn net.Conn, route, body string) error {
	if _, err := fmt.Fprintf(conn, "%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s", route, len(body), body); err != nil {
		return err
	}
	return refusal(http.ReadResponse(bufio.NewReader(conn), nil))
}
