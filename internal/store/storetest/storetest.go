// Package storetest starts real servers on loopback for tests of the store and of
// keys, and puts faults in front of them.
package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	random "math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"filippo.io/age"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/test/testenv"
)

// S3 starts SeaweedFS until the test ends, and returns what store.Open needs for
// an empty bucket. Append "/NAME" to the URL for further, separate stores. The
// server is slow to start, so share it among subtests. It skips the test outside
// the slow tier.
func S3(t testing.TB) (url string, options store.S3Options) {
	t.Helper()
	testenv.Slow(t)
	dir, ports := t.TempDir(), freePorts(t, 8)
	address := "127.0.0.1:" + ports[0]
	options = store.S3Options{Endpoint: "http://" + address, Region: "us-east-1", AccessKey: rand.Text(), SecretKey: rand.Text()}
	config := writeFile(t, "s3.json", fmt.Sprintf(
		`{"identities":[{"name":"test","credentials":[{"accessKey":%q,"secretKey":%q}],"actions":["Admin","Read","Write","List"]}]}`,
		options.AccessKey, options.SecretKey))
	args := []string{"-logtostderr", "server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-s3", "-s3.config=" + config, "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=100",
		"-volume.minFreeSpace=200MiB", "-volume.preStopSeconds=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"}
	for i, service := range []string{"s3", "master", "volume", "filer"} {
		args = append(args, "-"+service+".port="+ports[2*i], "-"+service+".port.grpc="+ports[2*i+1])
		t.Cleanup(func() {
			// SeaweedFS has no flag to move these.
			_ = os.Remove(fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%s.sock", service, ports[2*i+1]))
		})
	}
	client, err := minio.New(address, &minio.Options{
		Creds: credentials.NewStaticV4(options.AccessKey, options.SecretKey, ""), Region: options.Region, MaxRetries: 1,
	})
	if err != nil {
		t.Fatal(err)
	}
	const bucket = "kiln"
	start(t, dir, "weed", args, func(ctx context.Context) error {
		if exists, _ := client.BucketExists(ctx, bucket); !exists {
			if err := client.MakeBucket(ctx, bucket, minio.MakeBucketOptions{}); err != nil {
				return err
			}
		}
		// A new server takes one write, and then holds the rest while it warms up.
		for range 3 {
			if _, err := client.PutObject(ctx, bucket, "ready", bytes.NewReader(make([]byte, 1<<16)), 1<<16, minio.PutObjectOptions{}); err != nil {
				return err
			}
		}
		return client.RemoveObject(ctx, bucket, "ready", minio.RemoveObjectOptions{})
	})
	return "s3://" + bucket + "/test", options
}

// Vault starts a development Vault until the test ends, and returns a transit key
// in it, with the root token. It skips the test outside the slow tier.
func Vault(t testing.TB) *keyring.VaultConfig {
	t.Helper()
	testenv.Slow(t)
	ports, token := freePorts(t, 2), rand.Text()
	address := "127.0.0.1:" + ports[0]
	config := &keyring.VaultConfig{Address: "http://" + address, Mount: "transit", Key: "kiln", TokenFile: writeFile(t, "token", token+"\n")}
	args := []string{"server", "-dev", "-dev-listen-address=" + address, "-dev-root-token-id=" + token, "-dev-no-store-token"}
	start(t, t.TempDir(), "vault", args, func(ctx context.Context) error {
		// This fails if an earlier round got further, so only the next step counts.
		_, _ = callVault(ctx, config, "sys/mounts/transit", `{"type":"transit"}`)
		_, err := callVault(ctx, config, "transit/keys/kiln", `{}`)
		return err
	})
	return config
}

// VaultWrite posts JSON to a path of Vault's API, such as
// "transit/keys/kiln/rotate", and decodes the answer into reply unless that is nil.
func VaultWrite(t testing.TB, config *keyring.VaultConfig, path, body string, reply any) {
	t.Helper()
	answer, err := callVault(t.Context(), config, path, body)
	if err == nil && reply != nil {
		err = json.Unmarshal(answer, reply)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func callVault(ctx context.Context, config *keyring.VaultConfig, path, body string) ([]byte, error) {
	token, err := os.ReadFile(config.TokenFile)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, config.Address+"/v1/"+path, bytes.NewBufferString(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("X-Vault-Token", string(bytes.TrimSpace(token)))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		return nil, fmt.Errorf("%s: %s: %s", path, response.Status, answer)
	}
	return answer, err
}

// AgeIdentity returns a file with a new age identity.
func AgeIdentity(t testing.TB) string {
	t.Helper()
	identity, err := age.GenerateX25519Identity()
	if err != nil {
		t.Fatal(err)
	}
	return writeFile(t, "identity.txt", fmt.Sprintf("# public key: %s\n%s\n", identity.Recipient(), identity))
}

func writeFile(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// freePorts returns a run of ports, since Vault also takes the one after its own.
// They are below the ephemeral range, so no outgoing connection takes one first.
func freePorts(t testing.TB, n int) []string {
	t.Helper()
	for range 100 {
		var ports []string
		for port := 12000 + 8*random.IntN(1000); len(ports) < n; port++ {
			listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
			if err != nil {
				break
			}
			_ = listener.Close()
			ports = append(ports, strconv.Itoa(port))
		}
		if len(ports) == n {
			return ports
		}
	}
	t.Fatal("found no free ports on loopback")
	return nil
}

// start runs a server in dir until the test ends, and waits until ready succeeds.
func start(t testing.TB, dir, program string, args []string, ready func(context.Context) error) {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	cmd := exec.Command(testenv.Program(t, program), args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	// The server gets none of the user's settings or credentials.
	cmd.Env = []string{"HOME=" + dir, "TMPDIR=" + dir, "PATH=" + os.Getenv("PATH"), "DBUS_SESSION_BUS_ADDRESS=disabled:"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// Pdeathsig fires when the starting thread ends, so keep that thread.
		runtime.LockOSThread()
		defer close(exited)
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-exited
	})
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	for err := ready(ctx); err != nil; err = ready(ctx) {
		select {
		case <-time.After(100 * time.Millisecond):
			continue
		case <-exited:
		case <-ctx.Done():
		}
		output, _ := os.ReadFile(log.Name())
		t.Fatalf("%s did not start: %v\n%s", program, err, output[max(0, len(output)-4000):])
	}
}
