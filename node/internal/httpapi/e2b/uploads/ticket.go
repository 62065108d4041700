package uploads

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
)

// A Ticket lets its holder make one upload with no API key, as the SDKs need. It is signed and not
// stored, so any number can be out, and each outlives the node.
type Ticket struct {
	Tenant, Hash string
	Issued       time.Time
}

func loadKey(path string) ([]byte, error) {
	key, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		key = []byte(rand.Text())
		err = durable.WriteFile(path, key, 0o600)
	}
	return key, err
}

// Sign returns a ticket as text. made is when the tenant was, which tells it from a later one of its name.
func (s *Store) Sign(t Ticket, made time.Time) string {
	mac := hmac.New(sha256.New, s.ticketKey)
	fmt.Fprintln(mac, t.Tenant, t.Hash, t.Issued.UnixNano(), made.UnixNano())
	return fmt.Sprintf("%d.%x.%s", t.Issued.UnixNano(), mac.Sum(nil), t.Tenant)
}

var errBadTicket = api.Errorf(api.CodeForbidden, "the link is wrong, or has expired; build again")

// Verify returns the ticket that Sign has made text of, for an upload of hash.
func (s *Store) Verify(text, hash string, made func(tenant string) time.Time) (Ticket, error) {
	issued, rest, _ := strings.Cut(text, ".")
	_, tenant, _ := strings.Cut(rest, ".")
	nanoseconds, _ := strconv.ParseInt(issued, 10, 64)
	t := Ticket{Tenant: tenant, Hash: hash, Issued: time.Unix(0, nanoseconds)}
	if !hmac.Equal([]byte(text), []byte(s.Sign(t, made(tenant)))) || time.Since(t.Issued) > KeepTime {
		return Ticket{}, errBadTicket
	}
	return t, nil
}
