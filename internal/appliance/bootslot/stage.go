package bootslot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/size"
)

// Stage writes a bundle into the idle slot and makes that slot Next. It does not
// reboot.
//
// accept is asked once the signature has been checked. Up to then nothing is
// changed; a failure or a power cut after it leaves the idle slot Empty. accept
// and progress may be nil.
func (s *Slots) Stage(ctx context.Context, stream io.Reader, accept func(Release) error, progress func(line string)) (Release, error) {
	running, idle, unlock, err := s.begin()
	if err != nil {
		return Release{}, err
	}
	defer unlock()
	keys, err := s.trustedKeys()
	if err != nil {
		return Release{}, err
	}
	b, err := openBundle(cancellable{ctx, stream}, keys)
	if err != nil {
		return Release{}, err
	}
	device, err := os.OpenFile(s.run(idle.Name), os.O_WRONLY, 0)
	if err != nil {
		return Release{}, fmt.Errorf("open slot %s: %w", idle.Name, err)
	}
	defer device.Close()
	if err := checkRoom(device, b.Root.Size); err != nil {
		return Release{}, err
	}
	if accept != nil {
		if err := accept(b.Release); err != nil {
			return Release{}, err
		}
	}
	if progress != nil {
		progress(fmt.Sprintf("writing %s (%s) to slot %s", b.Release.Version, size.Format(b.Root.Size), idle.Name))
	}
	if err := s.markEmpty(idle); err != nil {
		return Release{}, err
	}
	return b.Release, s.fill(b, device, trialEntry(running, idle))
}

func checkRoom(device *os.File, need int64) error {
	room, err := device.Seek(0, io.SeekEnd)
	if err == nil && need > room {
		return api.Errorf(api.CodeTooLarge, "the bundle's root takes %s and a slot holds %s; build it with less", size.Format(need), size.Format(room))
	}
	return err
}

// fill writes an Empty slot. The entry goes last, when all else is on disk.
func (s *Slots) fill(b *bundle, device *os.File, e entry) error {
	kernel, err := os.Create(s.esp(kernelFile(e.slot)))
	if err != nil {
		return err
	}
	defer kernel.Close()
	if err := b.extract(kernel, kernelMember, b.Kernel); err != nil {
		return err
	}
	if err := b.extract(io.NewOffsetWriter(device, 0), rootMember, b.Root); err != nil {
		return err
	}
	described, err := json.Marshal(b.Release)
	if err := errors.Join(err, kernel.Sync(), device.Sync()); err != nil {
		return err
	}
	if err := durable.WriteFile(s.esp(releaseFile(e.slot)), described, 0o600); err != nil {
		return err
	}
	return durable.WriteFile(s.esp(e.path()), e.content(b.Release), 0o600)
}

type cancellable struct {
	ctx context.Context
	r   io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}
