package api

import "time"

// A Volume is storage that outlives the sandboxes that use it.
type Volume struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	Tenant    string    `json:"tenant"`
	Shared    bool      `json:"shared,omitempty" doc:"Any number of sandboxes may write it at once. Any other has one writer, or any number of readers."`
	SizeBytes int64     `json:"size_bytes" doc:"The most that it can hold."`
	Parent    string    `json:"parent,omitempty" doc:"The volume that it was forked from."`
	CreatedAt time.Time `json:"created_at"`

	Writer  string   `json:"writer,omitempty" doc:"The sandbox that has it for writing. Empty for a shared one."`
	Users   []string `json:"users,omitempty" doc:"The sandboxes that read it, or that have a shared one."`
	Serving string   `json:"serving,omitempty" doc:"The node on which its server runs, if one does."`

	SavedAt    time.Time  `json:"saved_at,omitzero" doc:"It has all that was written before this, whatever becomes of its writer."`
	SavedBytes int64      `json:"saved_bytes" doc:"The room that it took then."`
	Durability Durability `json:"durability,omitempty" doc:"Of what was saved: local or stored."`
}

// VolumeList lists volumes by name.
type VolumeList struct {
	Volumes []Volume `json:"volumes"`
}

// DefaultVolumeSize is that of a volume which states none.
const DefaultVolumeSize = 10 << 30

// VolumeRequest makes an empty volume.
type VolumeRequest struct {
	Name      string `json:"name" doc:"Up to 128 letters, digits, dashes and underscores."`
	SizeBytes int64  `json:"size_bytes,omitempty" minimum:"0" doc:"The default is 10 GiB. Only what is written takes room."`
	Shared    bool   `json:"shared,omitempty"`
}

// ForkVolumeRequest makes a volume with the present content of another.
type ForkVolumeRequest struct {
	Name string `json:"name"`
}

// A Mount puts a volume in a sandbox, for all of that sandbox's life.
type Mount struct {
	Volume   string `json:"volume" doc:"Its name."`
	Path     string `json:"path" doc:"An absolute path, which is made if it is missing."`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// A VolumeEntry is a file, a folder or a link in a volume.
type VolumeEntry struct {
	Name       string    `json:"name"`
	Path       string    `json:"path"`
	Type       string    `json:"type" doc:"file, directory, symlink or unknown."`
	Size       int64     `json:"size"`
	Mode       uint32    `json:"mode"`
	UID        uint32    `json:"uid"`
	GID        uint32    `json:"gid"`
	AccessedAt time.Time `json:"atime"`
	ModifiedAt time.Time `json:"mtime"`
	ChangedAt  time.Time `json:"ctime"`
	Target     string    `json:"target,omitempty" doc:"Of a link."`
}

// VolumeEntryList lists entries, each folder before what it holds.
type VolumeEntryList struct {
	Entries []VolumeEntry `json:"entries"`
}
