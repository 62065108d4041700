package sandbox

import (
	"context"
	"strings"
	"sync"
	"time"

	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// followers turn each tenant's events into work.
type followers struct {
	life    context.Context
	backend *backend.Backend
	cache   client.Reader
	wake    func(client.ObjectKey)
	// examine hears of each sandbox that may be a stray.
	examine func(namespace, id string)

	namespaces sync.Map
}

// follow goes on until the namespace has no tenant.
func (f *followers) follow(namespace string) {
	if _, following := f.namespaces.LoadOrStore(namespace, true); following {
		return
	}
	go func() {
		defer f.namespaces.Delete(namespace)
		for lost := false; f.life.Err() == nil; backend.Sleep(f.life, time.Second) {
			err := f.listAndFollow(f.life, namespace, func() { lost = false })
			if !lost && f.life.Err() == nil {
				log.FromContext(f.life).Error(err, "Kiln's events have stopped", "namespace", namespace)
				f.wakeAll(namespace, "")
			}
			if lost = true; api.CodeOf(err) == api.CodeTenantNotFound {
				return
			}
		}
	}()
}

func (f *followers) listAndFollow(ctx context.Context, namespace string, listed func()) error {
	kiln := f.backend.For(namespace)
	first, err := kiln.ListSandboxes(ctx, api.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	listed()
	if err := f.catchUp(ctx, namespace, ""); err != nil {
		return err
	}
	for event, err := range kiln.Events(ctx, first.Cursor, true) {
		switch {
		case err != nil:
			return err
		case event.Type == api.EventNodeUnreachable:
			f.wakeAll(namespace, event.Node)
		case event.Type == api.EventNodeReachable:
			// Its events go on from about the listing, which may have lacked its sandboxes.
			if err := f.catchUp(ctx, namespace, event.Node); err != nil {
				return err
			}
		case event.Type == api.EventCreated:
			f.examine(namespace, event.Sandbox)
		case strings.HasPrefix(event.Type, "sandbox."):
			for _, s := range withID(ctx, f.cache, namespace, event.Sandbox) {
				f.wake(client.ObjectKeyFromObject(&s))
			}
		}
	}
	return nil
}

// catchUp makes up for events that were missed, of one node or of all.
func (f *followers) catchUp(ctx context.Context, namespace, node string) error {
	f.wakeAll(namespace, node)
	for box, err := range f.backend.For(namespace).Sandboxes(ctx, api.ListOptions{Labels: map[string]string{backend.ClusterLabel: f.backend.Cluster}, Limit: 1000}) {
		if err != nil {
			return backend.Ignore(err, api.CodeNodeUnreachable)
		}
		f.examine(namespace, box.ID)
	}
	return nil
}

func (f *followers) wakeAll(namespace, node string) {
	var list agents.SandboxList
	_ = f.cache.List(f.life, &list, client.InNamespace(namespace), client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		if s := &list.Items[i]; node == "" || s.Status.NodeName == node || s.Status.NodeName == "" {
			f.wake(client.ObjectKeyFromObject(s))
		}
	}
}

func withID(ctx context.Context, cache client.Reader, namespace, id string) []agents.Sandbox {
	var list agents.SandboxList
	_ = cache.List(ctx, &list, client.InNamespace(namespace), client.MatchingFields{byID: id}, client.UnsafeDisableDeepCopy)
	return list.Items
}
