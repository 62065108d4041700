package secret

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// Contribute adds the node's copies to the store of a fleet that it joins, under the
// fleet's keys. It must come before Open, which would take the store's for the truth. It
// returns a remark on each thing that does not stay as it was, and is safe to repeat.
func Contribute(ctx context.Context, config Config) (remarks []string, err error) {
	s, err := load(config)
	if err != nil {
		return nil, err
	}
	for _, tenant := range slices.Sorted(maps.Keys(s.authorities)) {
		own := s.knownAuthority(tenant)
		if err := s.syncAuthority(ctx, tenant); err != nil {
			return nil, fmt.Errorf("the CA of the tenant %s: %w", tenant, err)
		}
		if own != nil && own.pem != s.knownAuthority(tenant).pem {
			remarks = append(remarks, fmt.Sprintf("the fleet's CA for the tenant %s replaces this node's, so its older sandboxes here may refuse the connections that carry secrets", tenant))
		}
	}
	for _, tenant := range slices.Sorted(maps.Keys(s.stored)) {
		more, err := s.contribute(ctx, tenant)
		if err != nil {
			return nil, fmt.Errorf("the secrets of the tenant %s: %w", tenant, err)
		}
		remarks = append(remarks, more...)
	}
	return remarks, nil
}

func (s *Service) contribute(ctx context.Context, tenant string) (remarks []string, err error) {
	own, kept := s.stored[tenant], s.copies[valuesObject(tenant)]
	err = s.change(ctx, tenant, func(entries map[string]*entry) (changed bool, _ error) {
		// Until the store has them, the node's copy is what the next attempt starts from.
		if err := s.keepCopy(valuesObject(tenant), kept); err != nil {
			return false, err
		}
		remarks = nil
		for _, name := range slices.Sorted(maps.Keys(own)) {
			view := own[name].Secret
			if theirs := entries[name]; theirs != nil && !theirs.CreatedAt.Equal(view.CreatedAt) {
				view.Name = name[:min(len(name), 120)] + "_" + s.config.DB.NodeID
				view.Placeholder = placeholder(view.Name)
				remarks = append(remarks, fmt.Sprintf("the fleet has a secret %s of the tenant %s, so this node's is now called %s", name, tenant, view.Name))
			}
			if entries[view.Name] != nil {
				continue
			}
			value, err := s.sealer.Open(ctx, tenant, boxName(tenant, name), own[name].box)
			if err != nil {
				return false, fmt.Errorf("%s: %w", name, err)
			}
			b, err := s.sealer.Seal(ctx, tenant, boxName(tenant, view.Name), view, value)
			if err != nil {
				return false, err
			}
			entries[view.Name], changed = &entry{Secret: view, box: b}, true
		}
		return changed, nil
	})
	if err != nil {
		return nil, err
	}
	return remarks, s.resealValues(ctx, tenant)
}
