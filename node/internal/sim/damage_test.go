package sim

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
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

// A stale is a sandbox that was paused before its node last started.
type stale struct {
	guest
	host      *host
	dir, sums string
}

func newStale(w *world) stale {
	h := w.hosts[0]
	templates := h.disk.names("snapshots")
	s := stale{guest: guest{w, h.api(), w.create(h, api.CreateRequest{})}, host: h}
	s.sums = s.shell("head -c99999 /dev/urandom >" + onDisk + "; head -c99999 /dev/urandom >" + inMemory + "; " + sumOfAll)
	w.must(errorOf(s.Pause(w.ctx(), s.id, api.PauseRequest{})))
	time.Sleep(time.Minute)
	h.stop()
	h.start()
	h.awaitStart()
	pause := slices.DeleteFunc(h.disk.names("snapshots"), func(id string) bool { return slices.Contains(templates, id) })[0]
	s.dir = filepath.Join(h.disk.dir, "snapshots", pause)
	return s
}

// rotten is within both the large files.
const rotten = 64 << 10

func (s stale) resume() error { return errorOf(s.Resume(s.ctx(), s.id, api.ResumeRequest{})) }

// withAndWithoutACopy runs a test for each large file of a pause, which has a flipped bit.
func withAndWithoutACopy(t *testing.T, test func(s stale, path string, sound content)) {
	for name, private := range map[string]bool{"the store has a copy": false, "there is no copy": true} {
		for _, file := range []string{vmm.DiskFile, vmm.MemoryFile} {
			t.Run(name+"/"+file, func(t *testing.T) {
				simulate(t, shape{nodes: 1, private: private, lazy: true}, 1, func(w *world) {
					s := newStale(w)
					path := filepath.Join(s.dir, file)
					sound, err := readContent(path)
					w.must(err)
					w.rot(path, rotten, 1)
					test(s, path, sound)
				})
			})
		}
	}
}

func TestTheScrubMendsAFlippedBitOrWarns(t *testing.T) {
	withAndWithoutACopy(t, func(s stale, path string, sound content) {
		time.Sleep(11 * time.Minute)
		described, err := s.host.api().Node(s.ctx())
		now, readErr := readContent(path)
		s.must(errors.Join(err, readErr))
		warns := slices.ContainsFunc(described.Warnings, func(warning string) bool { return strings.Contains(warning, path) })
		if mended := maps.EqualFunc(now.data, sound.data, bytes.Equal); mended == s.private || warns != s.private {
			s.fatalf("the file is mended: %v; the node warns of %q", mended, described.Warnings)
		}
		if s.private {
			s.wantCode("a resume", s.resume(), api.CodeSnapshotDamaged)
		} else {
			s.must(s.resume())
			s.want(sumOfAll, s.sums)
		}
	})
}

func TestAColdFileIsCheckedUnderItsVM(t *testing.T) {
	withAndWithoutACopy(t, func(s stale, _ string, _ content) {
		s.host.uncached = func(string) bool { return true }
		if s.must(s.resume()); !s.host.vmmOf(s.id).Paged() {
			s.fatalf("the resume has waited for the check")
		}
		if !s.private {
			s.want(sumOfAll, s.sums)
			return
		}
		s.wantCode("the read of a lost block", s.try(sumOfAll), api.CodeSandboxFailed)
		s.awaitFailure(s.host, s.id, "fails its checksum", time.Second)
	})
}

// The first check leaves its maps, and the next has no doubt about the base disk.
func TestACheckThatIsCutShortHoldsUpNoLaterStart(t *testing.T) {
	simulate(t, shape{nodes: 1, lazy: true}, 1, func(w *world) {
		s := newStale(w)
		s.host.uncached = func(string) bool { return true }
		forks, err := s.Fork(w.ctx(), s.id, api.ForkRequest{})
		w.must(errors.Join(err, s.DeleteSandbox(w.ctx(), forks[0].ID)))
		s.host.crash()
		s.host.uncached = func(name string) bool { return name != vmm.BaseFile }
		s.host.start()
		s.host.awaitStart()
		w.must(s.resume())
		s.want(sumOfAll, s.sums)
	})
}

func TestADamagedOriginFailsOnlyItsSandbox(t *testing.T) {
	for _, damaged := range []string{"", "{}", `{"id":"../snapshots"}`, "\x00\x00"} {
		for _, vm := range []string{"runs", "has ended"} {
			t.Run(fmt.Sprintf("%q of a VM that %s", damaged, vm), func(t *testing.T) {
				simulate(t, lazyPair, 1, func(w *world) {
					other := w.create(w.hosts[1], api.CreateRequest{})
					w.pause(w.hosts[1], other)
					f := resumed(w)
					f.to.onStore(withhold)
					w.must(os.WriteFile(f.to.files(unsettled)[0], []byte(damaged), 0o600))
					if f.to.crash(); vm != "runs" {
						f.to.vms.KillPager()
					}
					f.to.start()
					w.awaitReady()
					f.to.onStore(nil)
					w.awaitFailure(f.to, f.id, "", time.Minute)
					w.wantCode("a boot from a part of a disk", errorOf(f.Resume(w.ctx(), f.id, api.ResumeRequest{Boot: true})), api.CodeSnapshotDamaged)
					w.must(errorOf(f.Resume(w.ctx(), other, api.ResumeRequest{})))
					w.shell(f.to, other, "fsck")
					f.deleteAll()
				})
			})
		}
	}
}
