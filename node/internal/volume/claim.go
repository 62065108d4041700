package volume

import (
	"context"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// A writer puts its id in the record and then looks for users. A user leaves its mark and then reads
// the record. So they cannot miss each other. The server of a shared volume is its writer, and the one
// kind that its users allow.
//
// A claim comes before its sandbox has any record. One that a crash has left is found to be void by
// whoever meets it, through Service.Vacate.

var errClaimLost = errors.New("the sandbox no longer has the volume")

// ErrUnsynced refuses a reader a volume whose journal only a writer can replay.
var ErrUnsynced = api.Errorf(api.CodeVolumeUnavailable, "the volume's last writer did not end in order; try again")

// Expect says that a sandbox is being made on this node, until done. Its claims must come meanwhile.
func (s *Service) Expect(sandbox string) (done func()) {
	s.expected.Store(sandbox, true)
	return func() { s.expected.Delete(sandbox) }
}

// Expects reports that of a sandbox.
func (s *Service) Expects(sandbox string) bool {
	_, is := s.expected.Load(sandbox)
	return is
}

func volumeOf(tenant string, m state.Mount) state.Volume {
	return state.Volume{Tenant: tenant, Name: m.Volume, ID: m.ID}
}

// Claim gives a sandbox a volume, and returns that as it then is. Release must follow even a failure.
func (s *Service) Claim(ctx context.Context, sandbox *state.Sandbox, m state.Mount) (state.Volume, error) {
	if m.Writes() {
		return s.claimToWrite(ctx, volumeOf(sandbox.Tenant, m), sandbox.ID, sandbox.Serves)
	}
	v := volumeOf(sandbox.Tenant, m)
	if err := s.records.addUser(ctx, v, sandbox.ID); err != nil {
		return v, err
	}
	r, err := s.records.change(ctx, v, func(r *record) error {
		if r.Writer == "" || r.Shared && r.Served {
			return errUnchanged
		}
		return s.clearWriter(ctx, r)
	})
	if err != nil {
		return v, err
	} else if !r.Shared && r.Content.Unsynced {
		return v, ErrUnsynced
	}
	return r.Volume, nil
}

func (s *Service) claimToWrite(ctx context.Context, v state.Volume, sandbox string, server bool) (state.Volume, error) {
	r, err := s.records.change(ctx, v, func(r *record) error {
		if r.Writer != "" && r.Writer != sandbox {
			if err := s.clearWriter(ctx, r); err != nil {
				return err
			}
		}
		r.Writer, r.Served = sandbox, server
		return nil
	})
	if err != nil {
		return v, err
	}
	if !r.Shared || !server {
		if err := s.clearUsers(ctx, r.Volume); err != nil {
			return v, errors.Join(err, s.releaseWriter(ctx, r.Volume, sandbox))
		}
	}
	return r.Volume, nil
}

// clearWriter takes a void claim out of r. A writer that lets go by itself changes the record, and so
// has the write of r fail and be tried again.
func (s *Service) clearWriter(ctx context.Context, r *record) error {
	void, err := s.vacate(ctx, r.Tenant, r.Writer, r.Served)
	switch {
	case err != nil:
		return fmt.Errorf("the volume %s is still with the sandbox %s: %w", r.Name, r.Writer, err)
	case void:
		r.Writer, r.Served = "", false
		return nil
	case r.Served:
		return api.Errorf(api.CodeVolumeInUse, "the volume %s is being read or written through node %s; try again when that is over", r.Name, ids.Birth(r.Writer))
	}
	return api.Errorf(api.CodeVolumeInUse, "the sandbox %s has the volume %s for writing; delete that sandbox, or use a fork of the volume (`kiln volume fork %[2]s NEW`)", r.Writer, r.Name)
}

func (s *Service) vacate(ctx context.Context, tenant, sandbox string, server bool) (void bool, err error) {
	if s.Expects(sandbox) {
		return false, nil
	}
	return s.Vacate(ctx, tenant, sandbox, server)
}

// clearUsers returns nil once a volume has none.
func (s *Service) clearUsers(ctx context.Context, v state.Volume) error {
	users, err := s.records.users(ctx, v)
	for i, user := range users {
		void, err := s.vacate(ctx, v.Tenant, user, false)
		if err == nil && void {
			err = s.records.removeUser(ctx, v, user)
		} else if err == nil {
			who := "the sandbox " + user
			if others := len(users) - i - 1; others > 0 {
				who += fmt.Sprintf(" and %d more", others)
			}
			return api.Errorf(api.CodeVolumeInUse, "the volume %s is in use by %s; delete those sandboxes, or use a fork of the volume (`kiln volume fork %[1]s NEW`)", v.Name, who)
		}
		if err != nil {
			return err
		}
	}
	return err
}

// Confirm writes the record of a server's volume again. Whoever has found no trace of that server
// in the store, and is about to replace it, then fails; or else this does.
func (s *Service) Confirm(ctx context.Context, server *state.Sandbox) error {
	m := server.Mounts[0]
	if !m.Writes() {
		return nil
	}
	_, err := s.records.change(ctx, volumeOf(server.Tenant, m), func(r *record) error {
		if r.Writer != server.ID {
			return api.Errorf(api.CodeVolumeInUse, "another node has begun to serve the volume %s; try again", r.Name)
		}
		return nil
	})
	return err
}

// Release ends a sandbox's claims. It may be repeated.
func (s *Service) Release(ctx context.Context, sandbox *state.Sandbox) (err error) {
	for _, m := range sandbox.Mounts {
		if v := volumeOf(sandbox.Tenant, m); m.Writes() {
			err = errors.Join(err, s.releaseWriter(ctx, v, sandbox.ID))
		} else {
			err = errors.Join(err, s.records.removeUser(ctx, v, sandbox.ID))
		}
	}
	return err
}

// Abandon is Release for a sandbox that was never made. What it cannot release is void all the same.
func (s *Service) Abandon(sandbox *state.Sandbox) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := s.Release(ctx, sandbox); err != nil {
		s.Log.Warn("cannot release the volumes of a sandbox that did not start", "sandbox", sandbox.ID, "error", err)
	}
}

// releaseWriter deletes a fork that has never been saved, since nothing is left of that.
func (s *Service) releaseWriter(ctx context.Context, v state.Volume, sandbox string) error {
	r, err := s.records.change(ctx, v, func(r *record) error {
		if r.Writer != sandbox || r.Content.ID == "" {
			return errUnchanged
		}
		r.Writer, r.Served = "", false
		return nil
	})
	if err == nil && r.Writer == sandbox {
		err = s.remove(ctx, r.Volume, sandbox)
	}
	return unlessGone(err)
}

func unlessGone(err error) error {
	if api.CodeOf(err) == api.CodeVolumeNotFound || errors.Is(err, errClaimLost) {
		return nil
	}
	return err
}

// Seize ends the claims on a volume of the sandboxes that are lost, and so can never let go.
func (s *Service) Seize(ctx context.Context, tenant, name string, lost func(sandbox string) (bool, error)) error {
	r, err := s.records.find(ctx, tenant, name)
	if err != nil {
		return err
	}
	users, err := s.records.users(ctx, r.Volume)
	if r.Writer != "" {
		users = append(users, r.Writer)
	}
	for _, sandbox := range users {
		var is bool
		if err == nil && !s.Expects(sandbox) {
			is, err = lost(sandbox)
		}
		if is && sandbox == r.Writer {
			err = s.releaseWriter(ctx, r.Volume, sandbox)
		} else if is {
			err = s.records.removeUser(ctx, r.Volume, sandbox)
		}
	}
	return err
}
