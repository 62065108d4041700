package api

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"strconv"
)

func volumePath(name string, rest ...string) []string {
	return append([]string{"volumes", name}, rest...)
}

// CreateVolume makes an empty volume.
func (c *Client) CreateVolume(ctx context.Context, r VolumeRequest) (*Volume, error) {
	return call[Volume](ctx, c, request{method: http.MethodPost, path: []string{"volumes"}, value: r})
}

// ListVolumes describes the tenant's volumes.
func (c *Client) ListVolumes(ctx context.Context) ([]Volume, error) {
	list, err := callValue[VolumeList](ctx, c, request{method: http.MethodGet, path: []string{"volumes"}})
	return list.Volumes, err
}

// GetVolume describes one.
func (c *Client) GetVolume(ctx context.Context, name string) (*Volume, error) {
	return call[Volume](ctx, c, request{method: http.MethodGet, path: volumePath(name)})
}

// DeleteVolume removes a volume that no sandbox has.
func (c *Client) DeleteVolume(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: volumePath(name)})
}

// ForkVolume makes a volume with the present content of another, which may be in use.
func (c *Client) ForkVolume(ctx context.Context, name string, r ForkVolumeRequest) (*Volume, error) {
	return call[Volume](ctx, c, request{method: http.MethodPost, path: volumePath(name, "fork"), value: r})
}

// ReleaseVolume takes a volume from those of its sandboxes that no node answers for. It goes back to
// what they last saved.
func (c *Client) ReleaseVolume(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodPost, path: volumePath(name, "release")})
}

// Attributes are those of a volume's entry. What is nil stays as it is, or for a new entry is the
// owner and group 1000, and the mode 0644 or 0755.
type Attributes struct {
	UID  *uint32 `json:"uid,omitempty" maximum:"4294967294"`
	GID  *uint32 `json:"gid,omitempty" maximum:"4294967294"`
	Mode *uint32 `json:"mode,omitempty" maximum:"4095"`
}

// NewEntry says how a volume's file or folder is to be made.
type NewEntry struct {
	Attributes
	// Force makes missing parents, replaces a file, and accepts a folder that exists.
	Force bool
}

func (n NewEntry) addTo(query url.Values) {
	for name, value := range map[string]*uint32{"uid": n.UID, "gid": n.GID, "mode": n.Mode} {
		if value != nil {
			query.Set(name, strconv.FormatUint(uint64(*value), 10))
		}
	}
	if n.Force {
		query.Set("force", "true")
	}
}

func volumeFile(method, name, path string, route ...string) request {
	return fileRequest(method, volumePath(name, append([]string{"files"}, route...)...), path, nil)
}

// ReadVolumeFile opens a file. If the transfer breaks, reading fails; it does not end.
func (c *Client) ReadVolumeFile(ctx context.Context, name, path string) (io.ReadCloser, error) {
	return c.send(ctx, volumeFile(http.MethodGet, name, path))
}

// WriteVolumeFile makes a file, which appears whole or not at all.
func (c *Client) WriteVolumeFile(ctx context.Context, name, path string, content io.Reader, n NewEntry) (*VolumeEntry, error) {
	r := volumeFile(http.MethodPut, name, path)
	r.body, r.mediaType = content, mediaBytes
	n.addTo(r.query)
	return call[VolumeEntry](ctx, c, r)
}

// MakeVolumeFolder makes a folder.
func (c *Client) MakeVolumeFolder(ctx context.Context, name, path string, n NewEntry) (*VolumeEntry, error) {
	r := volumeFile(http.MethodPost, name, path, "folder")
	n.addTo(r.query)
	return call[VolumeEntry](ctx, c, r)
}

// StatVolumeFile describes an entry, and does not follow it if it is a link.
func (c *Client) StatVolumeFile(ctx context.Context, name, path string) (*VolumeEntry, error) {
	return call[VolumeEntry](ctx, c, volumeFile(http.MethodGet, name, path, "stat"))
}

// ListVolumeFiles describes what is in a folder, down to a depth of 1 to 10.
func (c *Client) ListVolumeFiles(ctx context.Context, name, path string, depth int) ([]VolumeEntry, error) {
	r := volumeFile(http.MethodGet, name, path, "list")
	r.query.Set("depth", strconv.Itoa(depth))
	list, err := callValue[VolumeEntryList](ctx, c, r)
	return list.Entries, err
}

// UpdateVolumeFile changes the owner or the mode of a file or a folder.
func (c *Client) UpdateVolumeFile(ctx context.Context, name, path string, a Attributes) (*VolumeEntry, error) {
	r := volumeFile(http.MethodPatch, name, path)
	r.value = a
	return call[VolumeEntry](ctx, c, r)
}

// RemoveVolumeFile removes a file, or a folder with all that it holds.
func (c *Client) RemoveVolumeFile(ctx context.Context, name, path string) error {
	return c.do(ctx, volumeFile(http.MethodDelete, name, path))
}

// ReadVolumeArchive is ReadArchive for a volume.
func (c *Client) ReadVolumeArchive(ctx context.Context, name, path string) (io.ReadCloser, error) {
	return c.send(ctx, volumeFile(http.MethodGet, name, path, "archive"))
}

// WriteVolumeArchive is WriteArchive for a volume. A user is UID or UID:GID, and by default 1000:1000.
func (c *Client) WriteVolumeArchive(ctx context.Context, name, path string, archive io.Reader, opts ...FileOption) error {
	r := fileRequest(http.MethodPut, volumePath(name, "files", "archive"), path, opts)
	r.body, r.mediaType = archive, mediaTar
	return c.do(ctx, r)
}
