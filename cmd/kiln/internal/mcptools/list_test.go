package mcptools

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kilnvm/kiln/api"
)

// A stand-in for the node spares the test hundreds of guests.
func TestTheListingStartsWithTheNewestAndReachesAll(t *testing.T) {
	var all []api.Sandbox
	var want []string
	for i := range 2*maxListed + 1 {
		all = append(all, api.Sandbox{ID: fmt.Sprintf("%03d", i), CreatedAt: time.Unix(int64(i/3), 0), Labels: tools{}.labels()})
		want = slices.Insert(want, 0, all[i].ID)
	}
	node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		page := api.SandboxList{Sandboxes: all[:150], NextPage: "second"}
		if r.URL.Query().Has("page") {
			page = api.SandboxList{Sandboxes: all[150:]}
		}
		_ = json.NewEncoder(w).Encode(page)
	}))
	defer node.Close()
	client, err := api.NewClient(node.URL, "key")
	if err != nil {
		t.Fatal(err)
	}
	near, far := mcp.NewInMemoryTransports()
	if _, err := NewServer(client, "test", Options{}).Connect(t.Context(), far, nil); err != nil {
		t.Fatal(err)
	}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), near, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer session.Close()

	var got []string
	for cursor := ""; cursor != "" || got == nil; {
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "list_sandboxes", Arguments: map[string]any{"cursor": cursor}})
		if err != nil {
			t.Fatal(err)
		}
		var page summaries
		text := result.Content[0].(*mcp.TextContent).Text
		if err := json.Unmarshal([]byte(text), &page); err != nil || len(page.Sandboxes) == 0 || len(page.Sandboxes) > maxListed {
			t.Fatalf("got %.200s", text)
		}
		for _, s := range page.Sandboxes {
			got = append(got, s.ID)
		}
		cursor = page.NextCursor
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
