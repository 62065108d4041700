package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// Activity is what a tenant has lately done, oldest first. When a node restarts, it
// forgets all but the builds that came by E2B's routes.
type Activity struct {
	Starts     []Start    `json:"starts"`
	Builds     []BuildLog `json:"builds"`
	Unanswered []string   `json:"unanswered,omitempty" doc:"The nodes of the fleet that did not answer."`
}

// Start is one create.
type Start struct {
	Time        time.Time `json:"time"`
	Sandbox     string    `json:"sandbox"`
	Template    string    `json:"template"`
	StartedFrom string    `json:"started_from" doc:"pool, snapshot or boot."`
	Seconds     float64   `json:"seconds" doc:"Inside the node that made it."`
}

// The states of a BuildLog.
const (
	BuildRunning   = "running"
	BuildSucceeded = "succeeded"
	BuildFailed    = "failed"
)

// BuildLog stands for a build or a pull, under way or ended, whose log can be read.
type BuildLog struct {
	ID        string    `json:"id"`
	Node      string    `json:"node"`
	Template  string    `json:"template"`
	State     string    `json:"state" doc:"running, succeeded or failed."`
	Waiting   bool      `json:"waiting,omitempty" doc:"It is running, and waits for room or for its files."`
	StartedAt time.Time `json:"started_at"`
	EndedAt   time.Time `json:"ended_at,omitzero"`
}

// Activity lists the latest starts and builds.
func (c *Client) Activity(ctx context.Context) (*Activity, error) {
	return call[Activity](ctx, c, request{method: http.MethodGet, path: []string{"activity"}})
}

// ReadBuildLog has log hear each line of a BuildLog, and with follow waits for its end. It
// returns the error of a build that has failed.
func (c *Client) ReadBuildLog(ctx context.Context, id string, follow bool, log func(line string)) error {
	r := request{method: http.MethodGet, path: []string{"build-logs", id}, query: url.Values{"follow": {strconv.FormatBool(follow)}}}
	return stream(ctx, c, r, func(e BuildEvent) error {
		if e.Error != nil {
			return e.Error
		}
		if e.Log != "" {
			log(e.Log)
		}
		return nil
	})
}
