// Package requestid gives each call to the API an id, which follows it into the log, the
// audit trail, its answer, and the node to which it is forwarded.
package requestid

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net/http"
	"regexp"
	"strings"

	"github.com/kilnvm/kiln/api"
)

var acceptable = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)

type key struct{}

// Assign returns r with an id: that of the request within which it is made, or the
// client's, or else a new one.
func Assign(w http.ResponseWriter, r *http.Request) *http.Request {
	id := Of(r.Context())
	if id == "" {
		if id = r.Header.Get(api.RequestIDHeader); !acceptable.MatchString(id) {
			id = strings.ToLower(rand.Text()[:16])
		}
	}
	r.Header.Set(api.RequestIDHeader, id)
	w.Header().Set(api.RequestIDHeader, id)
	return r.WithContext(context.WithValue(r.Context(), key{}, id))
}

// Of returns "" outside a request.
func Of(ctx context.Context) string {
	id, _ := ctx.Value(key{}).(string)
	return id
}

// Logging returns a logger that adds the attribute "request" from a line's context.
func Logging(log *slog.Logger) *slog.Logger { return slog.New(handler{log.Handler()}) }

type handler struct{ slog.Handler }

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	if id := Of(ctx); id != "" {
		r = r.Clone()
		r.AddAttrs(slog.String("request", id))
	}
	return h.Handler.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs)}
}

func (h handler) WithGroup(name string) slog.Handler { return handler{h.Handler.WithGroup(name)} }
