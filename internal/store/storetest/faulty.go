package storetest

import (
	"context"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
)

// A Call is one request to a store.
type Call struct {
	// Method is that of store.Store.
	Method string
	// Key is the prefix, for List.
	Key string
	// Bytes is the length of a write or of a range.
	Bytes int64
}

// A Fate is what becomes of a call.
type Fate struct {
	// Out and Back are the times that the request and the answer take.
	Out, Back time.Duration
	Outcome   Outcome
}

// An Outcome says whether a call takes effect, and whether its caller learns so.
type Outcome int

// The outcomes.
const (
	Answered   Outcome = iota
	Refused            // it has no effect, and fails as unavailable
	Unanswered         // it takes effect, and fails as unavailable
	Repeated           // its first answer is lost, so it is made twice, and may meet itself
)

// Faulty is one client's way to a store.
type Faulty struct {
	Store store.Store
	// Decide is called concurrently.
	Decide func(Call) Fate
}

func do[T any](ctx context.Context, f Faulty, call Call, request func() (T, error)) (none T, err error) {
	fate := f.Decide(call)
	if err := retry.Sleep(ctx, fate.Out); err != nil {
		return none, err
	}
	unavailable := fmt.Errorf("%w: %s %s got no answer", store.ErrUnavailable, call.Method, call.Key)
	if fate.Outcome == Refused {
		return none, unavailable
	}
	answer, err := request()
	if late := retry.Sleep(ctx, fate.Back); late != nil {
		return none, late
	}
	switch fate.Outcome {
	case Unanswered:
		return none, unavailable
	case Repeated:
		return request()
	default:
		return answer, err
	}
}

// Get implements store.Store.
func (f Faulty) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	got, err := do(ctx, f, Call{"Get", key, 0}, func() (o object, err error) {
		o.data, o.version, err = f.Store.Get(ctx, key)
		return o, err
	})
	return got.data, got.version, err
}

// GetRange implements store.Store.
func (f Faulty) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	return do(ctx, f, Call{"GetRange", key, length}, func() ([]byte, error) { return f.Store.GetRange(ctx, key, offset, length) })
}

// Put implements store.Store.
func (f Faulty) Put(ctx context.Context, key string, data []byte) error {
	_, err := do(ctx, f, Call{"Put", key, int64(len(data))}, func() (any, error) { return nil, f.Store.Put(ctx, key, data) })
	return err
}

// PutIf implements store.Store.
func (f Faulty) PutIf(ctx context.Context, key string, data []byte, version store.Version) (store.Version, error) {
	return do(ctx, f, Call{"PutIf", key, int64(len(data))}, func() (store.Version, error) { return f.Store.PutIf(ctx, key, data, version) })
}

// Delete implements store.Store.
func (f Faulty) Delete(ctx context.Context, key string) error {
	_, err := do(ctx, f, Call{"Delete", key, 0}, func() (any, error) { return nil, f.Store.Delete(ctx, key) })
	return err
}

// List implements store.Store.
func (f Faulty) List(ctx context.Context, prefix string) ([]store.Object, error) {
	return do(ctx, f, Call{"List", prefix, 0}, func() ([]store.Object, error) { return f.Store.List(ctx, prefix) })
}
