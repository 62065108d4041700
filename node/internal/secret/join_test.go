package secret

import (
	"context"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
)

func TestNodesBringTheirSecretsToAFleet(t *testing.T) {
	f := kvtest.New(t)
	keys := must(keyring.New(nil))(t)
	keys.JoinFleet(f.Key)
	var nodes []*Service
	join := func(s *Service) (remarks []string) {
		s.Close()
		config := s.config
		config.Store, config.Keys, config.Refresh = f, keys, time.Hour
		config.Changed = func(ctx context.Context, tenant string) {
			for _, node := range nodes {
				check(t, node.Refresh(ctx, tenant))
			}
		}
		remarks = must(Contribute(t.Context(), config))(t)
		must(Contribute(t.Context(), config))(t)
		nodes = append(nodes, newService(t, config))
		return remarks
	}
	first, second := newService(t, Config{}), newService(t, Config{})
	first.set(t, value)
	second.set(t, newer)
	ca := must(first.Prepare(t.Context(), tenant, nil))(t)
	must(second.Prepare(t.Context(), tenant, nil))(t)
	if alone, later := join(first), join(second); len(alone) != 0 || len(later) != 2 {
		t.Errorf("the remarks were %q and %q; want none, and then one each on the CA and the secret", alone, later)
	}
	join(newService(t, Config{}))

	for _, s := range nodes {
		if list := must(s.List(t.Context(), tenant))(t); len(list) != 2 {
			t.Fatalf("the secrets are %+v", list)
		}
		if s.gives(t, "TOKEN") != value || s.gives(t, "TOKEN_"+second.config.DB.NodeID) != newer || must(s.Prepare(t.Context(), tenant, nil))(t) != ca {
			t.Errorf("a node gives %q, or has lost the second's secret or the first's CA", s.gives(t, "TOKEN"))
		}
		must(s.issue(t.Context(), tenant, host))(t)
	}
	check(t, nodes[0].Delete(t.Context(), tenant, "TOKEN"))
	wantCode(t, "a deleted secret", failure(nodes[2].Bind(t.Context(), tenant, nil, bound)), api.CodeSecretNotFound)
}

func TestANodeThatWasAwayDoesNotBringBackADeletedTenantsCA(t *testing.T) {
	away := newService(t, Config{})
	must(away.Prepare(t.Context(), tenant, nil))(t)
	away.Close()
	config := away.config
	check(t, config.Store.Delete(t.Context(), authorityObject(tenant)))
	config.Doomed = func(string) bool { return true }
	back := newService(t, config)
	check(t, back.syncAuthority(t.Context(), tenant))
	check(t, back.Forget(t.Context(), tenant))
	if left, copies := must(config.Store.List(t.Context(), "tenants/"))(t), must(config.DB.SealedCopies())(t); len(left)+len(copies) > 0 {
		t.Errorf("the store has %v, and the node %d copies", left, len(copies))
	}
}
