package httpapi

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/bootslot/bootslottest"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/node/internal/appliance"
)

func TestOnTrialOnlyTheHostsRoutesChangeAnything(t *testing.T) {
	machine := bootslottest.New(t, bootslot.Release{Version: "A"})
	bundle := machine.Bundle(t, bootslot.Release{Version: "B"}, []byte("root"))
	if _, err := machine.Boot(t).Stage(t.Context(), bytes.NewReader(bundle), nil, nil); err != nil {
		t.Fatal(err)
	}
	appliance, err := appliance.Open(&hostsetup.Host{}, machine.Boot(t))
	if err != nil {
		t.Fatal(err)
	}
	s := New(Config{Appliance: appliance})
	for pattern, route := range s.routes {
		method, path, found := strings.Cut(pattern, " ")
		if !found {
			continue
		}
		var want api.Code
		if method != http.MethodGet && !strings.HasPrefix(path, hostPath) {
			want = api.CodeHostBusy
		}
		if err := s.permit(httptest.NewRequest(method, path, nil), route, api.ScopeOperator, true); api.CodeOf(err) != want {
			t.Errorf("%s: %v, want the code %q", pattern, err, want)
		}
	}
}
