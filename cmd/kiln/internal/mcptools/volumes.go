package mcptools

import (
	"context"
	"fmt"
	"slices"

	"github.com/kilnvm/kiln/api"
)

type volume struct {
	Name     string `json:"name"`
	Path     string `json:"path" jsonschema:"Where a sandbox has it."`
	ReadOnly bool   `json:"read_only,omitempty"`
	Shared   bool   `json:"shared,omitempty" jsonschema:"Any number of sandboxes may write it at once. Any other has one writer."`
	Writer   string `json:"writer,omitempty" jsonschema:"The sandbox that must be deleted before another can have it."`
}

type volumeList struct {
	Volumes []volume `json:"volumes"`
}

func (t tools) listVolumes(ctx context.Context, _ struct{}) (volumeList, error) {
	list := volumeList{Volumes: []volume{}}
	for _, m := range t.Volumes {
		v, err := t.node.GetVolume(ctx, m.Volume)
		if err != nil {
			return list, err
		}
		list.Volumes = append(list.Volumes, volume{m.Volume, m.Path, m.ReadOnly, v.Shared, v.Writer})
	}
	return list, nil
}

// mounts returns the server's volumes of those names, or with nil all.
func (t tools) mounts(names []string) ([]api.Mount, error) {
	for _, name := range names {
		if !slices.ContainsFunc(t.Volumes, func(m api.Mount) bool { return m.Volume == name }) {
			return nil, fmt.Errorf("this server has no volume %.130q; list_volumes shows those that it has", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(t.Volumes), func(m api.Mount) bool { return names != nil && !slices.Contains(names, m.Volume) }), nil
}

// hasVolumesOf reports that each of a sandbox's is one of the scope's, or its own fork of one.
func (s scope) hasVolumesOf(sandbox *api.Sandbox) bool {
	return !slices.ContainsFunc(sandbox.Volumes, func(m api.Mount) bool {
		return !slices.ContainsFunc(s.volumes, func(given api.Mount) bool {
			forked := given
			forked.Volume += "-" + sandbox.ID
			return m == given || m == forked
		})
	})
}

func (t tools) resize(ctx context.Context, in struct {
	inSandbox
	CPUs      int   `json:"cpus,omitempty"`
	MemoryMiB int32 `json:"memory_mib,omitempty"`
	DiskMiB   int32 `json:"disk_mib,omitempty"`
}) (summary, error) {
	size := api.Size{CPUs: in.CPUs, MemoryBytes: int64(in.MemoryMiB) << 20, DiskBytes: int64(in.DiskMiB) << 20}
	return summarise(t.node.UpdateSandbox(ctx, in.ID, api.UpdateRequest{Size: size}))
}
