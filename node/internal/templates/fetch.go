package templates

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/rootfs"
)

// A fetcher is how the node reaches the world for one build, push or pull.
type fetcher struct {
	*egress.Fetcher
	options rootfs.Options
}

// guestOf is whom the egress policy and its log see, whether the node or a VM connects.
func guestOf(t *state.Build) egress.Guest {
	return egress.Guest{Tenant: t.Tenant, ID: "template:" + t.Name, Policy: t.Egress}
}

// newFetcher acts under t's egress policy, until it is closed. Only an operator's
// visits to registries may use the node's own credentials, and go straight out unless
// t states a policy.
func (r *Builder) newFetcher(t *state.Build, operator bool) (*fetcher, error) {
	way, err := r.Egress.Fetcher(guestOf(t))
	if err != nil {
		return nil, err
	}
	f := &fetcher{way, r.Images}
	f.options.Tenant = t.Tenant
	if f.options.Anonymous = !operator; !operator || t.Egress != nil {
		f.options.Dial, f.options.Admit = way.Dial, way.Admit
	}
	return f, nil
}

// images returns the options for one image. credentials, which may be nil, are for its registry.
func (f *fetcher) images(credentials *api.Credentials, log func(string)) rootfs.Options {
	options := f.options
	options.Credentials, options.Progress = (*rootfs.Credentials)(credentials), log
	return options
}
