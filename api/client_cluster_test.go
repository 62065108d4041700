package api_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestRetryAdvice(t *testing.T) {
	for want, handlers := range map[api.Retry][]http.HandlerFunc{
		api.RetryHere: {
			func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeStoreUnavailable) },
			func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeRateLimited) },
		},
		api.RetryElsewhere: {
			func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeNoCapacity) },
			func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "a proxy's page", http.StatusBadGateway) },
			func(w http.ResponseWriter, _ *http.Request) {
				http.Error(w, "a proxy's page", http.StatusGatewayTimeout)
			},
			func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		},
		api.RetryNever: {
			func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeTemplateNotFound) },
			func(w http.ResponseWriter, _ *http.Request) { refuse(w, api.CodeGuestError) },
			http.NotFound,
		},
	} {
		for i, handler := range handlers {
			if _, err := serve(t, handler).Node(t.Context()); err == nil || api.RetryOf(err) != want {
				t.Errorf("answer %d of those to retry %s: %v gives %s", i, want, err, api.RetryOf(err))
			}
		}
	}
}

func TestADrainSucceedsOnlyIfItSaysSo(t *testing.T) {
	moved, stays := api.DrainEvent{Sandbox: "a", Node: "other"}, api.DrainEvent{Sandbox: "b", Error: api.Errorf(api.CodeNoCapacity, "full")}
	for _, test := range []struct {
		lines []any
		fails bool
	}{
		{[]any{moved, moved, api.DrainEvent{Done: true}}, false},
		{[]any{moved, moved}, true},
		{[]any{stays, moved, api.DrainEvent{Error: stays.Error}}, true},
	} {
		reported := 0
		err := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get(api.NodeHeader) == "k3xq7a" {
				write(w, test.lines...)
			}
		}).Drain(t.Context(), "k3xq7a", func(api.DrainEvent) { reported++ })
		if (err != nil) != test.fails || reported != 2 {
			t.Errorf("%+v gives %v and %d reports", test.lines, err, reported)
		}
	}
}

func TestAListingThatLacksANodeEndsInAnError(t *testing.T) {
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("page") == "" {
			write(w, api.SandboxList{Sandboxes: []api.Sandbox{{ID: "a"}}, NextPage: "next", Unanswered: []string{"k3xq7a"}})
		} else {
			write(w, api.SandboxList{Sandboxes: []api.Sandbox{{ID: "b"}}})
		}
	})
	var got string
	var last error
	for s, err := range c.Sandboxes(t.Context(), api.ListOptions{}) {
		got, last = got+s.ID, errors.Join(last, err)
	}
	if got != "ab" || api.CodeOf(last) != api.CodeNodeUnreachable || !strings.Contains(last.Error(), "k3xq7a") {
		t.Errorf("got %q and %v", got, last)
	}
}
