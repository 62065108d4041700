package api

import (
	"context"
	"net/http"
)

// MaxPool is the most guests that one pool can hold.
const MaxPool = 1000

// PoolRequest sets the bounds of the pool of one template and size.
type PoolRequest struct {
	Template string `json:"template" minLength:"1" maxLength:"256" doc:"As a create would name it. It need not exist yet."`
	// Size is the template's own where it is zero.
	Size
	Min int `json:"min,omitempty" minimum:"0" maximum:"1000" doc:"How many guests to hold even with no demand."`
	Max int `json:"max" minimum:"0" maximum:"1000" doc:"How many to hold at most. Zero removes the pool."`
}

// Pool is a stock of restored, paused guests, which creates take from.
type Pool struct {
	PoolRequest
	Tenant  string `json:"tenant"`
	Ready   int    `json:"ready"`
	Target  int    `json:"target" doc:"The creates of the last minute, within min and max."`
	Hits    int64  `json:"hits" doc:"Since the node started, like misses."`
	Misses  int64  `json:"misses"`
	Problem string `json:"problem,omitempty" doc:"Why it is not being filled."`
}

// PoolList lists the pools of all tenants.
type PoolList struct {
	Pools []Pool `json:"pools"`
}

// SetPool makes, changes or removes a pool. It needs an operator's key.
func (c *Client) SetPool(ctx context.Context, r PoolRequest) error {
	return c.do(ctx, request{method: http.MethodPut, path: []string{"pools"}, value: r})
}

// ListPools returns the node's pools. It needs an operator's key.
func (c *Client) ListPools(ctx context.Context) ([]Pool, error) {
	list, err := callValue[PoolList](ctx, c, request{method: http.MethodGet, path: []string{"pools"}})
	return list.Pools, err
}
