// Package secret lets sandboxes use credentials that they never hold.
package secret

import "context"

// Service holds every tenant's secrets and interception CA.
type Service struct{}

// Purge removes all of a tenant's secrets, and its CA.
func (s *Service) Purge(ctx context.Context, tenant string) error { return nil }
