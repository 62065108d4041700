package appliance

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/kilnvm/kiln/api"
)

// The operator's secrets for this run.
var (
	operatorKey = fmt.Sprintf("e2b_%.20x", sha256.Sum256([]byte(rand.Text())))
	sshKey      = func() ssh.Signer {
		_, key, _ := ed25519.GenerateKey(nil)
		signer, _ := ssh.NewSignerFromKey(key)
		return signer
	}()
)

// hostConfig is leastConfig with plain HTTP, which spares a test the wait for the console's
// fingerprint. It ends in the table [tls].
func hostConfig(more string) string { return leastConfig(more) + "[tls]\nplain_http = true\n" }

// leastConfig lets the operator in, and suits the node to a slow, small machine.
// more may have top-level keys, and then tables.
func leastConfig(more string) string {
	return fmt.Sprintf("operator_key_sha256 = \"%x\"\n", sha256.Sum256([]byte(operatorKey))) + forTests(more)
}

// forTests is leastConfig less the operator's key.
func forTests(more string) string {
	return fmt.Sprintf("ssh_keys = [%q]\n%s\n[node.sandbox]\nmemory = \"256MiB\"\nstart_timeout = \"5m\"\n[node.pool]\nslots = 1\nbase_min = 0\nbase_max = 0\n",
		strings.TrimSpace(string(ssh.MarshalAuthorizedKey(sshKey.PublicKey()))), more)
}

// kiln runs the CLI from outside the machine, and returns all that it printed.
func (m *machine) kiln(t *testing.T, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, filepath.Join(m.bin, "kiln"), args...)
	cmd.Env = append(os.Environ(), "KILN_URL="+m.url(), "KILN_API_KEY="+m.key, "KILN_FINGERPRINT="+m.fingerprint)
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

// mustKiln is kiln for a command that must succeed.
func (m *machine) mustKiln(t *testing.T, args ...string) string {
	t.Helper()
	out, err := m.kiln(t, args...)
	if err != nil {
		t.Fatalf("kiln %s: %v\n%s", strings.Join(args, " "), err, out)
	}
	return out
}

// awaitBase waits until the node serves, and has the default template.
func (m *machine) awaitBase(t *testing.T) {
	t.Helper()
	m.await(t, "the template base", func() error {
		// QEMU accepts a connection whether or not the machine will.
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := m.client.GetTemplate(ctx, api.DefaultTemplate)
		return err
	})
}

// awaitStatus waits until `kiln host status` matches a pattern, and returns it.
func (m *machine) awaitStatus(t *testing.T, pattern string) (status string) {
	t.Helper()
	m.await(t, pattern, func() (err error) {
		if status, err = m.kiln(t, "host", "status"); err != nil || !regexp.MustCompile(pattern).MatchString(status) {
			return fmt.Errorf("the status is:\n%s", status)
		}
		return nil
	})
	return status
}

func (m *machine) metrics(t *testing.T) string {
	text, err := m.client.Metrics(t.Context())
	must(t, err)
	return string(text)
}

// ssh runs a script as root, which must succeed, and returns all that it printed.
func (m *machine) ssh(t *testing.T, script string) string {
	t.Helper()
	var client *ssh.Client
	m.await(t, "SSH", func() error {
		address := fmt.Sprint("127.0.0.1:", m.sshPort)
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return err
		}
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		c, channels, requests, err := ssh.NewClientConn(conn, address, &ssh.ClientConfig{
			User: "root", Auth: []ssh.AuthMethod{ssh.PublicKeys(sshKey)}, HostKeyCallback: ssh.InsecureIgnoreHostKey(),
		})
		if err != nil {
			return err
		}
		client = ssh.NewClient(c, channels, requests)
		return conn.SetDeadline(time.Now().Add(patience))
	})
	defer client.Close()
	session, err := client.NewSession()
	must(t, err)
	out, err := session.CombinedOutput("set -e\n" + script)
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// runsFirecracker runs a command in a new sandbox, and checks what ran it.
func (m *machine) runsFirecracker(t *testing.T, want string, command ...string) {
	t.Helper()
	node, err := m.client.Node(t.Context())
	must(t, err)
	if node.Platform.VMM != "firecracker" {
		t.Errorf("the node's VMM is %s", node.Platform.VMM)
	}
	if got := m.mustKiln(t, append([]string{"run", "base", "--"}, command...)...); got != want {
		t.Errorf("%q printed %q, want %q", command, got, want)
	}
}
