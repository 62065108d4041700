package httpapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/owner"
)

func TestOnlyARequestThatIsWholeIsSentAfterItsSandbox(t *testing.T) {
	moved := fmt.Errorf("resume: %w", &owner.MovedError{Node: "b", Detail: "it has left"})
	for _, test := range []struct {
		refusal    error
		size, read int
		again      bool
	}{
		{moved, 0, 0, true},
		{moved, maxBody, maxBody, true},
		{moved, 2 * maxBody, 10, true},
		{moved, 2 * maxBody, 2 * maxBody, false},
		{api.Errorf(api.CodeSandboxPaused, "no"), 10, 10, false},
	} {
		s := New(Config{})
		register(s, route{pattern: "POST /v1/try", id: "try", scope: api.ScopeTenant}, func(_ context.Context, in *struct{ Unread }) (*nothing, error) {
			_, err := io.CopyN(io.Discard, in.reader, int64(test.read))
			return nil, errors.Join(test.refusal, err)
		})
		sent := strings.Repeat("0123456789", test.size/10+1)[:test.size]
		r, answer := httptest.NewRequest(http.MethodPost, "/v1/try", strings.NewReader(sent)), httptest.NewRecorder()
		err := unlessMoved(answer, r, func(w http.ResponseWriter, r *http.Request) error {
			s.mux.ServeHTTP(w, r)
			return nil
		})
		to, _ := errors.AsType[*owner.MovedError](err)
		if body, _ := io.ReadAll(r.Body); test.again && (to == nil || to.Node != "b" || string(body) != sent || answer.Body.Len()+len(answer.Header()) > 0) {
			t.Errorf("%+v gives %v, a body of %d bytes, and the answer %v %q", test, err, len(body), answer.Header(), answer.Body)
		}
		if !test.again && (err != nil || answer.Code != http.StatusConflict || !strings.Contains(answer.Body.String(), string(api.CodeOf(test.refusal)))) {
			t.Errorf("%+v gives %v, and the answer %d %q", test, err, answer.Code, answer.Body)
		}
	}
}
