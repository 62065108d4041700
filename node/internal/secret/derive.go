package secret

import (
	"context"
	"crypto/hkdf"
	"crypto/sha256"
)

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
