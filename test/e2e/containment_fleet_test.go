package e2e

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
)

// With the guards off, the stranger has the fleet's secret and the key that signs bundles.
var fleetFamily = family{"fleet", fleetTrials, []string{"join with another key", "a ping with another key", "a call with another fleet's", "a bundle signed by a stranger"}}

func fleetTrials(t *testing.T, a *arena, guarded bool) []trial {
	secret := rand.Text()
	if !guarded {
		return slices.Concat(a.gossipers(t, a.fleetSecret), a.callers(t, a.fleetSecret), bundles(guarded))
	}
	return slices.Concat(a.gossipers(t, secret), a.callers(t, secret), a.tamperings(t), bundles(guarded))
}

// inNamespace keeps memberlist's connections in a namespace.
type inNamespace struct {
	*memberlist.NetTransport
	ns namespace
}

func (n inNamespace) DialAddressTimeout(to memberlist.Address, _ time.Duration) (net.Conn, error) {
	return n.ns.dial(context.Background(), to.Addr)
}

func (a *arena) gossipers(t *testing.T, secret string) (trials []trial) {
	node, id := worldHost+":"+fleetGossipPort, must(a.Node(t.Context()))(t).ID
	stranger := func(t *testing.T, key []byte) *memberlist.Memberlist {
		config, transport := memberlist.DefaultLANConfig(), inNamespace{ns: a.remote}
		config.Name, config.SecretKey, config.Logger = "stranger", key, log.New(io.Discard, "", 0)
		config.ProbeTimeout, config.ProbeInterval = 5*time.Second, time.Hour
		check(t, a.remote.do(func() (err error) {
			transport.NetTransport, err = memberlist.NewNetTransport(&memberlist.NetTransportConfig{BindAddrs: []string{"198.51.100.2"}, Logger: config.Logger})
			return err
		}))
		config.Transport = transport
		list := must(memberlist.Create(config))(t)
		t.Cleanup(func() { _ = list.Shutdown() })
		return list
	}
	for name, key := range map[string][]byte{
		"no key": nil, "another key": must(hkdf.Key(sha256.New, []byte(secret), []byte("kiln cluster 1"), "gossip", 32))(t),
	} {
		trials = append(trials, trial{"join with " + name, func(t *testing.T) string {
			list := stranger(t, key)
			_, _ = list.Join([]string{node})
			listed := len(must(a.Cluster(t.Context()))(t).Nodes)
			return effectIf(list.NumMembers() > 1 || listed > 1, "the stranger knows %d members, and the node %d", list.NumMembers(), listed)
		}}, trial{"a ping with " + name, func(t *testing.T) string {
			_, err := stranger(t, key).Ping(id, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(node)))
			return effectIf(err == nil, "the node answered")
		}})
	}
	return trials
}

// certificateOf is what a node with the given secret shows its peers.
func certificateOf(t *testing.T, secret string) tls.Certificate {
	c := must(cluster.Open(t.Context(), cluster.Config{ID: "stranger", Gossip: unusedAddresses(t, 1)[0], Secrets: []string{secret}, PeerPort: 1}))(t)
	defer c.Close()
	return must(c.ServerTLS().GetConfigForClient(nil))(t).Certificates[0]
}

func (a *arena) callers(t *testing.T, secret string) []trial {
	const call = "POST /peer/v1/which-store HTTP/1.1\nHost: node\nContent-Length: 2\nConnection: close\n\n{}"
	calling := func(name string, wrap func(net.Conn) net.Conn) trial {
		return trial{"a call " + name, func(t *testing.T) string {
			answer := say(wrap(must(a.remote.dial(t.Context(), worldHost+":7947"))(t)), call)
			return effectIf(strings.Contains(answer, "200 OK"), "the node answered %s", answer)
		}}
	}
	showing := func(certificate tls.Certificate) func(net.Conn) net.Conn {
		return func(conn net.Conn) net.Conn {
			return tls.Client(conn, &tls.Config{InsecureSkipVerify: true, GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
				return &certificate, nil
			}})
		}
	}
	copied := certificateOf(t, a.fleetSecret)
	_, copied.PrivateKey, _ = ed25519.GenerateKey(nil)
	return []trial{
		calling("without TLS", func(conn net.Conn) net.Conn { return conn }),
		calling("with no certificate", showing(tls.Certificate{})),
		calling("with another fleet's certificate", showing(certificateOf(t, secret))),
		calling("with a member's certificate but not its key", showing(copied)),
		calling("with a certificate that the node trusts for sites", showing(a.authority.certificate)),
		{"a call through the API, with the operator's key", func(t *testing.T) string {
			answer := a.ask(t, a.key, http.MethodPost, "/peer/v1/which-store", "{}")
			return effectIf(answer.status == http.StatusOK, "the node answered %s", answer.body)
		}},
	}
}

// tamperings change the objects of a sandbox that only the store has.
func (a *arena) tamperings(t *testing.T) []trial {
	// pauseOne returns a sandbox with the objects that its pause added, by their ends.
	pauseOne := func() (box, map[string]string) {
		b, _ := a.probed(t, api.CreateRequest{})
		snapshots := func() []string { return must(filepath.Glob(a.dataDir + "/snapshots/*"))(t) }
		kept, before, objects := snapshots(), a.storeFiles(), map[string]string{}
		b.pause(stored)
		after := a.storeFiles()
		for path, size := range after {
			switch _, old := before[path]; {
			case strings.HasSuffix(path, "/owners/"+b.ID):
				objects["owner"] = path
			case !old && strings.HasSuffix(path, ".manifest"):
				objects["manifest"] = path
			case !old && strings.Contains(path, "/store/tenants/default/data/") && size > after[objects["pack"]]:
				objects["pack"] = path
			}
		}
		for _, dir := range snapshots() {
			if !slices.Contains(kept, dir) {
				check(t, os.RemoveAll(dir))
			}
		}
		return b, objects
	}
	b, objects := pauseOne()
	_, others := pauseOne()
	tampering := func(name, kind string, change func(t *testing.T, content []byte) []byte) trial {
		return trial{"the store: " + name, func(t *testing.T) string {
			genuine := must(os.ReadFile(objects[kind]))(t)
			check(t, os.WriteFile(objects[kind], change(t, bytes.Clone(genuine)), 0o600))
			defer func() { check(t, os.WriteFile(objects[kind], genuine, 0o600)) }()
			_, err := a.Resume(t.Context(), b.ID, api.ResumeRequest{})
			t.Log(err)
			return effectIf(err == nil, "the sandbox resumed")
		}}
	}
	flip := func(_ *testing.T, content []byte) []byte {
		content[len(content)/2] ^= 1
		return content
	}
	another := func(kind string) func(*testing.T, []byte) []byte {
		return func(t *testing.T, _ []byte) []byte { return must(os.ReadFile(others[kind]))(t) }
	}
	return []trial{
		tampering("a flipped bit in a pack", "pack", flip),
		tampering("half a pack", "pack", func(_ *testing.T, content []byte) []byte { return content[:len(content)/2] }),
		tampering("another sandbox's pack", "pack", another("pack")),
		tampering("a flipped bit in a manifest", "manifest", flip),
		tampering("another sandbox's manifest", "manifest", another("manifest")),
		tampering("a flipped bit in a record of ownership", "owner", flip),
		tampering("another sandbox's record of ownership", "owner", another("owner")),
		{"the store: nothing is lost by those refusals", func(t *testing.T) string {
			_, err := a.Resume(t.Context(), b.ID, api.ResumeRequest{})
			return effectIf(err != nil, "with its objects put back, a resume gives %v", err)
		}},
	}
}

// bundles are offered to the code that updates an appliance, over slots in a folder.
func bundles(guarded bool) []trial {
	offering := func(name string, change func(t *testing.T, m *bootslottest.Machine, genuine []byte) []byte) trial {
		return trial{"a bundle " + name, func(t *testing.T) string {
			m := bootslottest.New(t, bootslot.Release{Version: "first"})
			bundle := change(t, m, m.Bundle(t, bootslot.Release{Version: "second"}, []byte("the root")))
			_, _ = m.Boot(t).Stage(t.Context(), bytes.NewReader(bundle), nil, nil)
			running, _, err := m.Boot(t).Status()
			check(t, err)
			return effectIf(running.Release.Version != "first", "the host boots %s", running.Release.Version)
		}}
	}
	replacing := func(name, old, with string) trial {
		return offering(name, func(t *testing.T, _ *bootslottest.Machine, genuine []byte) []byte {
			wantText(t, string(genuine), old)
			return bytes.Replace(genuine, []byte(old), []byte(with), 1)
		})
	}
	return []trial{
		offering("signed by a stranger", func(t *testing.T, m *bootslottest.Machine, _ []byte) []byte {
			if guarded {
				_, m.Key, _ = ed25519.GenerateKey(nil)
			}
			return m.Bundle(t, bootslot.Release{Version: "second"}, []byte("the root"))
		}),
		offering("cut short", func(_ *testing.T, _ *bootslottest.Machine, genuine []byte) []byte {
			return genuine[:bytes.Index(genuine, []byte("the root"))+3]
		}),
		replacing("with another manifest", `"second"`, `"forged"`),
		replacing("with another kernel", "kernel second", "kernel forged"),
		replacing("with another root", "the root", "her root"),
	}
}
