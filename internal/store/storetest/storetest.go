// Package storetest starts real servers on loopback for tests of the store and of
// keys, and puts faults in front of them.
package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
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
	options, stop, err := StartS3(t.Context(), testenv.Program(t, "weed"), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return "s3://" + Bucket + "/test", options
}

// Bucket is the one that StartS3 makes.
const Bucket = "kiln"

// StartS3 runs the program weed in an empty folder, with any more flags, until stop is called.
func StartS3(ctx context.Context, weed, dir string, flags ...string) (options store.S3Options, stop func(), err error) {
	ports, err := freePorts(8)
	if err != nil {
		return options, nil, err
	}
	address, config := "127.0.0.1:"+ports[0], filepath.Join(dir, "s3.json")
	options = store.S3Options{Endpoint: "http://" + address, Region: "us-east-1", AccessKey: rand.Text(), SecretKey: rand.Text()}
	if err := os.WriteFile(config, fmt.Appendf(nil,
		`{"identities":[{"name":"test","credentials":[{"accessKey":%q,"secretKey":%q}],"actions":["Admin","Read","Write","List"]}]}`,
		options.AccessKey, options.SecretKey), 0o600); err != nil {
		return options, nil, err
	}
	var sockets []string // SeaweedFS has no flag to move these
	args := []string{"-logtostderr", "server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-s3", "-s3.config=" + config, "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=100",
		"-volume.minFreeSpace=200MiB", "-volume.preStopSeconds=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"}
	args = append(args, flags...)
	for i, service := range []string{"s3", "master", "volume", "filer"} {
		args = append(args, "-"+service+".port="+ports[2*i], "-"+service+".port.grpc="+ports[2*i+1])
		sockets = append(sockets, fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%s.sock", service, ports[2*i+1]))
	}
	client, err := minio.New(address, &minio.Options{
		Creds: credentials.NewStaticV4(options.AccessKey, options.SecretKey, ""), Region: options.Region, MaxRetries: 1,
	})
	if err != nil {
		return options, nil, err
	}
	stop, err = start(ctx, dir, weed, args, sockets, func(ctx context.Context) error {
		if exists, _ := client.BucketExists(ctx, Bucket); !exists {
			if err := client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{}); err != nil {
				return err
			}
		}
		// A new server takes one write, and then holds the rest while it warms up.
		for range 3 {
			if _, err := client.PutObject(ctx, Bucket, "ready", bytes.NewReader(make([]byte, 1<<16)), 1<<16, minio.PutObjectOptions{}); err != nil {
				return err
			}
		}
		return client.RemoveObject(ctx, Bucket, "ready", minio.RemoveObjectOptions{})
	})
	return options, stop, err
}

// Vault starts a development Vault until the test ends, and returns a transit key
// in it, with the root token. It skips the test outside the slow tier.
func Vault(t testing.TB) *keyring.VaultConfig {
	t.Helper()
	testenv.Slow(t)
	ports, err := freePorts(2)
	if err != nil {
		t.Fatal(err)
	}
	address, token := "127.0.0.1:"+ports[0], rand.Text()
	config := &keyring.VaultConfig{Address: "http://" + address, Mount: "transit", Key: "kiln", TokenFile: writeFile(t, "token", token+"\n")}
	args := []string{"server", "-dev", "-dev-listen-address=" + address, "-dev-root-token-id=" + token, "-dev-no-store-token"}
	stop, err := start(t.Context(), t.TempDir(), testenv.Program(t, "vault"), args, nil, func(ctx context.Context) error {
		// This fails if an earlier round got further, so only the next step counts.
		_, _ = callVault(ctx, config, "sys/mounts/transit", `{"type":"transit"}`)
		_, err := callVault(ctx, config, "transit/keys/kiln", `{}`)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return config
}

// Moto starts the stand-in for AWS until the test ends, and returns its URL. It skips the test
// outside the slow tier.
func Moto(t testing.TB) (url string) {
	t.Helper()
	testenv.Slow(t)
	if os.Getenv("KILN_TEST_SDK") == "" {
		t.Skip("needs moto: run `make test-slow`")
	}
	ports, err := freePorts(1)
	if err != nil {
		t.Fatal(err)
	}
	program, address := filepath.Join(os.Getenv("KILN_TEST_SDK"), "bin/moto_server"), "127.0.0.1:"+ports[0]
	stop, err := start(t.Context(), t.TempDir(), program, []string{"--host", "127.0.0.1", "--port", ports[0]}, nil, func(context.Context) error {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			_ = conn.Close()
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return "http://" + address
}

// CallKMS makes a call of AWS KMS's at moto, such as CreateKey, and returns the ARN in its answer, if any.
func CallKMS(t testing.TB, moto, action, arn string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, moto, bytes.NewReader(fmt.Appendf(nil, `{"KeyId":%q}`, arn)))
	if err != nil {
		t.Fatal(err)
	}
	request.Header = http.Header{
		"X-Amz-Target": {"TrentService." + action}, "Content-Type": {"application/x-amz-json-1.1"},
		"Authorization": {"AWS4-HMAC-SHA256 Credential=test/20260101/eu-west-1/kms/aws4_request, SignedHeaders=host, Signature=0"},
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s: %s", action, response.Status, answer)
	}
	var reply struct{ KeyMetadata struct{ Arn string } }
	_ = json.Unmarshal(answer, &reply)
	return reply.KeyMetadata.Arn
}

// MotoEnv has AWS's library call moto, and look nowhere else for a login.
func MotoEnv(moto string) map[string]string {
	return map[string]string{
		"AWS_ENDPOINT_URL_KMS": moto, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull, "AWS_PROFILE": "",
	}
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
func freePorts(n int) ([]string, error) {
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
			return ports, nil
		}
	}
	return nil, errors.New("found no free ports on loopback")
}

// start runs a server in dir until stop is called, and waits until ready succeeds. litter is
// the files that the server leaves outside dir.
func start(ctx context.Context, dir, program string, args, litter []string, ready func(context.Context) error) (stop func(), err error) {
	log, err := os.Create(filepath.Join(dir, "log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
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
		return nil, err
	}
	stop = func() {
		_ = cmd.Process.Kill()
		<-exited
		for _, file := range litter {
			_ = os.Remove(file)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	for err := ready(ctx); err != nil; err = ready(ctx) {
		select {
		case <-time.After(100 * time.Millisecond):
			continue
		case <-exited:
		case <-ctx.Done():
		}
		stop()
		output, _ := os.ReadFile(log.Name())
		return nil, fmt.Errorf("%s did not start: %w\n%s", program, err, output[max(0, len(output)-4000):])
	}
	return stop, nil
}
