package api

import "time"

// The types of FileInfo.
const (
	FileTypeFile      = "file"
	FileTypeDirectory = "directory"
	FileTypeOther     = "other"
)

// FileInfo describes a file in a sandbox. For a symbolic link, Type and Mode are
// its target's.
type FileInfo struct {
	Name       string    `json:"name"`
	Path       string    `json:"path"`
	Type       string    `json:"type" doc:"file, directory or other."`
	Size       int64     `json:"size"`
	Mode       uint32    `json:"mode"`
	Owner      string    `json:"owner"`
	Group      string    `json:"group"`
	ModifiedAt time.Time `json:"modified_at"`
	LinkTarget string    `json:"link_target,omitempty"`
}

// FileList is the content of a folder.
type FileList struct {
	Files []FileInfo `json:"files"`
}
