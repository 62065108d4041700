package e2b

import (
	"cmp"
	"errors"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
)

// list returns the handler for one generation of the route. /v1 lists only oldest first,
// so each page costs a listing of all that match.
func (s *Server) list(defaultStates string, maxLimit int64) func(*call) (any, error) {
	return func(c *call) (any, error) {
		query := c.URL.Query()
		states := strings.Split(cmp.Or(strings.Join(query["state"], ","), defaultStates), ",")
		order := cmp.Or(query.Get("order"), "desc")
		if slices.ContainsFunc(states, func(s string) bool { return s != "running" && s != "paused" }) || order != "asc" && order != "desc" {
			return nil, invalid("a state is running or paused, and the order asc or desc")
		}
		after, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "1970-01-01T00:00:00Z"))
		if err != nil {
			return nil, invalid("startedAfter is a time as RFC 3339 writes it")
		}
		options := api.ListOptions{Limit: 1000}
		options.Template, _ = splitRef(toRef(query.Get("template")))
		// In a fleet, unavailable sandboxes count as running too.
		if !slices.Contains(states, "paused") && s.fleet == nil {
			options.State = api.StateRunning
		}
		if options.Labels, err = parseMetadata(query.Get("metadata")); err != nil {
			return nil, invalid("metadata: %v", err)
		}
		var found []api.Sandbox
		for sandbox, err := range c.v1.Sandboxes(c.ctx, options) {
			// The SDKs have no word for a part of a listing, and would take the rest for gone.
			if err != nil {
				return nil, err
			}
			if slices.Contains(states, stateOf(sandbox)) && !sandbox.CreatedAt.Before(after) {
				found = append(found, sandbox)
			}
		}
		return page(c, maxLimit, found, order == "desc", func(s api.Sandbox) string { return timeKey(s.CreatedAt, s.ID) }, s.summary)
	}
}

// parseMetadata reads a query whose keys and values were escaped before it was made.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	labels := map[string]string{}
	for key, values := range pairs {
		name, nameErr := url.PathUnescape(key)
		value, valueErr := url.PathUnescape(values[0])
		labels[name], err = value, errors.Join(err, nameErr, valueErr)
	}
	return labels, err
}
