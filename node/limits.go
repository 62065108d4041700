package node

import "github.com/kilnvm/kiln/api"

// LimitsConfig holds each sandbox's limits.
type LimitsConfig struct{}

func (c LimitsConfig) resolve() api.Limits { return api.Limits{} }
