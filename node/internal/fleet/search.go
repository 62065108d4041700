package fleet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"slices"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
)

var signerCall = call[ingress.Signature, string]{"signer", func(f *Fleet, ctx context.Context, s ingress.Signature) (string, error) {
	return f.Directory.Signer(ctx, "another node", s), nil
}}

// FindSigner returns the id of the sandbox that a signed link is for, or "". Unless that
// is this node's, it asks all the others.
func (f *Fleet) FindSigner(ctx context.Context, client string, s ingress.Signature) string {
	id := f.Directory.Signer(ctx, client, s)
	if id != "" {
		return id
	}
	done, err := f.searches.Wait(ctx, client)
	if err != nil {
		return ""
	}
	defer done()
	ctx, found := promptly(ctx)
	defer found()
	others := f.members(func(m cluster.Member) bool { return isAlive(m) && m.ID != f.self })
	for _, a := range gather(others, func(node string) (string, error) {
		id, err := signerCall.on(ctx, f, node, s)
		if id != "" {
			found()
		}
		return id, err
	}) {
		id = cmp.Or(id, a.value)
	}
	return id
}

// Home names the node for work that takes several requests. All nodes name the same one
// for a key, as long as they see the same members.
func (f *Fleet) Home(key string) string {
	return slices.MaxFunc(append(f.members(isAlive), f.self), func(a, b string) int {
		x, y := sha256.Sum256([]byte(a+key)), sha256.Sum256([]byte(b+key))
		return bytes.Compare(x[:], y[:])
	})
}

func isAlive(m cluster.Member) bool { return m.Liveness == cluster.Alive }
