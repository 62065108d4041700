package envd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
)

// maxEntries bounds a listing, which is one message and so all in memory.
const maxEntries = 50_000

type fileService struct {
	callers

	mu       sync.Mutex
	watchers map[string]*watcher
}

// entry describes the file at path, without ever opening it.
func (c callers) entry(path string) (*filesystem.EntryInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	e := &filesystem.EntryInfo{
		Name: text(filepath.Base(path)), Path: text(path), Size: info.Size(), Permissions: info.Mode().String(),
		ModifiedTime: timestamppb.New(info.ModTime()), Metadata: readMetadata(path),
	}
	if !e.ModifiedTime.IsValid() {
		e.ModifiedTime = &timestamppb.Timestamp{} // JSON has no form for it
	}
	st := info.Sys().(*syscall.Stat_t)
	owner, group := c.accounts.Names(st.Uid, st.Gid)
	e.Owner, e.Group = text(owner), text(group)

	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			target, _ = os.Readlink(path)
		}
		e.IsSymlink, e.SymlinkTarget = true, new(text(target))
		if followed, err := os.Stat(path); err == nil {
			info = followed
		}
	}
	e.Mode = uint32(info.Mode().Perm())
	switch {
	case info.IsDir():
		e.Type = filesystem.FileType_FILE_TYPE_DIRECTORY
	case info.Mode().IsRegular():
		e.Type = filesystem.FileType_FILE_TYPE_FILE
	case info.Mode()&fs.ModeSymlink != 0:
		e.Type = filesystem.FileType_FILE_TYPE_SYMLINK
	}
	return e, nil
}

// absent turns "a parent is a file" into "not there", for calls that only look.
func absent(path string, err error) error {
	if errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.ENOENT) {
		return fmt.Errorf("%s: %w", path, syscall.ENOENT)
	}
	return err
}

func requireDir(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return refuse("%s is not a directory", path)
	}
	return absent(path, err)
}

func (s *fileService) Stat(_ context.Context, req *connect.Request[filesystem.StatRequest]) (*connect.Response[filesystem.StatResponse], error) {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return nil, err
	}
	path := who.resolve(req.Msg.Path)
	entry, err := s.entry(path)
	return reply(&filesystem.StatResponse{Entry: entry}, absent(path, err))
}

func (s *fileService) ListDir(ctx context.Context, req *connect.Request[filesystem.ListDirRequest]) (*connect.Response[filesystem.ListDirResponse], error) {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return nil, err
	}
	path, list := who.resolve(req.Msg.Path), &filesystem.ListDirResponse{}
	if err = requireDir(path); err == nil {
		err = s.list(ctx, list, path, max(req.Msg.Depth, 1))
	}
	return reply(list, err)
}

// list does not descend through links, and passes over what vanishes meanwhile.
func (s *fileService) list(ctx context.Context, list *filesystem.ListDirResponse, dir string, depth uint32) error {
	children, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(list.Entries)+len(children) > maxEntries {
		return refuse("the listing has more than %d entries; ask for less depth, or run find", maxEntries)
	}
	for _, child := range children {
		path := filepath.Join(dir, child.Name())
		entry, err := s.entry(path)
		if err != nil {
			continue
		}
		list.Entries = append(list.Entries, entry)
		if child.IsDir() && depth > 1 {
			if err := s.list(ctx, list, path, depth-1); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
				return err
			}
		}
	}
	return ctx.Err()
}

func (s *fileService) MakeDir(_ context.Context, req *connect.Request[filesystem.MakeDirRequest]) (*connect.Response[filesystem.MakeDirResponse], error) {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return nil, err
	}
	path := who.resolve(req.Msg.Path)
	if requireDir(path) == nil {
		return nil, connect.NewError(connect.CodeAlreadyExists, fmt.Errorf("the directory %q exists already", path))
	}
	if err := who.MkdirAll(path); err != nil {
		return nil, rpcError(err)
	}
	entry, err := s.entry(path)
	return reply(&filesystem.MakeDirResponse{Entry: entry}, err)
}

func (s *fileService) Move(_ context.Context, req *connect.Request[filesystem.MoveRequest]) (*connect.Response[filesystem.MoveResponse], error) {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return nil, err
	}
	if req.Msg.Source == "" || req.Msg.Destination == "" {
		return nil, rpcError(refuse("a move needs both a source and a destination"))
	}
	source, destination := who.resolve(req.Msg.Source), who.resolve(req.Msg.Destination)
	if _, err := os.Lstat(source); err != nil {
		return nil, rpcError(absent(source, err))
	}
	if err = who.MkdirAll(filepath.Dir(destination)); err == nil {
		err = os.Rename(source, destination)
	}
	if errors.Is(err, syscall.EXDEV) {
		err = refuse("%s and %s are on different file systems; run mv", source, destination)
	}
	if err != nil {
		return nil, rpcError(err)
	}
	entry, err := s.entry(destination)
	return reply(&filesystem.MoveResponse{Entry: entry}, err)
}

func (s *fileService) Remove(_ context.Context, req *connect.Request[filesystem.RemoveRequest]) (*connect.Response[filesystem.RemoveResponse], error) {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return nil, err
	}
	// An empty path means the working directory elsewhere; here it is a slip.
	path := who.resolve(req.Msg.Path)
	if req.Msg.Path == "" || path == "/" {
		return nil, rpcError(refuse("name what to remove: the path must be neither empty nor /"))
	}
	if _, err = os.Lstat(path); err == nil {
		err = os.RemoveAll(path)
	} else if errors.Is(absent(path, err), fs.ErrNotExist) {
		err = nil
	}
	return reply(&filesystem.RemoveResponse{}, err)
}
