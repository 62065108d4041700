package metrics

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// test/e2e does the same for the metrics that every host has.
func TestTheHardwaresAlertsNameRealMetrics(t *testing.T) {
	r, scrape := New(), httptest.NewRecorder()
	r.Watch(func() State {
		return State{Node: api.Node{Hardware: api.Hardware{
			Arrays: []api.Array{{Name: "md0"}}, Drives: []api.Drive{{Name: "nvme0"}}, MemoryErrors: &api.MemoryErrors{}, LastPanic: &api.Panic{},
		}}}
	})
	r.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	alerts, _ := os.ReadFile("../../../../docs/examples/alerts.yml")
	manual, _ := os.ReadFile("../../../../docs/operations.md")
	_, group, found := strings.Cut(string(alerts), "name: hardware")
	for _, name := range regexp.MustCompile(`\bkiln_[a-z_]+`).FindAllString(group, -1) {
		found = found && strings.Contains(scrape.Body.String(), "# TYPE "+name+" ") && strings.Contains(string(manual), "`"+name+"`")
	}
	if !found {
		t.Errorf("the alerts, the manual and these metrics differ:\n%s", scrape.Body)
	}
}
