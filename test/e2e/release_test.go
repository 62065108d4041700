package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/test/releases"
	"github.com/kilnvm/kiln/test/testenv"
)

// A sample is the folders data and store as a release left them, for the one tenant of
// sampleTenant, with what its node then said.
type sample struct {
	Time time.Time `json:"time"`
	// Key is the tenant's. FleetSecret is empty for a single node.
	Key         string `json:"key"`
	FleetSecret string `json:"fleet_secret,omitempty"`
	// Answers holds the lines of the operator's answer to each path, as that tenant.
	Answers map[string][]any `json:"answers"`
}

const sampleTenant = "acme"

func (n *testNode) answerTo(t testing.TB, path string) (lines []any) {
	answer := n.ask(t, n.key, http.MethodGet, path, "", "Kiln-Tenant", sampleTenant)
	equal(t, "the status of "+path, answer.status, http.StatusOK)
	for line := range strings.Lines(answer.body) {
		var value any
		check(t, json.Unmarshal([]byte(line), &value))
		lines = append(lines, value)
	}
	return lines
}

// lacking names what now has lost of before. It may have gained fields, and items at the end.
// A template's sizes are those that a host can restore, so they count only on its own platform.
// The end of a retention follows the present settings.
func lacking(before, now, platform any) (lost string) {
	switch before := before.(type) {
	case map[string]any:
		now, _ := now.(map[string]any)
		for name, value := range before {
			if name == "expires_at" || name == "sizes" && !reflect.DeepEqual(before["platform"], platform) {
				continue
			}
			if lost := lacking(value, now[name], platform); lost != "" {
				return "." + name + lost
			}
		}
	case []any:
		now, _ := now.([]any)
		if len(now) < len(before) {
			return fmt.Sprintf(" had %d items, and has %d", len(before), len(now))
		}
		for i, value := range before {
			lost = cmp.Or(lost, lacking(value, now[i], platform))
		}
	default:
		if !reflect.DeepEqual(before, now) {
			return fmt.Sprintf(" was %v, and is %v", before, now)
		}
	}
	return lost
}

// startOn runs a node on the sample in the present folder, at the sample's time.
func (s sample) startOn(t *testing.T, dataDir string) *testNode {
	dir := must(os.Getwd())(t)
	config := fmt.Sprintf("store = 'file://%s/store'\n[tenants.%s.key]\nage_identity = 'tenant.key'\n", dir, sampleTenant)
	if s.FleetSecret != "" {
		check(t, os.WriteFile("fleet.secret", []byte(s.FleetSecret), 0o600))
		config += "[cluster]\ngossip = '127.0.0.1:0'\nsecret_file = 'fleet.secret'\n"
	}
	n, ago := nodeIn(t, t.TempDir(), config), time.Since(s.Time)
	n.dataDir = filepath.Join(dir, dataDir)
	t.Cleanup(n.removeCgroups)
	n.startHere(t, func() time.Time { return time.Now().Add(-ago) })
	return n
}

func TestWhatAReleaseStoredStillOpens(t *testing.T) {
	testenv.Guests(t)
	found := must(fs.Glob(releases.Files, "*/*/sample.json"))(t)
	if len(found) == 0 {
		t.Fatal("there are no samples")
	}
	for _, path := range found {
		t.Run(filepath.Dir(path), func(t *testing.T) {
			enterCopy := func(t *testing.T) {
				t.Chdir(t.TempDir())
				check(t, os.CopyFS(".", must(fs.Sub(releases.Files, filepath.Dir(path)))(t)))
			}
			enterCopy(t)
			var s sample
			check(t, json.Unmarshal(must(os.ReadFile("sample.json"))(t), &s))
			wantSnapshotsWhole(t)
			t.Run("its node", func(t *testing.T) {
				n := s.startOn(t, "data")
				equal(t, "the answer to the tenant's key", n.ask(t, s.Key, http.MethodGet, "/v1/node", "").status, http.StatusOK)
				platform := n.answerTo(t, "/v1/node")[0].(map[string]any)["platform"].(map[string]any)
				for path, before := range s.Answers {
					if lost := lacking(before, n.answerTo(t, path), platform); lost != "" {
						t.Errorf("%s%s", path, lost)
					}
				}
			})
			if s.FleetSecret == "" {
				return
			}
			t.Run("a new node with only the store", func(t *testing.T) {
				enterCopy(t)
				n := s.startOn(t, "empty")
				id := s.Answers["/v1/sandboxes"][0].(map[string]any)["sandboxes"].([]any)[0].(map[string]any)["id"].(string)
				for path, want := range map[string]string{"/v1/templates": busybox, "/v1/secrets": "TOKEN", "/v1/sandboxes/" + id: `"paused"`} {
					wantText(t, n.ask(t, s.Key, http.MethodGet, path, "").body, want)
				}
			})
		})
	}
}

// wantSnapshotsWhole compares each local snapshot with its copy in the store.
func wantSnapshotsWhole(t *testing.T) {
	objects := must(store.Open("file://"+must(filepath.Abs("store"))(t), store.S3Options{}))(t)
	stored := chunkstore.New(objects, must(keyring.New(map[string]keyring.Config{sampleTenant: {AgeIdentity: "tenant.key"}}))(t))
	local := must(filepath.Glob("data/snapshots/*"))(t)
	if len(local) < 4 {
		t.Fatalf("the sample has only the snapshots %v", local)
	}
	for _, dir := range local {
		s, fetched := must(snapshot.Open(dir))(t), t.TempDir()
		check(t, s.Check(s.HasMemory()))
		check(t, stored.Download(t.Context(), sampleTenant, filepath.Base(dir), fetched))
		for name := range s.Sizes {
			if !bytes.Equal(must(os.ReadFile(filepath.Join(dir, name)))(t), must(os.ReadFile(filepath.Join(fetched, name)))(t)) {
				t.Errorf("the store has another %s of %s", name, dir)
			}
		}
	}
}
