package hostbench

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func run(t testing.TB, dir string, command ...string) string {
	t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, output)
	}
	return strings.TrimSpace(string(output))
}

// A host is a disk like a server's, and the stand-in. The disk is sparse, and so large because a
// node admits no more memory than it could save there.
type host struct{ disk, standIn string }

func newHost(t testing.TB) host {
	testenv.Guests(t)
	h := host{testenv.XFS(t, 512<<30), filepath.Join(t.TempDir(), "firecracker")}
	run(t, ".", "go", "build", "-ldflags=-s -w", "-o", h.standIn, "./standin")
	check(t, os.Symlink(h.standIn, filepath.Join(filepath.Dir(h.standIn), "jailer")))
	return h
}

// A subject is a node that is being measured.
type subject struct {
	*api.Client
	name, dataDir, profiler string
	pid                     int
}

// subjects starts this tree's node, and after it that of the commit KILN_BENCH_BEFORE, if set.
func (h host) subjects(t testing.TB) []*subject {
	subjects := []*subject{h.subject(t)}
	if before := os.Getenv("KILN_BENCH_BEFORE"); before != "" {
		program := must(cache.Path("", "hostbench", run(t, ".", "git", "rev-parse", before+"^{commit}")))(t)
		if _, err := os.Stat(program); err != nil {
			tree := t.TempDir()
			run(t, "../..", "git", "archive", "--output", tree+"/tar", before)
			run(t, tree, "tar", "xf", "tar")
			run(t, tree, "go", "build", "-o", program, "./test/hostbench/node")
		}
		subjects = append(subjects, h.start(t, "before", program))
	}
	return subjects
}

func (h host) subject(t testing.TB) *subject {
	program := filepath.Join(t.TempDir(), "node")
	run(t, ".", "go", "build", "-o", program, "./node")
	return h.start(t, "now", program)
}

// config is as shipped, but that it admits any number.
const config = `
data_dir = %q
firecracker = %q
guest = %q
listen = "127.0.0.1:0"
[admission]
cpu_overcommit = 10000
memory_overcommit = 10000
disk_overcommit = 10000
[sandbox]
memory = "128MiB"
`

func (h host) start(t testing.TB, name, program string) *subject {
	s := &subject{name: name, dataDir: filepath.Join(h.disk, name)}
	file := filepath.Join(t.TempDir(), "node.toml")
	check(t, os.WriteFile(file, fmt.Appendf(nil, config, s.dataDir, h.standIn, vmmtest.Binary(t, "kiln-guest")), 0o600))
	log := must(os.Create(file + ".log"))(t)
	cmd := exec.Command(program, file)
	cmd.Stderr = log
	stop, output := must(cmd.StdinPipe())(t), must(cmd.StdoutPipe())(t)
	check(t, cmd.Start())
	t.Cleanup(func() {
		err := errors.Join(stop.Close(), cmd.Wait(), log.Close())
		for line := range strings.Lines(string(must(os.ReadFile(log.Name()))(t))) {
			if !strings.Contains(line, "level=INFO") && (t.Failed() || err != nil) {
				t.Log(line)
			}
		}
		check(t, err)
	})
	s.pid, s.profiler = cmd.Process.Pid, strings.TrimSpace(must(bufio.NewReader(output).ReadString('\n'))(t))
	url, key, _, err := node.Locate(s.dataDir)
	check(t, err)
	s.Client = must(api.NewClient(url, key, api.WithHTTPClient(&http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}})))(t)
	t.Cleanup(func() { s.clear(t) })
	image := must(os.Open(strings.TrimPrefix(testimage.New(testimage.Layer{testimage.File("f", "")}).Archive(t), "oci-archive:")))(t)
	defer image.Close()
	must(s.BuildTemplate(t.Context(), api.BuildRequest{Name: api.DefaultTemplate}, image, nil))(t)
	s.delete(t, s.create(t, false).ID)
	return s
}

func (s *subject) create(t testing.TB, pool bool) *api.Sandbox {
	return must(s.CreateSandbox(background, api.CreateRequest{NoPool: !pool}))(t)
}

func (s *subject) exec(t testing.TB, id string) {
	if result := must(s.Exec(background, id, api.ExecRequest{Command: bench.Command}))(t); result.Stdout != bench.Output {
		t.Fatalf("the command gave %+v", result)
	}
}

func (s *subject) delete(t testing.TB, id string) { check(t, s.DeleteSandbox(background, id)) }

// clear deletes all sandboxes but one.
func (s *subject) clear(t testing.TB, except ...string) {
	var deleting errgroup.Group
	deleting.SetLimit(clients)
	for sandbox, err := range s.Sandboxes(background, api.ListOptions{}) {
		if check(t, err); sandbox.ID != cmp.Or(except...) {
			deleting.Go(func() error { return s.DeleteSandbox(background, sandbox.ID) })
		}
	}
	check(t, deleting.Wait())
}

// settle waits until the node has made up its spare slots and its pool, and then for rest.
func (s *subject) settle(t testing.TB, rest time.Duration) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		spares, pool := must(s.Node(background))(t).Spares, must(s.ListPools(background))(t)[0]
		if spares.Ready >= spares.Target && pool.Ready >= pool.Target {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("%s does not settle: %+v, %+v", s.name, spares, pool)
		}
	}
	time.Sleep(rest)
}
