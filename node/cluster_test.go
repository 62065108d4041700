package node

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
)

func TestAnAppliancesClusterSectionIsChecked(t *testing.T) {
	for section, want := range map[string]string{
		`gossip = ":7946"` + "\njoin = ['kiln.example.com']\nlabels.zone = 'a'\nsecret_file = '/run/kiln/files/secret'": "",
		`join = ["192.0.2.1"]`:                      "needs an address of its own",
		`gossip = "example.com"`:                    "is not an IP address",
		`gossip = ":7946"` + "\npeer_listen = '1'":  "cluster.peer_listen",
		`gossip = ":7946"` + "\nlabels.a = 'b c'":   "is not allowed",
		`gossip = ":7946"` + "\nsecret = 'in here'": `there is no key "cluster.secret"`,
	} {
		text := fmt.Sprintf("operator_key_sha256 = %q\nfiles.secret = 'x'\n[node]\nstore = 's3://kiln/fleet'\n[node.cluster]\n%s", strings.Repeat("0", 64), section)
		if _, err := hostconfig.Parse("host.toml", []byte(text), CheckConfig); (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", section, err, want)
		}
	}
}

func TestTheAddressForPeers(t *testing.T) {
	for gossip, want := range map[string]string{":7946": ":7947", "192.0.2.1": "192.0.2.1:7947", "[::1]:80": "[::1]:81", "::1": "[::1]:7947", "127.0.0.1:0": "127.0.0.1:0"} {
		if got := (ClusterConfig{Gossip: gossip}).peerAddress(); got != want {
			t.Errorf("beside %s: got %s, want %s", gossip, got, want)
		}
	}
}

func TestTheFileOfSecretsIsFollowed(t *testing.T) {
	const one, two = "0123456789abcdef", "ZmVkY2JhOTg3NjU0MzIxMA=="
	config := ClusterConfig{SecretFile: filepath.Join(t.TempDir(), "secret")}
	write := func(text string) {
		t.Helper()
		if err := os.WriteFile(config.SecretFile, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, text := range []string{one + "," + two, "\ufeff" + one + "\r\n" + two + "\r\n", " " + one + ", " + two + "\n\n"} {
		write(text)
		if got, err := config.secrets(); err != nil || !slices.Equal(got, []string{one, two}) {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}

	c, err := cluster.Open(t.Context(), cluster.Config{ID: "a", Gossip: "127.0.0.1:0", Secrets: []string{one}})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	go (&parts{config: Config{Cluster: config}, log: slog.New(slog.DiscardHandler), cluster: c, fleetKey: encryption.NewFleetKey(encryption.FleetKeyConfig{}, nil)}).followSecrets(t.Context())
	for deadline := time.Now().Add(time.Minute); len(c.Keys("test")) != 2; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the second secret was not taken up")
		}
	}
}
