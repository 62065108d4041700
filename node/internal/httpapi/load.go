package httpapi

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

func (s *Server) loadRoutes() {
	register(s, route{pattern: "GET " + sandboxPath + "/load", id: "get-load", scope: api.ScopeTenant, wakes: true, summary: "Ask the guest for its use of CPU, memory and disk"},
		inGuest(s, api.CodeGuestError, readLoad))
}

func readLoad(call *guestCall, _ *InSandbox) (*body[api.Load], error) {
	response, err := call.Request(call.ctx, http.MethodGet, protocol.LoadRoute, nil, nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, errors.New(http.StatusText(response.StatusCode))
	}
	said := struct {
		Time        time.Time `json:"-"`
		CPUs        int       `json:"cpu_count"`
		CPUPercent  float64   `json:"cpu_used_pct"`
		MemoryUsed  int64     `json:"mem_used"`
		MemoryCache int64     `json:"mem_cache"`
		MemoryTotal int64     `json:"mem_total"`
		DiskUsed    int64     `json:"disk_used"`
		DiskTotal   int64     `json:"disk_total"`
	}{Time: time.Now().UTC()}
	err = json.NewDecoder(io.LimitReader(response.Body, 4<<10)).Decode(&said)
	return answer(api.Load(said), err)
}
