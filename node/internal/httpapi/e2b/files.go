package e2b

import (
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/kilnvm/kiln/node/internal/httpapi/e2b/uploads"
	"github.com/kilnvm/kiln/node/internal/network/inbound"
)

// offerUpload returns a link that works with no key.
func (s *Server) offerUpload(c *call, tenant string) (any, error) {
	hash := c.PathValue("hash")
	if !uploads.IsHash(hash) {
		return nil, invalid("the hash of a step's files is 64 hexadecimal digits")
	}
	// The ticket comes first, so an upload that Has does not see has spent it.
	ticket := s.Uploads.Sign(uploads.Ticket{Tenant: tenant, Hash: hash, Issued: time.Now()}, s.TenantMade(tenant))
	link := url.URL{Scheme: "http", Host: c.Host, Path: c.URL.Path, RawQuery: url.Values{"ticket": {ticket}}.Encode()}
	if c.TLS != nil || c.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	return object{"present": s.Uploads.Has(tenant, hash), "url": link.String()}, nil
}

func (s *Server) receive(c *call) error {
	ticket, err := s.Uploads.Verify(c.URL.Query().Get("ticket"), c.PathValue("hash"), s.TenantMade)
	if err != nil {
		return err
	}
	if err := inbound.Admit(c.ctx, ticket.Tenant); err != nil { // the ticket stands in for a key
		return err
	}
	if err := s.Uploads.Put(c.ctx, ticket, uploadBody{c}); err != nil {
		return buildLimit(err)
	}
	return nil
}

// An uploadBody fails if the client stalls.
type uploadBody struct{ *call }

func (b uploadBody) Read(p []byte) (int, error) {
	_ = http.NewResponseController(b.w).SetReadDeadline(time.Now().Add(time.Minute))
	n, err := b.Body.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = invalid("receive the files: %v", err)
	}
	return n, err
}
