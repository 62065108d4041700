package envd

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"path/filepath"
	"sync"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
)

const (
	// maxQueued is how many changes may wait for a client.
	maxQueued = 16384
	// maxWatchers bounds those that are polled, which a client can forget.
	maxWatchers = 128
)

// A watchRequest is either of the two messages that start a watch.
type watchRequest interface {
	GetPath() string
	GetRecursive() bool
	GetIncludeEntry() bool
	GetAllowNetworkMounts() bool
}

// A watcher queues a folder's changes until they are taken.
type watcher struct {
	callers
	source       *inotify
	includeEntry bool
	ready        chan struct{}

	mu     sync.Mutex
	queue  []change
	failed error // nothing is queued after it
}

func (c callers) watch(header http.Header, req watchRequest) (*watcher, error) {
	who, err := c.ofRPC(header)
	if err != nil {
		return nil, err
	}
	path := who.resolve(req.GetPath())
	if err := requireDir(path); err != nil {
		return nil, rpcError(err)
	}
	if !req.GetAllowNetworkMounts() && remote(path) {
		return nil, rpcError(refuse("%s is on a network or FUSE mount, where changes may go unseen; set allowNetworkMounts to watch it anyway", path))
	}
	source, err := newInotify(path, req.GetRecursive())
	if err != nil {
		return nil, rpcError(err)
	}
	w := &watcher{callers: c, source: source, includeEntry: req.GetIncludeEntry(), ready: make(chan struct{}, 1)}
	go w.run()
	return w, nil
}

func remote(path string) bool {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return false
	}
	switch st.Type {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC:
		return true
	}
	return false
}

func (w *watcher) run() {
	defer w.source.close()
	for running := true; running; {
		err := w.source.read(w.enqueue)
		w.mu.Lock()
		if w.failed == nil {
			w.failed = err
		}
		running = w.failed == nil
		w.mu.Unlock()
		select {
		case w.ready <- struct{}{}:
		default:
		}
	}
}

func (w *watcher) enqueue(c change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch n := len(w.queue); {
	case w.failed != nil, n > 0 && w.queue[n-1] == c: // one long write is one change
	case n == maxQueued:
		w.failed = errOverflow
	default:
		w.queue = append(w.queue, c)
	}
}

// take empties the queue, and says why nothing more will come, if so.
func (w *watcher) take() ([]*filesystem.FilesystemEvent, error) {
	w.mu.Lock()
	changes, err := w.queue, w.failed
	w.queue = nil
	w.mu.Unlock()
	events := make([]*filesystem.FilesystemEvent, len(changes))
	for i, c := range changes {
		events[i] = &filesystem.FilesystemEvent{Name: text(c.name), Type: c.kind}
		if w.includeEntry && c.kind != filesystem.EventType_EVENT_TYPE_REMOVE && c.kind != filesystem.EventType_EVENT_TYPE_RENAME {
			events[i].Entry, _ = w.entry(filepath.Join(w.source.top, c.name)) // it may have gone
		}
	}
	return events, rpcError(err)
}

func (s *fileService) WatchDir(ctx context.Context, req *connect.Request[filesystem.WatchDirRequest], stream *connect.ServerStream[filesystem.WatchDirResponse]) error {
	w, err := s.watch(req.Header(), req.Msg)
	if err != nil {
		return err
	}
	defer w.source.close()
	idle := newKeepalives(req.Header())
	defer idle.Stop()
	err = stream.Send(&filesystem.WatchDirResponse{Event: &filesystem.WatchDirResponse_Start{Start: &filesystem.WatchDirResponse_StartEvent{}}})
	for err == nil {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-idle.C:
			err = stream.Send(&filesystem.WatchDirResponse{Event: &filesystem.WatchDirResponse_Keepalive{Keepalive: &filesystem.WatchDirResponse_KeepAlive{}}})
			idle.postpone()
		case <-w.ready:
			var events []*filesystem.FilesystemEvent
			events, err = w.take()
			for _, event := range events {
				if err := stream.Send(&filesystem.WatchDirResponse{Event: &filesystem.WatchDirResponse_Filesystem{Filesystem: event}}); err != nil {
					return err
				}
				idle.postpone()
			}
		}
	}
	return err
}

func (s *fileService) CreateWatcher(_ context.Context, req *connect.Request[filesystem.CreateWatcherRequest]) (*connect.Response[filesystem.CreateWatcherResponse], error) {
	w, err := s.watch(req.Header(), req.Msg)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.watchers) >= maxWatchers {
		w.source.close()
		return nil, connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("there are %d watchers already; stop one first", maxWatchers))
	}
	if s.watchers == nil {
		s.watchers = map[string]*watcher{}
	}
	id := rand.Text()
	s.watchers[id] = w
	return connect.NewResponse(&filesystem.CreateWatcherResponse{WatcherId: id}), nil
}

func (s *fileService) GetWatcherEvents(_ context.Context, req *connect.Request[filesystem.GetWatcherEventsRequest]) (*connect.Response[filesystem.GetWatcherEventsResponse], error) {
	s.mu.Lock()
	w := s.watchers[req.Msg.WatcherId]
	s.mu.Unlock()
	if w == nil {
		return nil, noWatcher(req.Msg.WatcherId)
	}
	events, err := w.take()
	if len(events) == 0 && err != nil {
		return nil, err
	}
	return connect.NewResponse(&filesystem.GetWatcherEventsResponse{Events: events}), nil
}

func (s *fileService) RemoveWatcher(_ context.Context, req *connect.Request[filesystem.RemoveWatcherRequest]) (*connect.Response[filesystem.RemoveWatcherResponse], error) {
	s.mu.Lock()
	w := s.watchers[req.Msg.WatcherId]
	delete(s.watchers, req.Msg.WatcherId)
	s.mu.Unlock()
	if w == nil {
		return nil, noWatcher(req.Msg.WatcherId)
	}
	w.source.close()
	return connect.NewResponse(&filesystem.RemoveWatcherResponse{}), nil
}

func noWatcher(id string) error {
	return connect.NewError(connect.CodeNotFound, fmt.Errorf("no watcher has the id %q", id))
}
