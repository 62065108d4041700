package e2e

import (
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestLazyVolumesAndDisksThatGrow(t *testing.T) {
	f, _ := newBallastFleet(t)
	first := f.join(t)
	written, read := first.volume(t, api.VolumeRequest{}), "read"
	b := first.createHere(t, api.CreateRequest{Template: ballast, Volumes: mounting(written).Volumes})
	sum := b.sh("head -c 40000000 /dev/urandom | tee /v/file | md5sum")
	b.delete()
	must(first.ForkVolume(t.Context(), written, api.ForkVolumeRequest{Name: read}))(t)
	first.leave()

	second := f.join(t)
	f.throttle(t, slowly)
	b = second.createHere(t, api.CreateRequest{Template: ballast, Size: api.Size{DiskBytes: 20 << 30}, Volumes: []api.Mount{
		{Volume: written, Path: "/v"}, {Volume: read, Path: "/r", ReadOnly: true},
	}})
	f.throttle(t, dripping)
	size := api.Size{CPUs: 2, MemoryBytes: 512 << 20, DiskBytes: 30 << 30}
	check(t, b.wantFetching().tryResize(size))
	b.wantFetching().sh("fallocate -l 25G /large; echo far >/far; echo new >/v/new; sync; rm /large")
	f.lift()
	b.cycle()
	b.wantSize(size)
	b.verify()
	b.expect("md5sum </v/file; md5sum </r/file; cat /far /v/new", sum+"\n"+sum+"\nfar\nnew")
	b.delete()
	equal(t, "the file that was written meanwhile", second.volumeFile(t, written, "/new"), "new")
}
