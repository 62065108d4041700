package e2e

import (
	"crypto/rand"
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/workloads"
)

const storage = "storage"

// bakeStorage builds a template that has git, SQLite and fio. Each build of it is a newer one.
func (n *testNode) bakeStorage(t testing.TB) *api.Template {
	t.Helper()
	request := api.BuildRequest{Name: storage, Start: "true " + rand.Text(), Size: api.Size{MemoryBytes: 384 << 20}}
	return must(n.bake(t, request, must(workloads.Storage(t.Context()))(t)))(t)
}

func storageWith(volume string) api.CreateRequest {
	request := mounting(volume)
	request.Template = storage
	return request
}

// fio writes blocks in random order with a checksum in each, and reads them back.
const fio = "fio --name=kiln --directory=/v --size=8M --bs=64k --rw=randwrite --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/tmp/fio.log "

// startFio runs that again and again, with one open file. The result stops it, and checks that it has
// found nothing wrong.
func (b box) startFio() (wantRight func(box)) {
	b.start(api.ExecRequest{Shell: fio + "--loops=1000000 --direct=1 --verify_backlog=16 --rate_iops=40; echo $? >/tmp/ended"})
	b.sh("until [ -s /v/kiln.0.0 ] || [ -e /tmp/ended ]; do sleep 0.2; done")
	return func(b box) {
		b.t.Helper()
		b.expect(`sleep 2; [ ! -e /tmp/ended ] || cat /tmp/fio.log
			pkill -INT -ox fio; until [ -e /tmp/ended ]; do sleep 0.2; done; grep -o 'err= *[0-9]*' /tmp/fio.log; grep -c 'READ:' /tmp/fio.log`, "err= 0\n1")
	}
}

func TestFleetVolumes(t *testing.T) {
	longFleetTest(t)
	f := newFleet(t, "", "")
	f.start(t)
	a, b := f.a, f.b
	older := a.bakeStorage(t)

	stage(t, "a repository and a database", func(t *testing.T) {
		v := a.volume(t, api.VolumeRequest{})
		first := a.createHere(t, storageWith(v))
		commit := first.sh(`set -e; cd /v; git init -q repo; cd repo; cp -r /usr/share/git-core .; git add .
			git -c user.name=test -c user.email=test@a.test commit -qm first; git rev-parse HEAD`)
		// The database is still open, with a transaction under way, when its sandbox goes.
		first.start(api.ExecRequest{Shell: `{ echo "pragma journal_mode=wal; create table t as select value, randomblob(200) from generate_series(1, 5000);
			pragma cache_size=5; begin; delete from t;"; echo ".shell touch /tmp/begun"; sleep 1d; } | sqlite3 /v/data.db`})
		first.sh("until [ -e /tmp/begun ]; do sleep 0.2; done")
		first.delete()

		newer := a.bakeStorage(t)
		second := b.own(t, b.createHere(t, storageWith(v)).Sandbox)
		if second.BuildID != newer.BuildID || newer.BuildID == older.BuildID {
			t.Fatalf("the second sandbox is of the build %s", second.BuildID)
		}
		second.expect(`cd /v/repo && git fsck --strict && git status --short && git rev-parse HEAD
			sqlite3 /v/data.db 'pragma integrity_check; select count(*) from t'`, commit+"\nok\n5000")
	})

	stage(t, "fio", func(t *testing.T) {
		v := a.volume(t, api.VolumeRequest{})
		s := a.createHere(t, storageWith(v))
		wantRight := s.startFio()
		s.cycle()
		child := s.fork(1)[0]
		wantRight(child)
		child.delete()
		check(t, a.DeleteVolume(t.Context(), child.Volumes[0].Volume))

		a.stop(syscall.SIGKILL)
		a.start(t)
		f.awaitMembers(t)
		s.pause(stored)
		s = b.resumeHere(t, s)
		b.stop(syscall.SIGKILL) // while it may be fetching
		b.start(t)
		f.awaitMembers(t)
		wantRight(s)

		// What is synced outlives a loss of power.
		s.sh(fio + "--end_fsync=1")
		b.kill()
		b.start(t)
		f.awaitMembers(t)
		s.await(api.StateFailed)
		s.delete()
		a.own(t, a.createHere(t, storageWith(v)).Sandbox).sh(fio + "--verify_only || { cat /tmp/fio.log; false; }")
	})

	stage(t, "a shared volume", func(t *testing.T) {
		v := a.volume(t, api.VolumeRequest{Shared: true})
		near, far := a.own(t, a.createHere(t, storageWith(v)).Sandbox), a.own(t, b.createHere(t, storageWith(v)).Sandbox)
		equal(t, "the server's node", must(b.GetVolume(t.Context(), v))(t).Serving, a.id)
		for round := range 3 {
			near.sh(fmt.Sprintf("echo near >/v/near%d; echo %[1]d >/v/round", round))
			far.expect(fmt.Sprintf("cat /v/near%d /v/round; echo far >>/v/round", round), fmt.Sprint("near\n", round))
			near.expect("cat /v/round", fmt.Sprint(round, "\nfar"))
		}
		equal(t, "a file, through the other node's API", b.volumeFile(t, v, "/round"), "2\nfar")
		must(b.WriteVolumeFile(t.Context(), v, "/large", io.LimitReader(rand.Reader, 3<<20), api.NewEntry{}))(t)
		b.cli(t, "volume", "cp", project(t, map[string]string{"deep/copied": "copied"})+"/.", v+":/")
		near.expect("wc -c </v/large; cat /v/deep/copied", "3145728\ncopied")

		// A drain moves one sandbox, and the server.
		wantRight := far.startFio()
		if _, err := b.drain(t, a); err != nil {
			t.Fatal(err)
		}
		wantRight(far)
		near.expect("cat /v/round", "2\nfar")
		equal(t, "the server's node after a drain", must(b.GetVolume(t.Context(), v))(t).Serving, b.id)
	})
}
