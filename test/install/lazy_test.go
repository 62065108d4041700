package install

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// labBucket has the options of a bucket outside the lab.
const labBucket = "KILN_TEST_BUCKET"

// A sandbox that is fetching lives through a restart and an upgrade of the packaged node.
func TestLazyStartUnderSystemd(t *testing.T) {
	if os.Getenv(inLab) != "" {
		lazyStartUnderSystemd(t)
		return
	}
	wanted(t)
	t.Setenv("KILN_TEST_SLOW", "1")
	_, bucket := storetest.S3(t)
	encoded, err := json.Marshal(bucket)
	check(t, err)
	againInLab(t, "--loopback", bucket.Endpoint[strings.LastIndex(bucket.Endpoint, ":")+1:], "--env", labBucket+"="+string(encoded))
}

func lazyStartUnderSystemd(t *testing.T) {
	var bucket store.S3Options
	check(t, json.Unmarshal([]byte(os.Getenv(labBucket)), &bucket))
	proxy, host := storetest.NewProxy(t, bucket), newLabHost(t)
	host.sh("dpkg -i " + labPackages + "/kiln_1.0_amd64.deb; umask 077; openssl rand -hex 32 >/etc/kiln/secret")
	c := host.configure(fmt.Sprintf("store = \"s3://%s\"\ns3 = { endpoint = %q, access_key = %q, secret_key = %q }\ncluster.secret_file = \"/etc/kiln/secret\"",
		storetest.Bucket, proxy.Options.Endpoint, bucket.AccessKey, bucket.SecretKey))
	w := newWitness(t, c, "firecracker")
	const sum = "sync; echo 3 >/proc/sys/vm/drop_caches; md5sum /dev/shm/random /random"
	want := w.sh(t, "for file in /dev/shm/random /random; do head -c $((24 << 20)) /dev/urandom >$file; done; "+sum)
	_, err := c.Pause(t.Context(), w.id, api.PauseRequest{Wait: api.DurabilityStored})
	check(t, err)
	host.sh("systemctl stop kiln; cd /var/lib/kiln/snapshots; rm -r $(ls -t | head -n 1); systemctl start kiln")
	_, err = c.Resume(t.Context(), w.id, api.ResumeRequest{})
	check(t, err)
	_, err = c.StartProcess(t.Context(), w.id, api.ExecRequest{Shell: "{ " + sum + "; } >/dev/next 2>&1; mv /dev/next /dev/sums"})
	check(t, err)
	proxy.Down()

	pager := host.sh("pgrep -x kiln-pager")
	host.expect("cut -d / -f 2,3 /proc/"+pager+"/cgroup; grep CapPrm /proc/"+pager+"/status", "kiln.slice/kiln-vms.service\nCapPrm:\t0000000000000000")
	for _, change := range []string{"systemctl restart kiln", "dpkg -i " + labPackages + "/kiln_1.1_amd64.deb"} {
		host.sh(change)
		w.awaitFetch(t, "the sandbox to wait for the store after "+change, func(f *api.Fetching) bool { return f != nil && f.Problem != "" })
		host.expect("cat /proc/"+pager+"/comm", "kiln-pager")
	}
	proxy.Up()
	if got := w.sh(t, "until [ -e /dev/sums ]; do sleep 1; done; cat /dev/sums"); got != want {
		t.Errorf("the sandbox has %q, and had %q", got, want)
	}
	w.awaitFetch(t, "the fetch to end", func(f *api.Fetching) bool { return f == nil })

	// This is what a shutdown does to the two units.
	host.expect("systemctl stop kiln-vms; pgrep -x 'firecracker|kiln-pager' || systemctl start kiln", "")
	w.survives(t, "the end of its VM's unit")
	if got := w.sh(t, sum); got != want {
		t.Errorf("after that the sandbox has %q, and had %q", got, want)
	}
}

func (w *witness) awaitFetch(t *testing.T, what string, met func(*api.Fetching) bool) {
	t.Helper()
	eventually(t, what, func(ctx context.Context) error {
		s, err := w.c.GetSandbox(ctx, w.id)
		if err == nil && s.State != api.StateRunning {
			t.Fatalf("waiting for %s, it is %s: %+v", what, s.State, s.Failure)
		}
		if err == nil && !met(s.Fetching) {
			err = fmt.Errorf("its fetch is %+v", s.Fetching)
		}
		return err
	})
}
