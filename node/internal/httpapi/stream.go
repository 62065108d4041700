package httpapi

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"reflect"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// keepAlive is short enough for the idle timeouts of common load balancers.
const keepAlive = 15 * time.Second

// linesOf describes a stream of T for the OpenAPI document.
func linesOf[T any](s *Server) map[string]*huma.MediaType {
	return map[string]*huma.MediaType{api.MediaStream: {Schema: schemaOf[T](s)}}
}

func schemaOf[T any](s *Server) *huma.Schema {
	return s.OpenAPI().Components.Schemas.Schema(reflect.TypeFor[T](), true, "")
}

func bytesOf(mediaType string) map[string]*huma.MediaType {
	return map[string]*huma.MediaType{mediaType: {Schema: &huma.Schema{Type: huma.TypeString, Format: "binary"}}}
}

// raw is an answer that write makes by hand.
func raw(write func(http.ResponseWriter)) *huma.StreamResponse {
	return &huma.StreamResponse{Body: func(ctx huma.Context) {
		_, w := humago.Unwrap(ctx)
		write(w)
	}}
}

// lines is an answer of JSON values, each flushed as it is sent. send is safe for
// concurrent use, and reports false once the client has gone.
func lines(produce func(send func(any) bool)) *huma.StreamResponse {
	return raw(func(w http.ResponseWriter) {
		w.Header().Set("Content-Type", api.MediaStream)
		w.Header().Set("X-Accel-Buffering", "no")
		var mu sync.Mutex
		write := func(line []byte) bool {
			mu.Lock()
			defer mu.Unlock()
			_, err := w.Write(line)
			return err == nil && http.NewResponseController(w).Flush() == nil
		}
		write(nil)

		var beating sync.WaitGroup
		defer beating.Wait()
		open, end := context.WithCancel(context.Background())
		defer end()
		beating.Go(func() {
			for retry.Sleep(open, keepAlive) == nil {
				write([]byte("\n"))
			}
		})
		produce(func(value any) bool {
			line, err := json.Marshal(value)
			return err == nil && write(append(line, '\n'))
		})
	})
}

// stream is an answer of the lines that read sends, until the node stops. If read
// fails, a last line has the cause in its field Error.
func stream[T any](ctx context.Context, s *Server, read func(ctx context.Context, send func(T) bool) error) *huma.StreamResponse {
	var last T
	failure := reflect.ValueOf(&last).Elem().FieldByName("Error").Addr().Interface().(**api.Error)
	return lines(func(send func(any) bool) {
		ctx, cancel := s.untilStopping(ctx)
		defer cancel()
		if err := read(ctx, func(line T) bool { return send(line) }); err != nil {
			*failure = s.problem(ctx, err)
			send(last)
		}
	})
}

// untilStopping returns a context for a call that could otherwise last for ever.
func (s *Server) untilStopping(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(s.Stopping, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// Unread gives a handler the request's body unread.
type Unread struct {
	reader    io.Reader
	mediaType string
}

// Resolve implements huma.Resolver.
func (b *Unread) Resolve(ctx huma.Context) []error {
	b.reader, b.mediaType = ctx.BodyReader(), ctx.Header("Content-Type")
	return nil
}
