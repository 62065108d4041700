package chunkstore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// A fleet's two indexes of ownership records: by node, and by id alone. Both are hints,
// which are written before the record that they lead to and removed after it.
const (
	holdingsPrefix  = "holdings/"
	sandboxesPrefix = "sandboxes/"
)

// A Holding says that a node may own a sandbox. The epoch is part of its name, so the
// removal of a stale one never meets a new one.
type Holding struct {
	Node, Tenant, ID string
	Epoch            uint64
	// Recover means that others are to take the sandbox if the node dies.
	Recover bool
}

const recoverSuffix = ".recover"

func (h Holding) key() string {
	key := fmt.Sprintf("%s%s/%s/%s.%d", holdingsPrefix, h.Node, h.Tenant, h.ID, h.Epoch)
	if h.Recover {
		key += recoverSuffix
	}
	return key
}

// AddHolding enters a sandbox in both indexes.
func (cs *Store) AddHolding(ctx context.Context, h Holding) error {
	if err := checkNames(h.Node, h.Tenant, h.ID); err != nil {
		return err
	}
	if err := cs.store.Put(ctx, h.key(), nil); err != nil {
		return err
	}
	return cs.store.Put(ctx, sandboxesPrefix+h.ID, wrap(sandboxesPrefix+h.ID, tenancy{stamp{Format: format}, h.Tenant}, nil, nil))
}

type tenancy struct {
	stamp
	Tenant string `json:"tenant"`
}

// RemoveHolding takes a sandbox out of its node's index, and if it is gone for good out
// of the other too.
func (cs *Store) RemoveHolding(ctx context.Context, h Holding, gone bool) error {
	if err := checkNames(h.Node, h.Tenant, h.ID); err != nil {
		return err
	}
	if gone {
		if err := cs.store.Delete(ctx, sandboxesPrefix+h.ID); err != nil {
			return err
		}
	}
	return cs.store.Delete(ctx, h.key())
}

// TenantOf returns the tenant under which to look for a sandbox, or store.ErrNotFound.
func (cs *Store) TenantOf(ctx context.Context, sandbox string) (string, error) {
	if err := checkNames(sandbox); err != nil {
		return "", err
	}
	data, _, err := cs.store.Get(ctx, sandboxesPrefix+sandbox)
	if err != nil {
		return "", err
	}
	var t tenancy
	_, err = unwrap(sandboxesPrefix+sandbox, data, &t)
	return t.Tenant, err
}

// Holdings lists what a node may own of one tenant's, or with no tenant of all.
func (cs *Store) Holdings(ctx context.Context, node, tenant string) ([]Holding, error) {
	if tenant == "" {
		return cs.listHoldings(ctx, holdingsPrefix+node+"/")
	}
	return cs.listHoldings(ctx, holdingsPrefix+node+"/"+tenant+"/")
}

func (cs *Store) listHoldings(ctx context.Context, prefix string) (holdings []Holding, err error) {
	objects, err := cs.store.List(ctx, prefix)
	for _, object := range objects {
		key, recovers := strings.CutSuffix(object.Key, recoverSuffix)
		if parts := strings.Split(key, "/"); len(parts) == 4 {
			sandbox, number, _ := strings.Cut(parts[3], ".")
			if epoch, err := strconv.ParseUint(number, 10, 64); err == nil {
				holdings = append(holdings, Holding{parts[1], parts[2], sandbox, epoch, recovers})
			}
		}
	}
	return holdings, err
}

// purgeHoldings takes a tenant's sandboxes out of the indexes.
func (cs *Store) purgeHoldings(ctx context.Context, tenant string) error {
	holdings, err := cs.listHoldings(ctx, holdingsPrefix)
	for _, h := range holdings {
		if h.Tenant == tenant {
			err = errors.Join(err, cs.RemoveHolding(ctx, h, true))
		}
	}
	return err
}
