package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

type newSnapshot struct {
	Name   string
	Memory *bool
}

// createSnapshot makes a template of a checkpoint, which it then deletes.
func createSnapshot(c *call, asked newSnapshot) (any, error) {
	if isFalse(asked.Memory) {
		return nil, unsupported("a snapshot without memory", "take a whole one, or pause the sandbox without its memory")
	}
	checkpoint, err := c.v1.CreateCheckpoint(c.ctx, c.id(), api.CheckpointRequest{})
	if err != nil {
		return nil, err
	}
	// If this fails, the checkpoint goes with its sandbox.
	defer func() { _ = c.v1.DeleteCheckpoint(context.WithoutCancel(c.ctx), c.id(), checkpoint.ID) }()
	sandbox, err := c.v1.GetSandbox(c.ctx, c.id())
	if err != nil {
		return nil, err
	}
	t, err := c.v1.OnNode(sandbox.Node).BuildTemplate(c.ctx, api.BuildRequest{
		Name:       cmp.Or(toRef(asked.Name), "snapshot-"+strings.ToLower(rand.Text()[:16])),
		Checkpoint: &api.CheckpointRef{Sandbox: sandbox.ID, Checkpoint: checkpoint.ID},
	}, nil, nil)
	if err != nil {
		return nil, err
	}
	return showSnapshot(*t), nil
}

func showSnapshot(t api.Template) object {
	names := []string{}
	for _, tag := range shownTags(t.Tags) {
		names = append(names, t.Name+":"+tag)
	}
	return object{"snapshotID": append(names, t.BuildID)[0], "names": names}
}

func listSnapshots(c *call) (any, error) {
	all, err := c.v1.ListTemplates(c.ctx)
	if err != nil {
		return nil, err
	}
	sandbox := c.URL.Query().Get("sandboxID")
	name, tag := splitRef(toRef(c.URL.Query().Get("name")))
	all = slices.DeleteFunc(all, func(t api.Template) bool {
		return !t.FromCheckpoint || sandbox != "" && t.Sandbox != sandbox || name != "" && t.Name != name || tag != "" && !slices.Contains(t.Tags, tag)
	})
	return page(c, maxPage, all, true, func(t api.Template) string { return timeKey(t.CreatedAt, t.BuildID) }, showSnapshot)
}
