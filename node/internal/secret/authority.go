package secret

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
)

// authorityBox names the one box of a CA's object. Its public part is the
// certificate, and its sealed part the key.
const authorityBox = "ca"

// An authority signs for the hosts whose connections the node ends.
type authority struct {
	box         seal.Box
	certificate *x509.Certificate
	pem         string
	// key is opened by the first interception, so that a guest starts without it.
	key atomic.Pointer[ecdsa.PrivateKey]
}

func decodeAuthority(tenant string, content []byte) (*authority, error) {
	boxes, err := seal.Decode(authorityObject(tenant), content)
	if err != nil {
		return nil, err
	}
	a := &authority{box: boxes[authorityBox]}
	var der []byte
	if err = json.Unmarshal(a.box.Public, &der); err == nil {
		a.certificate, err = x509.ParseCertificate(der)
	}
	if err != nil {
		return nil, seal.Damaged(authorityObject(tenant))
	}
	a.pem = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return a, nil
}

func (s *Service) knownAuthority(tenant string) *authority {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.authorities[tenant]
}

// authority returns the tenant's CA. The first node to need it makes it.
func (s *Service) authority(ctx context.Context, tenant string) (*authority, error) {
	if a := s.knownAuthority(tenant); a != nil {
		return a, nil
	}
	unlock, err := s.objects.Lock(ctx, authorityObject(tenant))
	if err != nil {
		return nil, err
	}
	defer unlock()
	if a := s.knownAuthority(tenant); a != nil {
		return a, nil
	}
	return s.agreeOnAuthority(ctx, tenant, nil)
}

// syncAuthority makes the node's copy, if it has one, agree with the store.
func (s *Service) syncAuthority(ctx context.Context, tenant string) error {
	unlock, err := s.objects.Lock(ctx, authorityObject(tenant))
	if err != nil {
		return err
	}
	defer unlock()
	if known := s.knownAuthority(tenant); known != nil {
		_, err = s.agreeOnAuthority(ctx, tenant, known)
	}
	return err
}

// agreeOnAuthority takes the store's CA, under the tenant's present key. A store
// with none gets the known one, or else a new one.
func (s *Service) agreeOnAuthority(ctx context.Context, tenant string, known *authority) (*authority, error) {
	name := authorityObject(tenant)
	for {
		content, version, err := s.fetch(ctx, name)
		if err != nil {
			return nil, err
		}
		var b seal.Box
		if content == nil {
			b, err = s.proposeAuthority(ctx, tenant, known)
		} else {
			var a *authority
			if a, err = s.verifyAuthority(ctx, tenant, content); err != nil {
				return nil, err
			}
			var changed bool
			if b, changed, err = s.sealer.Reseal(ctx, tenant, name, a.box); err == nil && !changed {
				return a, s.saveAuthority(tenant, a, content)
			}
		}
		if err == nil {
			content, err = seal.Encode(map[string]seal.Box{authorityBox: b})
		}
		if err == nil {
			_, err = s.config.Store.PutIf(ctx, name, content, version)
		}
		// Whoever won, the next round reads the winner's.
		if err != nil && !errors.Is(err, store.ErrConflict) {
			return nil, err
		}
	}
}

func (s *Service) saveAuthority(tenant string, a *authority, content []byte) error {
	if err := s.keepCopy(authorityObject(tenant), content); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.authorities[tenant] = a
	return nil
}

// verifyAuthority refuses a CA that cannot be shown to be genuine. The exception is
// another node's for a tenant with no key: nothing in that tenant's store is
// authenticated, and its sandboxes must be able to move between nodes.
func (s *Service) verifyAuthority(ctx context.Context, tenant string, content []byte) (*authority, error) {
	a, err := decodeAuthority(tenant, content)
	if err != nil {
		return nil, err
	}
	_, err = s.signer(ctx, tenant, a)
	if errors.Is(err, seal.ErrForeignKey) && s.config.MakeKey && !s.config.Keys.Has(tenant) {
		s.config.Log.Warn("this node cannot use the tenant's secrets or strict egress", "tenant", tenant, "error", err)
		return a, nil
	}
	return a, err
}

func (s *Service) proposeAuthority(ctx context.Context, tenant string, known *authority) (seal.Box, error) {
	if known != nil {
		// Only a CA whose key file is lost is given up; other keys may come back.
		if _, err := s.signer(ctx, tenant, known); !errors.Is(err, seal.ErrForeignKey) {
			return known.box, err
		}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return seal.Box{}, err
	}
	// A paused guest cannot be told of a new root, so this one outlives them all.
	self := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Kiln"}, CommonName: "Kiln sandbox CA " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-clockSlack), NotAfter: time.Now().AddDate(30, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, self, self, key.Public(), key)
	if err != nil {
		return seal.Box{}, err
	}
	private, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return seal.Box{}, err
	}
	return s.sealer.Seal(ctx, tenant, authorityObject(tenant), certificate, private)
}

func (s *Service) signer(ctx context.Context, tenant string, a *authority) (*ecdsa.PrivateKey, error) {
	if key := a.key.Load(); key != nil {
		return key, nil
	}
	der, err := s.sealer.Open(ctx, tenant, authorityObject(tenant), a.box)
	if err != nil {
		return nil, err
	}
	key, err := x509.ParseECPrivateKey(der)
	a.key.Store(key)
	return key, err
}

// clockSlack is how far a guest's clock may be from the node's.
const clockSlack = 48 * time.Hour

// issue makes a certificate for one connection. That costs about as much as the
// handshake, which is not worth a cache that a guest could fill.
func (s *Service) issue(ctx context.Context, tenant, host string) (*tls.Certificate, error) {
	a, err := s.authority(ctx, tenant)
	if err != nil {
		return nil, err
	}
	signer, err := s.signer(ctx, tenant, a)
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: host[:min(len(host), 64)]}, DNSNames: []string{host},
		NotBefore: time.Now().Add(-clockSlack), NotAfter: time.Now().Add(clockSlack),
		BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.certificate, key.Public(), signer)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

// DeriveKey returns a key for one purpose, which only the nodes that share the tenant's
// CA can find. Nothing of the CA's own key can be learnt from it.
func (s *Service) DeriveKey(ctx context.Context, tenant, purpose string) (key [32]byte, err error) {
	a, err := s.authority(ctx, tenant)
	if err != nil {
		return key, err
	}
	signer, err := s.signer(ctx, tenant, a)
	if err != nil {
		return key, err
	}
	material, err := signer.Bytes()
	if err != nil {
		return key, err
	}
	derived, err := hkdf.Key(sha256.New, material, nil, purpose, len(key))
	copy(key[:], derived)
	return key, err
}
