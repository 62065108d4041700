package api

import (
	"context"
	"io"
	"net/http"
	"net/url"
)

const (
	mediaBytes = "application/octet-stream"
	mediaTar   = "application/x-tar"
)

// A FileOption adjusts a call on a sandbox's files.
type FileOption func(*request)

// AsUser makes a file call as a user other than the image's. What it writes
// belongs to that user. An empty name changes nothing.
func AsUser(user string) FileOption {
	return func(r *request) {
		if user != "" {
			r.query.Set("user", user)
		}
	}
}

func fileRequest(method string, route []string, path string, opts []FileOption) request {
	r := request{method: method, path: route, query: url.Values{"path": {path}}}
	for _, opt := range opts {
		opt(&r)
	}
	return r
}

// ReadFile opens a file. If the transfer breaks, reading fails; it does not end.
func (c *Client) ReadFile(ctx context.Context, id, path string, opts ...FileOption) (io.ReadCloser, error) {
	return c.send(ctx, fileRequest(http.MethodGet, sandboxPath(id, "files"), path, opts))
}

// WriteFile creates or replaces a file.
func (c *Client) WriteFile(ctx context.Context, id, path string, content io.Reader, opts ...FileOption) error {
	r := fileRequest(http.MethodPut, sandboxPath(id, "files"), path, opts)
	r.body, r.mediaType = content, mediaBytes
	return c.do(ctx, r)
}

// RemoveFile removes a file, or a folder with all that it holds.
func (c *Client) RemoveFile(ctx context.Context, id, path string, opts ...FileOption) error {
	return c.do(ctx, fileRequest(http.MethodDelete, sandboxPath(id, "files"), path, opts))
}

// StatFile describes a file.
func (c *Client) StatFile(ctx context.Context, id, path string, opts ...FileOption) (*FileInfo, error) {
	return call[FileInfo](ctx, c, fileRequest(http.MethodGet, sandboxPath(id, "files", "stat"), path, opts))
}

// ListFiles describes the files in a folder.
func (c *Client) ListFiles(ctx context.Context, id, path string, opts ...FileOption) ([]FileInfo, error) {
	list, err := callValue[FileList](ctx, c, fileRequest(http.MethodGet, sandboxPath(id, "files", "list"), path, opts))
	return list.Files, err
}

// ReadArchive returns a file or folder, under its base name, as a tar stream. The
// guest writes the stream, so unpack it as you would a stranger's.
func (c *Client) ReadArchive(ctx context.Context, id, path string, opts ...FileOption) (io.ReadCloser, error) {
	return c.send(ctx, fileRequest(http.MethodGet, sandboxPath(id, "files", "archive"), path, opts))
}

// WriteArchive unpacks a tar stream into the folder at path.
func (c *Client) WriteArchive(ctx context.Context, id, path string, archive io.Reader, opts ...FileOption) error {
	r := fileRequest(http.MethodPut, sandboxPath(id, "files", "archive"), path, opts)
	r.body, r.mediaType = archive, mediaTar
	return c.do(ctx, r)
}
