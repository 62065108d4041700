package secret

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
)

const maxSecrets = 256 // of a tenant

// An entry is one version of a secret. It never changes.
type entry struct {
	api.Secret
	box        seal.Box    // of one that was set through the API
	definition *Definition // of the operator's
}

func boxName(tenant, name string) string { return valuesObject(tenant) + "/" + name }

func decodeValues(tenant string, content []byte) (map[string]*entry, error) {
	entries := map[string]*entry{}
	if content == nil {
		return entries, nil
	}
	boxes, err := seal.Decode(valuesObject(tenant), content)
	for name, b := range boxes {
		e := &entry{box: b}
		if json.Unmarshal(b.Public, &e.Secret) != nil || e.Name != name {
			return nil, seal.Damaged(valuesObject(tenant))
		}
		entries[name] = e
	}
	return entries, err
}

// lookup returns nil if the node knows of no such secret. It never waits.
func (s *Service) lookup(tenant, name string) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.defined[tenant][name], s.stored[tenant][name])
}

// follow has the tenant's secrets refreshed from now on, even if it has none yet.
func (s *Service) follow(tenant string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, followed := s.stored[tenant]; !followed {
		s.stored[tenant] = nil
	}
}

// sync brings the node's copy up to date.
func (s *Service) sync(ctx context.Context, tenant string) error {
	return s.change(ctx, tenant, func(map[string]*entry) (bool, error) { return false, nil })
}

// change passes the tenant's secrets through edit, again if another node wrote
// meanwhile, and makes the outcome the node's copy.
func (s *Service) change(ctx context.Context, tenant string, edit func(map[string]*entry) (changed bool, err error)) error {
	key := valuesObject(tenant)
	unlock, err := s.objects.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	var written []byte
	for {
		content, version, err := s.fetch(ctx, key)
		if err != nil {
			return err
		}
		entries, err := decodeValues(tenant, content)
		if err != nil {
			return err
		}
		s.adopt(tenant, maps.Clone(entries), content)
		if written != nil && bytes.Equal(content, written) {
			return nil // the write met itself, after a lost reply
		}
		if changed, err := edit(entries); err != nil || !changed {
			return err
		}
		boxes := map[string]seal.Box{}
		for name, e := range entries {
			boxes[name] = e.box
		}
		if written, err = seal.Encode(boxes); err != nil {
			return err
		}
		if _, err = s.config.Store.PutIf(ctx, key, written, version); err == nil {
			s.adopt(tenant, entries, written)
		}
		if !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
}

// adopt puts entries into use, even if the disk is too full for their copy.
func (s *Service) adopt(tenant string, entries map[string]*entry, content []byte) {
	s.mu.Lock()
	if _, followed := s.stored[tenant]; followed || content != nil {
		s.stored[tenant] = entries
	}
	maps.DeleteFunc(s.leases, func(key leaseKey, l lease) bool {
		return key.tenant == tenant && l.of.definition == nil && entries[key.name] == nil
	})
	s.mu.Unlock()
	if err := s.keepCopy(valuesObject(tenant), content); err != nil {
		s.config.Log.Error("cannot save a copy of the secrets", "tenant", tenant, "error", err)
	}
}

func (s *Service) resealValues(ctx context.Context, tenant string) error {
	return s.change(ctx, tenant, func(entries map[string]*entry) (some bool, err error) {
		for name, e := range entries {
			b, changed, err := s.sealer.Reseal(ctx, tenant, boxName(tenant, name), e.box)
			if err != nil {
				return false, err
			}
			entries[name], some = &entry{Secret: e.Secret, box: b}, some || changed
		}
		return some, nil
	})
}

// List returns a tenant's secrets by name.
func (s *Service) List(ctx context.Context, tenant string) ([]api.Secret, error) {
	if err := s.sync(ctx, tenant); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string]*entry{}
	maps.Copy(all, s.stored[tenant])
	maps.Copy(all, s.defined[tenant])
	list := []api.Secret{}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		list = append(list, all[name].Secret)
	}
	return list, nil
}

// Get describes a secret.
func (s *Service) Get(ctx context.Context, tenant, name string) (api.Secret, error) {
	if err := s.sync(ctx, tenant); err != nil {
		return api.Secret{}, err
	}
	if e := s.lookup(tenant, name); e != nil {
		return e.Secret, nil
	}
	return api.Secret{}, notFound(name)
}

func notFound(name string) error {
	return api.Errorf(api.CodeSecretNotFound, "there is no secret %.80q; `kiln secret ls` lists them, and `kiln secret set` makes one", name)
}

func (s *Service) checkOwn(tenant, name string) error {
	if s.defined[tenant][name] != nil {
		return api.Errorf(api.CodeForbidden, "the secret %s is defined in the node's configuration, and only the operator can change it there", name)
	}
	return nil
}

// Set makes or replaces a secret. This node's next request has the new value.
func (s *Service) Set(ctx context.Context, tenant, name string, r api.SecretRequest) (view api.Secret, err error) {
	if err := s.checkOwn(tenant, name); err != nil {
		return view, err
	}
	if err := s.checkRequest(ctx, tenant, name, &r); err != nil {
		return view, err
	}
	err = s.change(ctx, tenant, func(entries map[string]*entry) (bool, error) {
		now := time.Now().UTC()
		view = api.Secret{Name: name, Placeholder: placeholder(name), Hosts: []string{}, Headers: defaultHeaders, CreatedAt: now}
		if old := entries[name]; old != nil {
			// Whoever can write to the store must not choose the new value's hosts.
			if _, err := s.sealer.Open(ctx, tenant, boxName(tenant, name), old.box); err != nil {
				return false, fmt.Errorf("the secret %s: %w; or delete it and set it anew", name, err)
			}
			view = old.Secret
		} else if len(entries) >= maxSecrets {
			return false, api.Errorf(api.CodeLimitReached, "a tenant has at most %d secrets; delete one first", maxSecrets)
		}
		view.Source, view.Vault, view.Version, view.UpdatedAt = api.SecretSourceValue, r.Vault, view.Version+1, now
		if r.Vault != nil {
			view.Source = api.SecretSourceVault
		}
		if r.Hosts != nil {
			view.Hosts = r.Hosts
		}
		if r.Headers != nil {
			view.Headers = r.Headers
		}
		if r.Allow != nil {
			view.Allow = r.Allow
		}
		if r.Deny != nil {
			view.Deny = r.Deny
		}
		if err := checkPermits(view.Hosts, view.Allow, view.Deny); err != nil {
			return false, api.Errorf(api.CodeInvalidRequest, "%v", err)
		}
		if r.Labels != nil {
			view.Labels = r.Labels
		}
		b, err := s.sealer.Seal(ctx, tenant, boxName(tenant, name), view, []byte(r.Value))
		entries[name] = &entry{Secret: view, box: b}
		return true, err
	})
	return view, s.notifyChange(ctx, tenant, err)
}

// notifyChange tells of a change, unless err says that it failed. It returns err.
func (s *Service) notifyChange(ctx context.Context, tenant string, err error) error {
	if err == nil && s.config.Changed != nil {
		s.config.Changed(ctx, tenant)
	}
	return err
}

// Refresh takes in a change that another node has announced, if this one has a copy.
func (s *Service) Refresh(ctx context.Context, tenant string) error {
	s.mu.Lock()
	_, followed := s.stored[tenant]
	s.mu.Unlock()
	if !followed {
		return nil
	}
	return s.sync(ctx, tenant)
}

// checkRequest also puts the request into its usual spelling.
func (s *Service) checkRequest(ctx context.Context, tenant, name string, r *api.SecretRequest) error {
	var hostsErr, headersErr, valueErr error
	r.Hosts, hostsErr = cleanHosts(r.Hosts)
	if r.Headers != nil {
		r.Headers, headersErr = cleanHeaders(r.Headers)
	}
	switch {
	case (r.Value == "") == (r.Vault == nil):
		valueErr = errors.New("give either a value or a path in Vault")
	case r.Vault == nil:
		r.Value, valueErr = cleanValue(r.Value)
	case s.config.Vault == nil:
		valueErr = errors.New("this node has no Vault; the operator names one in [secrets.vault]")
	default:
		valueErr = checkVaultRef(*r.Vault)
	}
	if err := cmp.Or(checkName(name), hostsErr, headersErr, checkLabels(r.Labels), valueErr); err != nil {
		return api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	// A node of release 1 would send the value with any request.
	if hold := s.config.HoldNewFormats; hold != nil && len(r.Allow)+len(r.Deny) > 0 {
		if err := hold(); err != nil {
			return api.Errorf(api.CodeInvalidRequest, "allow and deny: %v", err)
		}
	}
	if r.Vault != nil {
		if _, err := s.readVault(ctx, tenant, *r.Vault); err != nil {
			return api.Errorf(api.CodeSecretUnavailable, "%v", err)
		}
	}
	return nil
}

// Delete revokes a secret. It needs no key.
func (s *Service) Delete(ctx context.Context, tenant, name string) error {
	if err := s.checkOwn(tenant, name); err != nil {
		return err
	}
	err := s.change(ctx, tenant, func(entries map[string]*entry) (bool, error) {
		if entries[name] == nil {
			return false, notFound(name)
		}
		delete(entries, name)
		return true, nil
	})
	return s.notifyChange(ctx, tenant, err)
}
