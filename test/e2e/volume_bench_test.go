package e2e

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// BenchmarkVolumeCreate times a create and a first command: plain, with a volume, and at another size.
func BenchmarkVolumeCreate(b *testing.B) {
	n, all := startNode(b, roomy), figures{}
	v := n.volume(b, api.VolumeRequest{})
	requests := map[string]api.CreateRequest{
		"plain": {}, "volume": mounting(v), "cpus": {Size: api.Size{CPUs: 2}}, "memory": {Size: api.Size{MemoryBytes: 1 << 30}}, "disk": {Size: api.Size{DiskBytes: 20 << 30}},
	}
	for range samples(b, 7) {
		for name, request := range requests {
			n.awaitSpares(b)
			time.Sleep(time.Second)
			began := time.Now()
			s := n.create(b, request)
			s.firstCommand()
			all.add(name+"-ms", time.Since(began).Seconds()*1000)
			s.delete()
		}
	}
	for name := range requests {
		if name != "plain" {
			all.ratio(name+"/plain", name+"-ms", "plain-ms")
		}
	}
	all.report(b)
}

// BenchmarkVolumeFork forks volumes that hold 200 MiB and 2 GiB.
func BenchmarkVolumeFork(b *testing.B) {
	n := startNode(b, roomy)
	var volumes []string
	for _, size := range []int{200, 2048} {
		v := n.volume(b, api.VolumeRequest{})
		s := n.create(b, mounting(v))
		// Each block differs, and yet the guest need not make 2 GiB of random bytes.
		s.sh(fmt.Sprintf("head -c 1048577 /dev/urandom >/tmp/a; cat /tmp/a /tmp/a /tmp/a /tmp/a >/tmp/b; for i in $(seq %d); do cat /tmp/b; done >/v/file", shrunk(b, size)/4))
		s.delete()
		must(n.ForkVolume(b.Context(), v, api.ForkVolumeRequest{Name: n.ownVolume(b, v+"-saved")}))(b)
		volumes = append(volumes, v)
	}
	compareMany(b, 3, [2]string{"200mib", "2gib"}, func(which int) time.Duration {
		name := rand.Text()
		defer func() { check(b, n.DeleteVolume(b.Context(), name)) }()
		return timed(func() { must(n.ForkVolume(b.Context(), volumes[which], api.ForkVolumeRequest{Name: name}))(b) })
	})
}

// BenchmarkVolumeDisk has fio read and write at random, on the private disk and on a volume.
func BenchmarkVolumeDisk(b *testing.B) {
	n := newNode(b, roomy)
	n.start(b)
	n.bakeStorage(b)
	s, all := n.create(b, storageWith(n.volume(b, api.VolumeRequest{}))), figures{}
	for range samples(b, 5) {
		for name, folder := range map[string]string{"own": "/home/user", "volume": "/v"} {
			fields := strings.Split(s.sh("fio --name=kiln --size=32M --bs=64k --rw=randrw --direct=1 --time_based --runtime=5 --minimal --directory="+folder), ";")
			const readKiBs, writtenKiBs = 6, 47
			all.add(name+"-KiB/s", must(strconv.ParseFloat(fields[readKiBs], 64))(b)+must(strconv.ParseFloat(fields[writtenKiBs], 64))(b))
		}
	}
	all.ratio("volume/own", "volume-KiB/s", "own-KiB/s")
	all.report(b)
}

// BenchmarkVolumeShared sends 32 MiB each way: by TCP through the node to a server beside that, and to
// and from a shared volume.
func BenchmarkVolumeShared(b *testing.B) {
	count, w, all := shrunk(b, 32), newWorld(b), figures{}
	go acceptEach(w.listen(b, "203.0.113.10:1"), func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
	go acceptEach(w.listen(b, "203.0.113.10:2"), func(conn net.Conn) { _, _ = conn.Write(make([]byte, count*mib)) })
	n := w.startNode(b, roomy)
	s := n.create(b, mounting(n.volume(b, api.VolumeRequest{Shared: true})))
	dd := fmt.Sprintf("dd bs=1M iflag=fullblock status=none count=%d ", count)
	for range samples(b, 5) {
		for _, step := range [][2]string{
			{"sent", "nc 203.0.113.10 1 -e " + dd + "if=/dev/zero"}, {"written", dd + "if=/dev/zero of=/v/file conv=fsync"},
			{"received", "nc 203.0.113.10 2 -e " + dd + "of=/dev/null"}, {"read", dd + "if=/v/file of=/dev/null"},
		} {
			s.sh("echo 3 >/proc/sys/vm/drop_caches")
			all.add(step[0]+"-MiB/s", float64(count)/timed(func() { s.sh(step[1]) }).Seconds())
		}
	}
	all.ratio("written/sent", "written-MiB/s", "sent-MiB/s")
	all.ratio("read/received", "read-MiB/s", "received-MiB/s")
	all.report(b)
}
