package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
)

// A testNode is a `kiln node` process. It keeps its address across restarts.
type testNode struct {
	*api.Client
	url, key string

	dir     string // holds the configuration and the log
	dataDir string
	store   string   // a folder, unless the configuration names another store
	config  string   // TOML
	env     []string // for the next start
	wrapper []string // a command to start the node under
	args    []string // more flags
	bin     string

	process *exec.Cmd
	exited  chan struct{}
}

// smallSandboxes keeps tests quick, and lets two cores admit many.
const smallSandboxes = `
[sandbox]
memory = "128MiB"
disk = "256MiB"
start_timeout = "5m"
`

// newNode prepares a node without starting it.
func newNode(t testing.TB, config string) *testNode {
	t.Helper()
	testenv.Guests(t)
	n := nodeIn(t, t.TempDir(), config)
	t.Cleanup(func() {
		defer n.destroy()
		if !t.Failed() && n.running() {
			n.wantNothingLeft(t)
		}
		if t.Failed() {
			t.Logf("the node's log ends with:\n%s", lastLines(n.log(), 40))
		}
	})
	return n
}

const noStandby = "standby = \"0s\"\n"

func nodeIn(t testing.TB, dir, config string) *testNode {
	if !strings.Contains(config, "[sandbox]") {
		config += smallSandboxes
	}
	if !strings.Contains(config, "[builds]") {
		config += "[builds]\nmemory = \"256MiB\"\ndisk = \"2GiB\"\n"
	}
	if !strings.Contains(config, "[admission]") {
		config += "[admission]\ncpu_overcommit = 100\ndisk_reserve = \"256MiB\"\n"
	}
	// Pools would change how other tests' sandboxes start, and standbys spare their resumes the restore.
	if !strings.Contains(config, "[pool]") {
		config += "[pool]\nslots = 1\nbase_min = 0\nbase_max = 0\n" + noStandby
	}
	n := &testNode{dir: dir, dataDir: filepath.Join(dir, "data"), config: config, bin: vmmtest.Binary(t, "kiln")}
	if !namesStore.MatchString(config) {
		n.store = filepath.Join(dir, "store")
	}
	return n
}

// privateStore begins the configuration of a node that has the default store, in its data
// folder. A test's node that names no store gets a folder beside that, and so can upload.
const privateStore = "store = ''\n"

var namesStore = regexp.MustCompile(`(?m)^\s*store\s*=`)

// startNode starts a node of the test's own, with the template "busybox".
func startNode(t testing.TB, config string) *testNode {
	t.Helper()
	n := newNode(t, config)
	n.start(t)
	n.bakeBusybox(t)
	return n
}

var sharedNode struct {
	once sync.Once
	node *testNode
}

// shared returns the node that most tests use.
func shared(t testing.TB) *testNode {
	t.Helper()
	testenv.Guests(t)
	sharedNode.once.Do(func() {
		sharedNode.node = nodeIn(t, scratch, "")
		sharedNode.node.start(t)
		sharedNode.node.bakeBusybox(t)
	})
	n := sharedNode.node
	if n == nil || !n.running() {
		t.Fatal("the shared node is not running")
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the node's log ends with:\n%s", lastLines(n.log(), 15))
		}
	})
	return n
}

func stopShared() {
	if n := sharedNode.node; n != nil {
		n.destroy()
	}
}

// start runs the node and waits until it serves.
func (n *testNode) start(t testing.TB, env ...string) {
	t.Helper()
	check(t, n.tryStart(t, env...))
}

func (n *testNode) tryStart(t testing.TB, env ...string) error {
	t.Helper()
	config, listen := filepath.Join(n.dir, "node.toml"), "127.0.0.1:0"
	if n.url != "" {
		_, listen, _ = strings.Cut(n.url, "://")
	}
	check(t, os.WriteFile(config, []byte(n.settings()), 0o644))
	log := must(os.OpenFile(filepath.Join(n.dir, "node.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644))(t)
	defer log.Close()
	ready := strings.Count(n.log(), "node ready")

	args := append(append([]string{}, n.wrapper...), n.bin, "node", "--config", config, "--data-dir", n.dataDir, "--listen", listen, "--vmm", vmmtest.VMM())
	if kernel := os.Getenv("KILN_TEST_KERNEL"); kernel != "" && !strings.Contains(n.config, "kernel =") {
		args = append(args, "--kernel", kernel)
	}
	args = append(args, n.args...)
	cmd, exited := exec.Command(args[0], args[1:]...), make(chan struct{})
	cmd.Env, cmd.Stdout, cmd.Stderr = append(append(os.Environ(), n.env...), env...), log, log
	check(t, cmd.Start())
	n.process, n.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	eventually(t, func() error {
		if n.running() && strings.Count(n.log(), "node ready") == ready {
			return fmt.Errorf("the node is not ready:\n%s", lastLines(n.log(), 10))
		}
		return nil
	})
	if strings.Count(n.log(), "node ready") == ready {
		return fmt.Errorf("the node exited:\n%s", lastLines(n.log(), 10))
	}
	if n.Client == nil {
		var err error
		n.url, n.key, _, err = node.Locate(n.dataDir)
		check(t, err)
		n.Client = must(api.NewClient(n.url, n.key))(t)
	}
	return nil
}

// settings keeps the guests of a node outside a test world from reaching anything, this
// machine's DNS servers included.
func (n *testNode) settings() string {
	config := n.config
	if strings.Contains(n.bin, "/releases/") {
		config = strings.Replace(config, noStandby, "", 1) // which release 1 does not know
	}
	if n.store != "" && !namesStore.MatchString(config) {
		config = fmt.Sprintf("store = %q\n", "file://"+n.store) + config
	}
	if strings.Contains(config, "[egress]") {
		return config
	}
	return config + "\n[egress]\nallow = []\n"
}

func (n *testNode) running() bool {
	select {
	case <-n.exited:
		return false
	default:
		return n.process != nil
	}
}

// stop signals the node and waits for it to end. Its VMs stay.
func (n *testNode) stop(signal syscall.Signal) {
	if n.running() {
		_ = n.process.Process.Signal(signal)
		<-n.exited
	}
}

// freeze stops the node's process until thaw is called.
func (n *testNode) freeze(t testing.TB) (thaw func()) {
	check(t, n.process.Process.Signal(syscall.SIGSTOP))
	return func() { check(t, n.process.Process.Signal(syscall.SIGCONT)) }
}

// destroy ends the node and its VMs.
func (n *testNode) destroy() {
	n.stop(syscall.SIGKILL)
	killAll(func() []int { return slices.Concat(n.vmms()) })
	n.removeCgroups()
}

func (n *testNode) log() string {
	content, _ := os.ReadFile(filepath.Join(n.dir, "node.log"))
	return string(content)
}

func lastLines(text string, count int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(len(lines)-count, 0):], "\n")
}

func (n *testNode) vmm(t testing.TB) string {
	t.Helper()
	return must(n.Node(t.Context()))(t).Platform.VMM
}

// command prepares the CLI to run against the node.
func (n *testNode) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, n.bin, args...)
	cmd.Env = append(os.Environ(), "KILN_URL="+n.url, "KILN_API_KEY="+n.key)
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// kiln runs the CLI against the node.
func (n *testNode) kiln(t testing.TB, stdin string, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	var out, errOut bytes.Buffer
	cmd := n.command(ctx, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &errOut
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

// restartWith stops the node cleanly and starts it with another configuration.
func (n *testNode) restartWith(t testing.TB, config string) {
	t.Helper()
	n.stop(syscall.SIGTERM)
	n.config = config
	n.start(t)
}
