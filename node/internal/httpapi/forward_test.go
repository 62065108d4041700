package httpapi

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestOnlyARequestThatIsWholeIsSentAfterItsSandbox(t *testing.T) {
	for _, test := range []struct {
		code       api.Code
		size, read int
		again      bool
	}{
		{api.CodeSandboxElsewhere, 0, 0, true},
		{api.CodeSandboxElsewhere, maxBody, maxBody, true},
		{api.CodeSandboxElsewhere, 2 * maxBody, 10, true},
		{api.CodeSandboxElsewhere, 2 * maxBody, 2 * maxBody, false},
		{api.CodeSandboxPaused, 10, 10, false},
		{api.CodeSandboxNotFound, 10, 10, false},
	} {
		sent := strings.Repeat("0123456789", test.size/10+1)[:test.size]
		r, answer := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(sent)), httptest.NewRecorder()
		refusal := api.Errorf(test.code, "no")
		err := unlessElsewhere(answer, r, func(w http.ResponseWriter) error {
			_, err := io.CopyN(io.Discard, r.Body, int64(test.read))
			writeProblem(w, refusal)
			return err
		})
		if body, _ := io.ReadAll(r.Body); test.again && (api.CodeOf(err) != test.code || string(body) != sent || answer.Body.Len() > 0) {
			t.Errorf("%+v gives %v, a body of %d bytes, and the answer %q", test, err, len(body), answer.Body)
		}
		if !test.again && (err != nil || answer.Code != refusal.Status || !strings.Contains(answer.Body.String(), string(test.code))) {
			t.Errorf("%+v gives %v, and the answer %d %q", test, err, answer.Code, answer.Body)
		}
	}
}
