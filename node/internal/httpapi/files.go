package httpapi

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"connectrpc.com/connect"
	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
)

// AtPath is the parameters of every file route.
type AtPath struct {
	InSandbox
	Path string `query:"path" required:"true" doc:"A relative path starts where the user's commands do."`
	User string `query:"user" doc:"Who owns what is written. The default is the image's user."`
}

func (in AtPath) query() url.Values {
	query := url.Values{"path": {in.Path}}
	if in.User != "" {
		query.Set("username", in.User)
	}
	return query
}

// asUser names the user as envd's calls do.
func asUser[T any](in *AtPath, message *T) *connect.Request[T] {
	request := connect.NewRequest(message)
	if in.User != "" {
		request.Header().Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(in.User+":")))
	}
	return request
}

type upload struct {
	AtPath
	Unread
}

func (s *Server) fileRoutes() {
	const path, octets, tar = sandboxPath + "/files", "application/octet-stream", "application/x-tar"
	register(s, route{pattern: "GET " + path, id: "read-file", scope: api.ScopeTenant, wakes: true, summary: "Download a file", response: bytesOf(octets)},
		s.download(protocol.FilesRoute, octets))
	register(s, route{pattern: "PUT " + path, id: "write-file", scope: api.ScopeTenant, wakes: true, summary: "Upload a file, making its folders", request: bytesOf(octets)},
		s.upload(http.MethodPost, protocol.FilesRoute))
	register(s, route{pattern: "GET " + path + "/archive", id: "read-archive", scope: api.ScopeTenant, wakes: true, summary: "Download a file or folder as a tar archive", response: bytesOf(tar)},
		s.download(protocol.ArchiveRoute, tar))
	register(s, route{pattern: "PUT " + path + "/archive", id: "write-archive", scope: api.ScopeTenant, wakes: true, summary: "Unpack a tar archive into a folder", request: bytesOf(tar)},
		s.upload(http.MethodPut, protocol.ArchiveRoute))
	register(s, route{pattern: "GET " + path + "/stat", id: "stat-file", scope: api.ScopeTenant, wakes: true, summary: "Describe a file"},
		inGuest(s, api.CodeFileNotFound, statFile))
	register(s, route{pattern: "GET " + path + "/list", id: "list-files", scope: api.ScopeTenant, wakes: true, summary: "List a folder"},
		inGuest(s, api.CodeFileNotFound, listFiles))
	register(s, route{pattern: "DELETE " + path, id: "remove-file", scope: api.ScopeTenant, wakes: true, summary: "Remove a file, or a folder with all in it"},
		inGuest(s, api.CodeFileNotFound, func(call *guestCall, in *AtPath) (*nothing, error) {
			_, err := call.Filesystem.Remove(call.ctx, asUser(in, &filesystem.RemoveRequest{Path: in.Path}))
			return nil, err
		}))
}

func (s *Server) download(route, mediaType string) func(context.Context, *AtPath) (*huma.StreamResponse, error) {
	return func(ctx context.Context, in *AtPath) (*huma.StreamResponse, error) {
		call, err := s.callGuest(ctx, in.ID, api.CodeFileNotFound)
		if err != nil {
			return nil, err
		}
		content, err := call.transfer(http.MethodGet, route, in.query(), nil)
		if err != nil {
			defer call.Close()
			return nil, call.explain(err)
		}
		return call.stream(content, mediaType), nil
	}
}

// stream copies only the body: no header of the guest's reaches the client. It ends the call.
func (c *guestCall) stream(content io.ReadCloser, mediaType string) *huma.StreamResponse {
	return raw(func(w http.ResponseWriter) {
		defer c.Close()
		defer content.Close()
		w.Header().Set("Content-Type", mediaType)
		if _, err := io.Copy(w, content); err != nil {
			panic(http.ErrAbortHandler) // half a file must not look like a whole one
		}
	})
}

func (s *Server) upload(method, route string) func(context.Context, *upload) (*nothing, error) {
	return inGuest(s, api.CodeFileNotFound, func(call *guestCall, in *upload) (*nothing, error) {
		reply, err := call.transfer(method, route, in.query(), io.NopCloser(in.reader))
		if err != nil {
			return nil, err
		}
		_, _ = io.CopyN(io.Discard, reply, maxReply)
		return nil, reply.Close()
	})
}

const maxReply = 64 << 10

// transfer calls one of the agent's HTTP routes and returns the body of its answer.
func (c *guestCall) transfer(method, route string, query url.Values, content io.Reader) (io.ReadCloser, error) {
	response, err := c.Request(c.ctx, method, route, query, content)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 == 2 {
		return response.Body, nil
	}
	defer response.Body.Close()
	var refusal struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(response.Body, maxReply)).Decode(&refusal)
	code := map[int]api.Code{
		http.StatusBadRequest:          api.CodeInvalidRequest,
		http.StatusUnauthorized:        api.CodeInvalidRequest, // an unknown user
		http.StatusForbidden:           api.CodeInvalidRequest,
		http.StatusNotFound:            api.CodeFileNotFound,
		http.StatusConflict:            api.CodeAlreadyExists,
		http.StatusInsufficientStorage: api.CodeSandboxExhausted,
	}[response.StatusCode]
	return nil, api.Errorf(cmp.Or(code, api.CodeGuestError), "%.1000s", cmp.Or(refusal.Message, fmt.Sprint("the guest answered ", response.StatusCode)))
}

func statFile(call *guestCall, in *AtPath) (*body[api.FileInfo], error) {
	response, err := call.Filesystem.Stat(call.ctx, asUser(in, &filesystem.StatRequest{Path: in.Path}))
	if err != nil {
		return nil, err
	}
	return answer(fileOf(response.Msg.Entry), nil)
}

func listFiles(call *guestCall, in *AtPath) (*body[api.FileList], error) {
	response, err := call.Filesystem.ListDir(call.ctx, asUser(in, &filesystem.ListDirRequest{Path: in.Path}))
	if err != nil {
		return nil, err
	}
	list := api.FileList{Files: []api.FileInfo{}}
	for _, entry := range response.Msg.Entries {
		list.Files = append(list.Files, fileOf(entry))
	}
	return answer(list, nil)
}

func fileOf(entry *filesystem.EntryInfo) api.FileInfo {
	info := api.FileInfo{
		Name: entry.GetName(), Path: entry.GetPath(), Type: api.FileTypeOther, Size: entry.GetSize(), Mode: entry.GetMode(),
		Owner: entry.GetOwner(), Group: entry.GetGroup(), LinkTarget: entry.GetSymlinkTarget(),
	}
	if entry.GetModifiedTime().IsValid() { // JSON has no form for a year past 9999
		info.ModifiedAt = entry.GetModifiedTime().AsTime()
	}
	switch entry.GetType() {
	case filesystem.FileType_FILE_TYPE_FILE:
		info.Type = api.FileTypeFile
	case filesystem.FileType_FILE_TYPE_DIRECTORY:
		info.Type = api.FileTypeDirectory
	}
	return info
}
