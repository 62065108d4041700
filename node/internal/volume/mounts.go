package volume

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// maxShared bounds a sandbox's shared volumes, as its bays do the others.
const maxShared = 8

// reserved are folders that a guest cannot do without.
var reserved = []string{"/proc", "/sys", "/dev", protocol.AgentDir}

func checkPath(p string) string {
	within := func(dir string) bool { return strings.HasPrefix(p+"/", dir+"/") || strings.HasPrefix(dir, p+"/") }
	switch {
	case !path.IsAbs(p) || strings.Contains(p, "\x00") || len(p) > 1024:
		return "is not an absolute path"
	case path.Clean(p) != p:
		return fmt.Sprintf("is not in its shortest form, %.80q", path.Clean(p))
	case p == "/" || slices.ContainsFunc(reserved, within):
		return "is one that the sandbox needs for itself"
	}
	return ""
}

// Resolve finds the volumes that a create asks for, and gives each its place in the guest. It names
// all that is wrong at once. The result has outer mounts before those within them.
func (s *Service) Resolve(ctx context.Context, tenant string, asked []api.Mount) (mounts []state.Mount, err error) {
	var faults []string
	code, shared, readOnly, writable := api.CodeVolumeNotFound, 0, 0, protocol.ReadOnlyBays
	for i, a := range asked {
		refuse := func(format string, args ...any) {
			code, faults = api.CodeInvalidRequest, append(faults, fmt.Sprintf("volume %d: ", i)+fmt.Sprintf(format, args...))
		}
		if fault := checkPath(a.Path); fault != "" {
			refuse("the path %.80q %s", a.Path, fault)
		} else if slices.ContainsFunc(asked[:i], func(b api.Mount) bool { return b.Path == a.Path }) {
			refuse("the path %.80q is used twice", a.Path)
		}
		v, err := s.Find(ctx, tenant, a.Volume)
		if api.CodeOf(err) == api.CodeVolumeNotFound {
			faults = append(faults, fmt.Sprintf("volume %d: %v", i, err))
			continue
		} else if err != nil {
			return nil, err
		}
		next := &writable
		if v.Shared {
			next = &shared
		} else if slices.ContainsFunc(asked[:i], func(b api.Mount) bool { return b.Volume == a.Volume }) {
			refuse("%s is named twice, which only a shared volume may be", a.Volume)
		} else if a.ReadOnly {
			next = &readOnly
		}
		mounts = append(mounts, state.Mount{Mount: a, ID: v.ID, Shared: v.Shared, Index: *next, SizeBytes: v.SizeBytes})
		*next++
	}
	if faults != nil {
		return nil, api.Errorf(code, "%s", strings.Join(faults, "; "))
	}
	if shared > maxShared || readOnly > protocol.ReadOnlyBays || writable > protocol.Bays {
		return nil, api.Errorf(api.CodeInvalidRequest, "a sandbox has at most %d volumes to write, %d to read and %d shared ones", protocol.Bays-protocol.ReadOnlyBays, protocol.ReadOnlyBays, maxShared)
	}
	slices.SortStableFunc(mounts, func(a, b state.Mount) int { return cmp.Compare(strings.Count(a.Path, "/"), strings.Count(b.Path, "/")) })
	return mounts, nil
}

// AdmitForks refuses count copies of a sandbox if its tenant may not have their volumes.
func (s *Service) AdmitForks(ctx context.Context, model *state.Sandbox, count int) error {
	if written := len(slices.DeleteFunc(slices.Clone(model.Mounts), func(m state.Mount) bool { return !m.Writes() })); written > 0 {
		return s.admit(ctx, model.Tenant, count*written)
	}
	return nil
}

// ClaimFork is Claim for a sandbox that has a copy of another's disk. That becomes a volume of its
// own, which m names from now on, even after a failure.
func (s *Service) ClaimFork(ctx context.Context, sandbox *state.Sandbox, m *state.Mount) error {
	// A fork of a fork is named after the first.
	stem := m.Volume
	if cut := strings.LastIndexByte(stem, '-'); cut > 0 && ids.Valid(stem[cut+1:]) {
		stem = stem[:cut]
	}
	suffix := "-" + sandbox.ID
	if slices.ContainsFunc(sandbox.Mounts, func(other state.Mount) bool { return other.Volume == stem+suffix }) {
		stem = fmt.Sprint(stem, m.Index)
	}
	v, err := s.newVolume(sandbox.Tenant, stem[max(len(stem)+len(suffix)-maxName, 0):]+suffix)
	if err != nil {
		return err
	}
	v.SizeBytes, v.Parent, v.Writer = m.SizeBytes, m.Volume, sandbox.ID
	m.Volume, m.ID = v.Name, v.ID
	done, err := s.copies.note(v, "")
	if err != nil {
		return err
	}
	defer done()
	if err := s.records.write(ctx, newRecord(v, live)); err != nil {
		return err
	}
	return s.copies.update(v, func(*state.VolumeCopy) {}, s.event(api.EventVolumeCreated, v))
}
