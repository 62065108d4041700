package node

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// The calls by which nodes keep each other up to date.
const (
	changedCall = "changed-" // and a journal's name
	secretsCall = "changed-secrets"
	issuerCall  = "changed-issuer"
	tallyCall   = "tally"
	storeCall   = "which-store"
)

// A change is told to tellAtOnce nodes at a time, for at most tellFor.
const tellAtOnce, tellFor = 64, 2 * time.Second

func (s *shared) answerPeers(secretsChanged func(ctx context.Context, tenant string) error) {
	mux := s.peers.Mux
	for _, j := range []*kv.Map{s.accounts, s.templates} {
		rpc.Handle(mux, changedCall+j.Name, func(ctx context.Context, notice []byte) (struct{}, error) { return struct{}{}, j.Receive(ctx, notice) })
	}
	rpc.Handle(mux, secretsCall, func(ctx context.Context, tenant string) (struct{}, error) {
		// The teller may stop waiting before the store has answered.
		return struct{}{}, secretsChanged(context.WithoutCancel(ctx), tenant)
	})
	rpc.Handle(mux, tallyCall, func(_ context.Context, report tenancy.Report) (tenancy.Totals, error) {
		return s.tally.Take(report), nil
	})
	rpc.Handle(mux, storeCall, func(context.Context, struct{}) (string, error) { return s.key.Own().ID(), nil })
}

// servingNodes lists, in order, those that answer calls. The list must not be changed.
func (s *shared) servingNodes() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.changed:
	default:
		if s.changed != nil {
			return s.serving
		}
	}
	s.changed, s.serving = s.cluster.Changes(), nil
	for _, m := range s.cluster.Members() {
		if m.Liveness == cluster.Alive && m.State != cluster.Starting && m.State != cluster.Stopping {
			s.serving = append(s.serving, m.ID)
		}
	}
	return s.serving
}

// others is servingNodes without this one, in a random order.
func (s *shared) others() []string {
	others := slices.DeleteFunc(slices.Clone(s.servingNodes()), func(id string) bool { return id == s.db.NodeID })
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return others
}

// tell makes a call on all other nodes. One that it misses finds the change in the store.
func (s *shared) tell(ctx context.Context, call string, message any) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tellFor)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(tellAtOnce)
	for _, id := range s.others() {
		if ctx.Err() != nil {
			break
		}
		group.Go(func() error {
			_, err := rpc.Call[struct{}](ctx, s.peers, id, call, message)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		s.log.Debug("a node was not told of a change", "call", call, "error", err)
	}
}

// report goes to the node with the lowest id.
func (s *shared) report(ctx context.Context, report tenancy.Report) (tenancy.Totals, error) {
	if serving := s.servingNodes(); len(serving) > 0 && serving[0] != s.db.NodeID {
		return rpc.Call[tenancy.Totals](ctx, s.peers, serving[0], tallyCall, report)
	}
	return s.tally.Take(report), nil
}

// checkSameStore asks a few of the other nodes, and goes by the first that answers.
func (s *shared) checkSameStore(ctx context.Context, key *keyring.FleetKey) error {
	others := s.others()
	for _, id := range others[:min(len(others), 3)] {
		brief, cancel := context.WithTimeout(ctx, outagePatience)
		theirs, err := rpc.Call[string](brief, s.peers, id, storeCall, struct{}{})
		cancel()
		if err == nil && theirs != key.Own().ID() {
			return fmt.Errorf("node %s of this fleet has another store than this node; give all of them the same bucket and prefix with --store", id)
		}
		if err == nil {
			break
		}
	}
	return nil
}
