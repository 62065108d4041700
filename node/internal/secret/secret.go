// Package secret lets sandboxes use credentials that they never hold.
//
// A tenant has two objects in the store: its secrets, and the certificate authority
// with which the node ends its guests' TLS. The node keeps a copy of both, so that
// guests start and make requests without the store. Values and the CA's key are
// sealed in either place, and in the clear only in the node's memory.
package secret

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
	"github.com/kilnvm/kiln/node/internal/secret/sigv4"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Config is what a service works with.
type Config struct {
	DB    *state.DB
	Store store.Store
	Keys  *keyring.Keyring
	Log   *slog.Logger

	// KeyFile is an age identity that seals for tenants with no key in Keys. With
	// MakeKey it is made when it is first needed.
	KeyFile string
	MakeKey bool
	// Refresh is how long a change elsewhere may go unnoticed.
	Refresh time.Duration
	// Roots verify servers. Nil means the system's.
	Roots *x509.CertPool
	// Vault may be nil.
	Vault       *Vault
	Definitions []Definition
	// Doomed, if set, tells of a tenant that is being deleted. Its copies are not used, or a
	// node that has been away would put its CA back in the store.
	Doomed func(tenant string) bool
	// HoldNewFormats, if set, says why nothing may be stored that an earlier release would misread.
	HoldNewFormats func() error
	// Changed, if set, is called when a tenant has set or deleted a secret.
	Changed func(ctx context.Context, tenant string)
}

// Service holds every tenant's secrets and interception CA. It is safe for
// concurrent use.
type Service struct {
	config  Config
	sealer  *seal.Sealer
	defined map[string]map[string]*entry // the operator's, by tenant and name

	bodies *fair.Budget // for those that are held to be signed

	life context.Context
	end  context.CancelFunc
	work sync.WaitGroup

	objects keylock.Set // by key; held from asking the store until the copy is updated
	reading keylock.Set // by tenant and name; held while a source is asked

	mu          sync.Mutex
	copies      map[string][]byte            // as in the database
	stored      map[string]map[string]*entry // of the tenants to keep fresh; replaced, never changed
	authorities map[string]*authority
	leases      map[leaseKey]lease
}

// Open checks the operator's definitions. It makes no network call and writes nothing.
func Open(config Config) (*Service, error) {
	s, err := load(config)
	if err != nil {
		return nil, err
	}
	censorStandardLog()
	s.life, s.end = context.WithCancel(context.Background())
	s.work.Go(s.keepFresh)
	return s, nil
}

func load(config Config) (_ *Service, err error) {
	s := &Service{
		config: config, sealer: &seal.Sealer{Tenants: config.Keys, File: config.KeyFile, Generate: config.MakeKey},
		defined: map[string]map[string]*entry{}, stored: map[string]map[string]*entry{},
		authorities: map[string]*authority{}, leases: map[leaseKey]lease{}, bodies: fair.NewBudget(sigv4.Room),
	}
	if !config.MakeKey {
		if _, err := keyring.FromFile(config.KeyFile, state.DefaultTenant); err != nil {
			return nil, fmt.Errorf("secrets.key_file: %w", err)
		}
	}
	for _, d := range config.Definitions {
		if err := s.define(d); err != nil {
			return nil, fmt.Errorf("[secrets.tenants.%s.%s]: %w", d.Tenant, d.Name, err)
		}
	}
	if s.copies, err = config.DB.SealedCopies(); err != nil {
		return nil, err
	}
	for object, content := range s.copies {
		tenant := strings.Split(object, "/")[1]
		if config.Doomed != nil && config.Doomed(tenant) {
			continue
		}
		// A copy that cannot be read is as good as none: the store has the original.
		switch object {
		case valuesObject(tenant):
			s.stored[tenant], _ = decodeValues(tenant, content)
		case authorityObject(tenant):
			s.authorities[tenant], _ = decodeAuthority(tenant, content)
		}
	}
	return s, nil
}

// Sealer is what the service seals with.
func (s *Service) Sealer() *seal.Sealer { return s.sealer }

// Roots verify the servers that get a credential. Nil means the system's.
func (s *Service) Roots() *x509.CertPool { return s.config.Roots }

// CheckKey refuses a tenant whose key is disabled in its KMS. It never waits.
func (s *Service) CheckKey(tenant string) error { return s.config.Keys.Disabled(tenant) }

// Close ends the work in the background.
func (s *Service) Close() {
	s.end()
	s.work.Wait()
}

func valuesObject(tenant string) string    { return "tenants/" + tenant + "/secrets/values" }
func authorityObject(tenant string) string { return "tenants/" + tenant + "/secrets/authority" }

// fetch returns nil and store.Absent for an object that does not exist.
func (s *Service) fetch(ctx context.Context, object string) ([]byte, store.Version, error) {
	content, version, err := s.config.Store.Get(ctx, object)
	if errors.Is(err, store.ErrNotFound) {
		return nil, store.Absent, nil
	}
	return content, version, err
}

// keepCopy saves an object for the next start, or forgets it if content is nil.
func (s *Service) keepCopy(object string, content []byte) error {
	s.mu.Lock()
	same := slices.Equal(s.copies[object], content)
	s.mu.Unlock()
	if same {
		return nil
	}
	if err := s.config.DB.PutSealedCopy(object, content); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.copies[object] = content; content == nil {
		delete(s.copies, object)
	}
	return nil
}

// keepFresh follows other nodes' changes. Once for each start, it also brings what
// the store holds under the tenants' present keys.
func (s *Service) keepFresh() {
	s.mu.Lock()
	unsettled := slices.Concat(slices.Collect(maps.Keys(s.stored)), slices.Collect(maps.Keys(s.authorities)))
	s.mu.Unlock()
	slices.Sort(unsettled)
	unsettled = slices.Compact(unsettled)
	for ticker := time.Tick(s.config.Refresh); ; {
		s.mu.Lock()
		tenants := slices.Collect(maps.Keys(s.stored))
		s.mu.Unlock()
		var group errgroup.Group
		group.SetLimit(8)
		for _, tenant := range tenants {
			group.Go(func() error { return s.sync(s.life, tenant) })
		}
		err := group.Wait()
		unsettled = slices.DeleteFunc(unsettled, func(tenant string) bool {
			if errors.Is(err, store.ErrUnavailable) {
				return false
			}
			failure := errors.Join(s.syncAuthority(s.life, tenant), s.resealValues(s.life, tenant))
			err = errors.Join(err, failure)
			return failure == nil
		})
		if err != nil && s.life.Err() == nil {
			s.config.Log.Warn("cannot refresh the secrets; the node's copy stays in use", "error", err)
		}
		select {
		case <-ticker:
		case <-s.life.Done():
			return
		}
	}
}

// KeysInUse lists the IDs of the keys that a tenant's secrets and CA are under.
func (s *Service) KeysInUse(ctx context.Context, tenant string) (ids []string, err error) {
	for _, object := range []string{valuesObject(tenant), authorityObject(tenant)} {
		content, _, err := s.fetch(ctx, object)
		if err != nil {
			return nil, err
		}
		boxes, _ := seal.Decode(object, content) // no key opens what is absent or damaged
		for _, b := range boxes {
			ids = append(ids, b.Key)
		}
	}
	return ids, nil
}

// Purge removes all of a tenant's secrets, and its CA.
func (s *Service) Purge(ctx context.Context, tenant string) error {
	return s.remove(ctx, tenant, s.config.Store.Delete)
}

// Forget removes only this node's copies of them.
func (s *Service) Forget(ctx context.Context, tenant string) error {
	return s.remove(ctx, tenant, func(context.Context, string) error { return nil })
}

func (s *Service) remove(ctx context.Context, tenant string, original func(ctx context.Context, object string) error) error {
	for _, object := range []string{valuesObject(tenant), authorityObject(tenant)} {
		unlock, err := s.objects.Lock(ctx, object)
		if err != nil {
			return err
		}
		defer unlock()
		// The copy goes first, or a crash would let the next start put the CA back.
		if err := s.keepCopy(object, nil); err != nil {
			return err
		}
		if err := original(ctx, object); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.stored, tenant)
	delete(s.authorities, tenant)
	maps.DeleteFunc(s.leases, func(key leaseKey, _ lease) bool { return key.tenant == tenant })
	return nil
}
