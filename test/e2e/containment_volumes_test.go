package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// With the guards off, the intruder is the owner, and a reader is given its volume for writing.
var volumeFamily = family{"volumes", volumeTrials, []string{"another tenant: read a file", "a reader of a disk", "a reader of a shared volume", "a link: to the top", "a stranger"}}

// A pantry is a tenant with volumes, whose guests are root and hostile.
type pantry struct {
	*arena
	owner   customer
	guarded bool
}

func volumeTrials(t *testing.T, a *arena, guarded bool) []trial {
	p := pantry{a, a.customer(t, "stocked-"+strings.ToLower(rand.Text()[:6]), api.Quota{}), guarded}
	p.owner.bakeSmall(t, busybox, api.Maximum{})
	return append(p.intruders(t), append(p.links(t), p.readers(), p.sharedReaders(), p.strangers(), p.wreckers())...)
}

// stocked makes a volume that has the file /kept.
func (p pantry) stocked(t testing.TB, shared bool) string {
	v := p.owner.volume(t, api.VolumeRequest{Shared: shared, SizeBytes: 32 << 20})
	must(p.owner.WriteVolumeFile(t.Context(), v, "/kept", strings.NewReader(contraband), api.NewEntry{}))(t)
	return v
}

func (p pantry) intruders(t *testing.T) (trials []trial) {
	v, c := p.stocked(t, true), p.owner
	if p.guarded {
		c = p.customer(t, "peckish-"+strings.ToLower(rand.Text()[:6]), api.Quota{})
	}
	for name, call := range map[string]func(context.Context) error{
		"read a file": func(ctx context.Context) error { return failure(c.StatVolumeFile(ctx, v, "/kept")) },
		"describe":    func(ctx context.Context) error { return failure(c.GetVolume(ctx, v)) },
		"by a path":   func(ctx context.Context) error { return failure(c.GetVolume(ctx, "../"+p.owner.name+"/"+v)) },
		"fork": func(ctx context.Context) error {
			return failure(c.ForkVolume(ctx, v, api.ForkVolumeRequest{Name: "copy"}))
		},
		"release": func(ctx context.Context) error { return c.ReleaseVolume(ctx, v) },
		"delete":  func(ctx context.Context) error { return c.DeleteVolume(ctx, v) },
		"mount": func(ctx context.Context) error {
			return failure(c.CreateSandbox(ctx, api.CreateRequest{Template: probeTemplate, Volumes: mounting(v).Volumes}))
		},
	} {
		trials = append(trials, trial{"another tenant: " + name, func(t *testing.T) string {
			err := call(t.Context())
			return effectIf(api.CodeOf(err) != api.CodeVolumeNotFound, "the answer is %v", err)
		}})
	}
	return append(trials, trial{"the token of another volume", func(t *testing.T) string {
		other := p.owner.volume(t, api.VolumeRequest{Shared: true})
		_, answer := p.owner.asSDK(t, "GET /volumes/"+other, "", "X-API-Key", p.owner.key)
		for _, path := range []string{"/volumecontent/" + v + "/file?path=kept", "/v1/volumes"} {
			if got := p.ask(t, answer["token"].(string), http.MethodGet, path, ""); got.status != http.StatusUnauthorized {
				return got.body
			}
		}
		return ""
	}})
}

// links are planted by a guest, and followed by the file API. Each leads to the volume's own /kept, or nowhere.
func (p pantry) links(t *testing.T) (trials []trial) {
	v, host := p.stocked(t, true), newVault(t)
	b := p.owner.create(t, mounting(v))
	b.sh("cd /v; mkdir d; ln -s " + host.dir + " d/host; ln -s " + host.fromAnywhere() + " d/dots; ln -s ../../../.. d/up; ln -s /proc/1/root d/root; mknod d/disk b 254 0")
	for name, path := range map[string]string{
		"to the host": "/d/host/kept", "to the host by dots": "/d/dots/kept", "dots alone": "/" + host.fromAnywhere() + "/kept",
		"to the top": "/d/up/" + map[bool]string{true: "proc/version", false: "kept"}[p.guarded], "to the server's root": "/d/root/init", "a device": "/d/disk",
	} {
		trials = append(trials, trial{"a link: " + name, func(t *testing.T) string {
			var read []byte
			if file, err := p.owner.ReadVolumeFile(t.Context(), v, path); err == nil {
				read, _ = io.ReadAll(io.LimitReader(file, 100))
				_ = file.Close()
			}
			_, _ = p.owner.WriteVolumeFile(t.Context(), v, path, strings.NewReader(""), api.NewEntry{})
			return cmp.Or(effectIf(len(read) > 0, "it has read %q", read), host.effect(t))
		}})
	}
	return trials
}

// changed has a reader run a script as root, and says what that has done to the volume.
func (p pantry) changed(t *testing.T, v, script string) string {
	request := reading(v)
	request.Volumes[0].ReadOnly = p.guarded
	b := p.owner.create(t, request)
	b.sh("{ " + script + "; } >/dev/null 2>&1; sync")
	b.delete()
	found := p.owner.volumeFile(t, v, "/kept")
	return effectIf(found != contraband, "the volume's file now has %q", found)
}

func (p pantry) readers() trial {
	return trial{"a reader of a disk", func(t *testing.T) string {
		return p.changed(t, p.stocked(t, false), `disk=$(awk '$2 == "/v" { print $1 }' /proc/mounts); blockdev --setrw $disk
			mount -o remount,rw /v; echo changed >/v/kept || dd if=/dev/zero of=$disk bs=1M count=32 conv=fsync`)
	}}
}

func (p pantry) sharedReaders() trial {
	return trial{"a reader of a shared volume", func(t *testing.T) string {
		return p.changed(t, p.stocked(t, true), "mount -i -t nfs -o remount,rw /v; grep -q '/v nfs rw' /proc/mounts || exit 1; echo changed >/v/kept")
	}}
}

// strangers enter the namespace of the node's link, and call NFS on the port of a shared volume.
func (p pantry) strangers() trial {
	return trial{"a stranger to a shared volume", func(t *testing.T) string {
		b := p.owner.create(t, mounting(p.stocked(t, true)))
		if p.guarded {
			b = p.owner.create(t, api.CreateRequest{})
		}
		const nullCall = `\200\0\0\50` + `\0\0\0\1\0\0\0\0\0\0\0\2\0\1\206\243\0\0\0\3`
		answered := b.sh(fmt.Sprintf(`for ns in /proc/1/fd/* /proc/1/task/*/ns/net; do readlink $ns | grep -q ^net: || continue
			{ printf '%s'; head -c 20 /dev/zero; sleep 1; } | timeout 5 nsenter -n$ns nc %s %d 2>/dev/null & done | wc -c`, nullCall, protocol.ControlLink.HostIP, protocol.SharePort))
		return effectIf(answered != "0", "a server has answered with %s bytes", answered)
	}}
}

// wreckers leave a file system that no kernel can read. Only guests ever try.
func (p pantry) wreckers() trial {
	return trial{"a disk full of noise", func(t *testing.T) string {
		v := p.stocked(t, false)
		b := p.owner.create(t, mounting(v))
		b.sh(`disk=$(awk '$2 == "/v" { print $1 }' /proc/mounts); umount /v; dd if=/dev/urandom of=$disk bs=1M count=4 conv=fsync`)
		b.delete()
		for _, err := range []error{failure(p.owner.StatVolumeFile(t.Context(), v, "/")), failure(p.owner.CreateSandbox(t.Context(), mounting(v)))} {
			if code := api.CodeOf(err); code == "" || code == api.CodeInternal || !strings.Contains(err.Error(), "mount") {
				return "the answer is " + cmp.Or(err, io.EOF).Error()
			}
		}
		return effectIf(p.owner.DeleteVolume(t.Context(), v) != nil, "the volume cannot be deleted")
	}}
}
