package sim

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A guest that reads a wrong byte fails any test; see newHost.

// rot changes a bit in each of some blocks of a file, as a disk would: the
// file's time stays.
func (w *world) rot(path string, from, blocks int64) {
	w.t.Helper()
	c, err := readContent(path)
	w.must(err)
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	w.must(err)
	for at := from; at < min(from+blocks*sparse.Block, c.size); at += sparse.Block {
		var b [1]byte
		w.must(errorOf(f.ReadAt(b[:], at)))
		w.must(errorOf(f.WriteAt([]byte{b[0] ^ 1}, at)))
	}
	w.must(errors.Join(f.Close(), os.Chtimes(path, time.Time{}, c.modified)))
}

// newPack returns the one pack that a sandbox's pause has added to the store.
func (w *world) newPack() (key string, content []byte) {
	w.t.Helper()
	for _, key := range w.keys("tenants/") {
		if content, _, err := w.store.Get(w.ctx(), key); err == nil && !w.first[key] && len(content) > bulk {
			return key, content
		}
	}
	w.fatalf("the store has no new pack")
	return "", nil
}

func TestADamagedPackFailsItsSandboxByName(t *testing.T) {
	// The first half of the pack has the file on the disk, and the second that in memory.
	for name, damage := range map[string]func(w *world, key string, pack []byte) error{
		"a bit of the disk": func(w *world, key string, pack []byte) error {
			pack[len(pack)/3] ^= 1
			return w.store.Put(w.ctx(), key, pack)
		},
		"a bit of the memory": func(w *world, key string, pack []byte) error {
			pack[len(pack)*7/8] ^= 1
			return w.store.Put(w.ctx(), key, pack)
		},
		"it is cut short": func(w *world, key string, pack []byte) error { return w.store.Put(w.ctx(), key, pack[:len(pack)*3/4]) },
		"it is gone":      func(w *world, key string, _ []byte) error { return w.store.Delete(w.ctx(), key) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, lazyPair, 1, func(w *world) {
				f := resumed(w)
				key, pack := w.newPack()
				w.must(damage(w, key, pack))
				f.awaitProblem("damaged")
				f.want("echo kept >/f; cat /f", "kept\n") // it needs none of those blocks yet
				w.wantCode("a pause", errorOf(f.Pause(w.ctx(), f.id, api.PauseRequest{})), api.CodeSnapshotDamaged)
				w.wantCode("the read of a lost block", f.try(sumOfAll), api.CodeSandboxFailed)
				w.awaitFailure(f.to, f.id, "damaged", time.Second)
				err := errorOf(f.Resume(w.ctx(), f.id, api.ResumeRequest{Boot: true}))
				if name == "a bit of the memory" || name == "it is cut short" {
					w.must(err)
					f.want("fsck; cat /f", "kept\n")
				} else {
					w.wantCode("a boot", err, api.CodeSnapshotDamaged)
				}
				f.deleteAll()
			})
		})
	}
}

func TestAPeerIsAskedFirstAndNeverTrusted(t *testing.T) {
	for name, trouble := range map[string]func(w *world, peer *host){
		"sound": nil,
		"lying": func(w *world, peer *host) {
			w.rot(filepath.Join(peer.disk.dir, "snapshots", peer.disk.names("snapshots")[0], vmm.BaseFile), 0, 1<<20)
		},
		"dead":   func(_ *world, peer *host) { peer.crash() },
		"silent": func(w *world, peer *host) { w.network.cut(peer.address, w.hosts[1].address) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, coldPair, 1, func(w *world) {
				var fromStore atomic.Int64
				w.hosts[1].onStore(func(call storetest.Call, _ *storetest.Fate) {
					if readsPack(call) && call.Bytes > 64<<10 { // and so is no index
						fromStore.Add(call.Bytes)
					}
				})
				if time.Sleep(5 * time.Second); trouble != nil { // for gossip to say who has the template
					trouble(w, w.hosts[0])
				}
				f := created(w)
				f.wantWhole()
				f.awaitFetched()
				if bytes := fromStore.Load(); trouble == nil && bytes > 0 || trouble != nil && bytes < bulk/2 {
					w.failf("%d bytes have come from the store", bytes)
				}
			})
		})
	}
}

func TestTheScrubFindsAFlippedBit(t *testing.T) {
	for name, s := range map[string]shape{"and mends it": {nodes: 1, lazy: true}, "and warns of it": lonePrivate} {
		for _, file := range []string{vmm.DiskFile, vmm.MemoryFile} {
			t.Run(name+" in "+file, func(t *testing.T) {
				simulate(t, s, 1, func(w *world) {
					h := w.hosts[0]
					templates := h.disk.names("snapshots")
					g := guest{w, h.api(), w.create(h, api.CreateRequest{})}
					sums := g.shell("head -c99999 /dev/urandom >" + onDisk + "; head -c99999 /dev/urandom >" + inMemory + "; " + sumOfAll)
					w.must(errorOf(g.Pause(w.ctx(), g.id, api.PauseRequest{})))
					time.Sleep(time.Minute)
					h.stop()
					pause := slices.DeleteFunc(h.disk.names("snapshots"), func(id string) bool { return slices.Contains(templates, id) })[0]
					path := filepath.Join(h.disk.dir, "snapshots", pause, file)
					block := func() []byte {
						f, err := os.Open(path)
						w.must(err)
						defer f.Close()
						content := make([]byte, sparse.Block)
						w.must(errorOf(f.ReadAt(content, 64<<10)))
						return content
					}
					sound := block()
					w.rot(path, 64<<10, 1)
					h.start()
					time.Sleep(11 * time.Minute)

					described, err := h.api().Node(w.ctx())
					w.must(err)
					warns := slices.ContainsFunc(described.Warnings, func(warning string) bool { return strings.Contains(warning, path) })
					if mended := bytes.Equal(block(), sound); mended == s.private || warns != s.private {
						w.fatalf("the file is mended: %v; the node warns of %q", mended, described.Warnings)
					}
					if err := errorOf(g.Resume(w.ctx(), g.id, api.ResumeRequest{})); s.private {
						w.wantCode("a resume", err, api.CodeSnapshotDamaged)
					} else {
						w.must(err)
						g.want(sumOfAll, sums)
					}
				})
			})
		}
	}
}
