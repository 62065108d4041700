package pool

import (
	"fmt"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestGuestsAreSpreadOverTheNodesThatCouldTakeThem(t *testing.T) {
	zone := map[string]string{"zone": "a"}
	nodes := []api.ClusterNode{{ID: "cordoned", State: api.NodeCordoned, Labels: zone}, {ID: "elsewhere", State: api.NodeReady}}
	for i := range 3 {
		nodes = append(nodes, api.ClusterNode{ID: fmt.Sprint(i), State: api.NodeReady, Labels: zone})
	}
	for _, guests := range []int{0, 1, 2, 3, 10, 5000} {
		shares := spread(nodes, []want{{"t", zone, guests}})
		a, b, c := shares["0"]["t"], shares["1"]["t"], shares["2"]["t"]
		if a+b+c != min(guests, 3*api.MaxPool) || max(a, b, c)-min(a, b, c) > 1 || len(shares["cordoned"])+len(shares["elsewhere"]) > 0 {
			t.Errorf("%d guests give %v", guests, shares)
		}
	}
}
