package sandbox

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// No host reads a volume's file system, so its files are reached through a *server*: a sandbox with
// no image, that has only the volume. It serves file calls, and a shared volume to other guests. It is
// made when it is needed, is in no listing, never moves, and is deleted where another would be paused.

// serverSize is that of each server. Its memory is its cache.
var serverSize = api.Size{CPUs: 1, MemoryBytes: 256 << 20, DiskBytes: launch.ServerDisk}

// serverIdle is how long one waits for its next call.
const serverIdle = 30 * time.Second

// Open returns a session with a volume's server, whose root is the volume. If another node has that,
// the error is an owner.MovedError.
func (v *Volumes) Open(ctx context.Context, tenant, name string, write bool) (*Session, error) {
	if err := v.steps.launcher.Access.Secrets.CheckKey(tenant); err != nil {
		return nil, err
	}
	return v.open(ctx, tenant, name, "", write)
}

// Dial is Open for a guest's connection to a shared volume.
func (v *Volumes) Dial(ctx context.Context, tenant string, m state.Mount) (net.Conn, error) {
	session, err := v.open(ctx, tenant, m.Volume, m.ID, true)
	if err != nil {
		return nil, err
	}
	conn, err := session.vm.DialShare(ctx, m.ReadOnly)
	if err != nil {
		session.Close()
		return nil, err
	}
	return duplex.OnClose(conn, session.Close), nil
}

// open is for the volume with that id, if one is given.
func (v *Volumes) open(ctx context.Context, tenant, name, id string, write bool) (session *Session, err error) {
	unlock, err := v.opening.Lock(ctx, tenant+"/"+name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	err = store.RetryConflicts(ctx, func() error {
		found, err := v.Find(ctx, tenant, name)
		if err != nil {
			return err
		} else if id != "" && found.ID != id {
			return api.Errorf(api.CodeVolumeNotFound, "the volume %s has been deleted", name)
		}
		if session = v.join(ctx, found, write); session != nil {
			return nil
		}
		if node := ids.Birth(cmp.Or(found.Writer, found.ID)); found.Served && v.steps.owner.IsPeer(node) {
			return movedTo(node, "node %s serves the volume %s", node, name)
		}
		if node := v.StandIn(); node != "" {
			return movedTo(node, "this node takes no sandboxes, and so starts no server")
		}
		session, err = v.startServer(ctx, found, write || found.Shared || found.Content.Unsynced)
		if now, _ := v.Find(ctx, tenant, name); api.CodeOf(err) == api.CodeVolumeInUse && now.Served && now.Writer != found.Writer {
			return store.ErrConflict // another node was quicker
		}
		return err
	})
	return session, err
}

// join returns nil unless this node has a server that will do.
func (v *Volumes) join(ctx context.Context, found state.Volume, write bool) *Session {
	server := found.Writer
	if reader, has := v.readers.Load(found.ID); !found.Served && has && !write {
		server = reader.(string)
	} else if !found.Served {
		return nil
	}
	sb := v.steps.table.get(server)
	if sb == nil {
		v.readers.CompareAndDelete(found.ID, server)
		return nil
	}
	if session := sb.openSession(); session != nil {
		return session
	}
	_ = v.steps.exclusively(ctx, sb, v.steps.followFence)
	return sb.openSession()
}

func (v *Volumes) startServer(ctx context.Context, found state.Volume, write bool) (*Session, error) {
	m := state.Mount{Mount: api.Mount{Volume: found.Name, Path: "/volume", ReadOnly: !write}, ID: found.ID, SizeBytes: found.SizeBytes}
	if write {
		m.Index = protocol.ReadOnlyBays
	}
	// The fence is that of a sandbox that recovers. With no checkpoint, this one does not.
	model := &state.Sandbox{Tenant: found.Tenant, Size: serverSize, Mounts: []state.Mount{m}, Serves: true, Shares: found.Shared}
	model.ID, model.Recover = ids.New(v.steps.db.NodeID), v.fenced
	from, err := v.steps.launcher.OpenServer(ctx)
	if err != nil {
		return nil, err
	}
	var room undo.Stack
	defer room.Run()
	t := v.steps.room.ticketFor(context.Background())
	defer t.release()
	if err := t.await(ctx, model, 1); err != nil {
		return nil, err
	}
	t.use(&room)
	records, err := v.steps.spawn(ctx, &room, model, from, 1, crashpoint.CreateStarted, crashpoint.CreateCommitted)
	if err != nil {
		return nil, err
	}
	sb := v.steps.table.get(model.ID)
	if sb == nil {
		return nil, notFound(model.ID)
	}
	// Until the store knows the server, another node would take its claim for a void one.
	session := sb.openSession()
	if err = errNoLease; session != nil {
		err = v.announce(context.WithoutCancel(ctx), sb, records[0])
	}
	if err != nil {
		if session != nil {
			session.Close()
		}
		return nil, errors.Join(err, unlessGone(v.manager.deleteHere(sb)))
	}
	if !write {
		v.readers.Store(found.ID, sb.id)
	}
	return session, nil
}

func (v *Volumes) announce(ctx context.Context, sb *sandbox, record *state.Sandbox) error {
	if !v.fenced {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*storePatience)
	defer cancel()
	if err := v.uploader.begin(ctx, sb); err != nil {
		return err
	}
	if err := sb.owner.Publish(ctx); err != nil {
		return err
	}
	return v.Confirm(ctx, record)
}

// retireServer deletes a server, unless it has calls. It reports whether it has.
func (l lifecycle) retireServer(sb *sandbox, reason string) (bool, error) {
	var idle bool
	if sb.locked(func() { idle, sb.pausing = sb.calls == 0 || sb.vm == nil, sb.calls == 0 }); !idle {
		return false, nil
	}
	return true, l.delete(sb, reason)
}
