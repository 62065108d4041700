package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// AtVolumePath is the parameters of every route to a volume's files.
type AtVolumePath struct {
	InVolume
	Path string `query:"path" required:"true" doc:"From the top of the volume. No path and no link leads out of it."`
}

// Making is the parameters of a route that makes a file or a folder.
type Making struct {
	AtVolumePath
	UID   uint32 `query:"uid" default:"1000" maximum:"4294967294"`
	GID   uint32 `query:"gid" default:"1000" maximum:"4294967294"`
	Mode  int    `query:"mode" default:"-1" minimum:"-1" maximum:"4095" doc:"In decimal. The default is that of 0644, or for a folder 0755."`
	Force bool   `query:"force" doc:"Make missing parents, replace a file, and accept a folder that exists."`
}

func (in Making) query(usualMode int) url.Values {
	if in.Mode < 0 {
		in.Mode = usualMode
	}
	// Whoever may write a new file may also write the folders that are made for it.
	query := attributesQuery(api.Attributes{UID: &in.UID, GID: &in.GID, Mode: new(uint32(in.Mode))})
	if query.Set("folder_mode", strconv.Itoa(0o755|in.Mode&0o022)); in.Force {
		query.Set("force", "")
	}
	return query
}

func attributesQuery(a api.Attributes) url.Values {
	query := url.Values{}
	for name, value := range map[string]*uint32{"uid": a.UID, "gid": a.GID, "mode": a.Mode} {
		if value != nil {
			query.Set(name, strconv.FormatUint(uint64(*value), 10))
		}
	}
	return query
}

func (s *Server) volumeFileRoutes() {
	const path, octets, tar = volumePath + "/files", "application/octet-stream", "application/x-tar"
	type entry = body[api.VolumeEntry]
	files := func(method, suffix, id, summary string) route {
		return route{pattern: method + " " + path + suffix, id: id, scope: api.ScopeTenant, wakes: true, summary: summary}
	}
	reading, writing := files("GET", "", "read-volume-file", "Download a volume's file"), files("PUT", "", "write-volume-file", "Upload a file to a volume")
	packing, unpacking := files("GET", "/archive", "read-volume-archive", "Download a volume's file or folder as a tar archive"), files("PUT", "/archive", "write-volume-archive", "Unpack a tar archive into a volume's folder")
	reading.response, writing.request, packing.response, unpacking.request = bytesOf(octets), bytesOf(octets), bytesOf(tar), bytesOf(tar)

	register(s, reading, s.downloadFromVolume(protocol.FilesRoute, octets))
	register(s, packing, s.downloadFromVolume(protocol.ArchiveRoute, tar))
	register(s, writing, func(ctx context.Context, in *struct {
		Making
		Unread
	}) (*entry, error) {
		return askVolume[api.VolumeEntry](ctx, s, http.MethodPut, protocol.EntryRoute, in.AtVolumePath, in.query(0o644), io.NopCloser(in.reader))
	})
	register(s, unpacking, func(ctx context.Context, in *struct {
		AtVolumePath
		User string `query:"user" pattern:"^([0-9]{1,9}(:[0-9]{1,9})?)?$" patternDescription:"UID or UID:GID" doc:"Who owns what is written. The default is 1000:1000."`
		Unread
	}) (*nothing, error) {
		_, err := askVolume[nothing](ctx, s, http.MethodPut, protocol.ArchiveRoute, in.AtVolumePath, url.Values{"username": {cmp.Or(in.User, "1000:1000")}}, io.NopCloser(in.reader))
		return nil, err
	})
	register(s, files("POST", "/folder", "make-volume-folder", "Make a folder in a volume"), func(ctx context.Context, in *Making) (*entry, error) {
		return askVolume[api.VolumeEntry](ctx, s, http.MethodPost, protocol.EntryRoute, in.AtVolumePath, in.query(0o755), nil)
	})
	register(s, files("GET", "/stat", "stat-volume-file", "Describe a volume's file"), func(ctx context.Context, in *AtVolumePath) (*entry, error) {
		return askVolume[api.VolumeEntry](ctx, s, http.MethodGet, protocol.EntryRoute, *in, url.Values{}, nil)
	})
	register(s, files("GET", "/list", "list-volume-files", "List a volume's folder"), func(ctx context.Context, in *struct {
		AtVolumePath
		Depth int `query:"depth" default:"1" minimum:"1" maximum:"10"`
	}) (*body[api.VolumeEntryList], error) {
		list, err := askVolume[[]api.VolumeEntry](ctx, s, http.MethodGet, protocol.EntriesRoute, in.AtVolumePath, url.Values{"depth": {strconv.Itoa(in.Depth)}}, nil)
		return answer(api.VolumeEntryList{Entries: list.Body}, err)
	})
	register(s, files("PATCH", "", "update-volume-file", "Change the owner or the mode of a volume's file"), func(ctx context.Context, in *struct {
		AtVolumePath
		Body api.Attributes
	}) (*entry, error) {
		return askVolume[api.VolumeEntry](ctx, s, http.MethodPatch, protocol.EntryRoute, in.AtVolumePath, attributesQuery(in.Body), nil)
	})
	register(s, files("DELETE", "", "remove-volume-file", "Remove a volume's file, or a folder with all in it"), func(ctx context.Context, in *AtVolumePath) (*nothing, error) {
		_, err := askVolume[nothing](ctx, s, http.MethodDelete, protocol.EntryRoute, *in, url.Values{}, nil)
		return nil, err
	})
}

// callVolume is callGuest for a volume's server. It returns the body of that's answer.
func (s *Server) callVolume(ctx context.Context, method, route string, at AtVolumePath, query url.Values, content io.Reader) (*guestCall, io.ReadCloser, error) {
	session, err := s.Volumes.Open(ctx, tenant(ctx), at.Name, method != http.MethodGet)
	if err != nil {
		return nil, nil, err
	}
	call := s.newCall(ctx, session, api.CodeFileNotFound)
	query.Set("path", "/"+at.Path)
	reply, err := call.transfer(method, route, query, content)
	if err != nil {
		defer call.Close()
		return nil, nil, call.explainServer(err)
	}
	return call, reply, nil
}

// explainServer does not speak of a sandbox that the caller knows nothing of.
func (c *guestCall) explainServer(err error) error {
	switch err = c.explain(err); api.CodeOf(err) {
	case api.CodeSandboxNotFound, api.CodeSandboxFailed, api.CodeSandboxUnavailable:
		return api.Errorf(api.CodeVolumeUnavailable, "the volume's server stopped during the call; call again")
	}
	return err
}

func (s *Server) downloadFromVolume(route, mediaType string) func(context.Context, *AtVolumePath) (*huma.StreamResponse, error) {
	return func(ctx context.Context, in *AtVolumePath) (*huma.StreamResponse, error) {
		call, content, err := s.callVolume(ctx, http.MethodGet, route, *in, url.Values{}, nil)
		if err != nil {
			return nil, err
		}
		return call.stream(content, mediaType), nil
	}
}

// maxEntryReply has room for the longest listing of paths of a usual length.
const maxEntryReply = protocol.MaxEntries * 512

// askVolume is for a call whose answer is JSON, or empty.
func askVolume[T any](ctx context.Context, s *Server, method, route string, at AtVolumePath, query url.Values, content io.Reader) (*body[T], error) {
	answer := &body[T]{}
	call, reply, err := s.callVolume(ctx, method, route, at, query, content)
	if err != nil {
		return answer, err
	}
	defer call.Close()
	defer reply.Close()
	if _, empty := any(answer.Body).(nothing); !empty {
		err = json.NewDecoder(io.LimitReader(reply, maxEntryReply)).Decode(&answer.Body)
	}
	return answer, call.explainServer(err)
}
