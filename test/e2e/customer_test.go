package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// A customer is a tenant's side of a node: its calls go with the tenant's key. Only
// the operator's testNode may start or stop the node.
type customer struct {
	*testNode
	name, keyID string
	operator    *testNode
}

// startPublishing starts a node whose template "busybox" is published.
func startPublishing(t testing.TB, config string) *testNode {
	t.Helper()
	n := newNode(t, config)
	n.start(t)
	n.publishBusybox(t)
	return n
}

func (n *testNode) publishBusybox(t testing.TB) {
	t.Helper()
	must(n.bake(t, api.BuildRequest{Name: busybox, Publish: true}, vmmtest.Busybox(t)))(t)
}

// customer makes a tenant, which is deleted with all that it has when the test ends.
func (n *testNode) customer(t testing.TB, name string, quota api.Quota) customer {
	t.Helper()
	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: name, Quota: quota}))(t)
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		if err := n.DeleteTenant(context.Background(), name); api.CodeOf(err) != api.CodeTenantNotFound {
			check(t, err)
			n.awaitNoTenant(t, name)
		}
	})
	return customer{name: name, operator: n}.withKey(t, api.ScopeTenant)
}

// withKey is the same tenant with a new key.
func (c customer) withKey(t testing.TB, scope api.Scope) customer {
	t.Helper()
	key := must(c.operator.AsTenant(c.name).CreateKey(t.Context(), api.CreateKeyRequest{Scope: scope}))(t)
	// With no process, it leaves its sandboxes to the tenant's deletion.
	c.testNode = &testNode{Client: must(api.NewClient(c.operator.url, key.Secret))(t), url: c.operator.url, key: key.Secret, bin: c.operator.bin}
	c.keyID = key.ID
	return c
}

func (c customer) update(t testing.TB, request api.UpdateTenantRequest) {
	t.Helper()
	must(c.operator.UpdateTenant(t.Context(), c.name, request))(t)
}

func (c customer) limit(t testing.TB, most api.Holdings) {
	t.Helper()
	c.update(t, api.UpdateTenantRequest{Quota: &api.Quota{Holdings: most}})
}

func (c customer) used(t testing.TB) api.Holdings {
	t.Helper()
	used := must(c.operator.GetTenant(t.Context(), c.name))(t).Used
	used.DiskBytes = 0 // which is measured now and then, and not counted
	return used
}

// seenByOperator is one of the tenant's sandboxes, for the operator to act on.
func (c customer) seenByOperator(b box) box {
	b.node = &testNode{Client: c.operator.AsTenant(c.name)}
	return b
}

func (n *testNode) awaitNoTenant(t testing.TB, name string) {
	t.Helper()
	eventually(t, func() error {
		if tenant, err := n.GetTenant(context.Background(), name); api.CodeOf(err) != api.CodeTenantNotFound {
			return fmt.Errorf("the tenant is still there: %+v, %w", tenant, err)
		}
		return nil
	})
}

// objectsOf lists what the store has under a tenant's prefix.
func (n *testNode) objectsOf(tenant string) (paths []string) {
	for path := range n.storeFiles() {
		if strings.Contains(path, "/store/tenants/"+tenant+"/") {
			paths = append(paths, path)
		}
	}
	return paths
}
