package api

import (
	"context"
	"errors"
	"io"
	"net/http"
)

// PushRequest sends a build to an OCI registry.
type PushRequest struct {
	Reference   string        `json:"reference" maxLength:"512" doc:"[HOST/]NAME[:TAG]."`
	Credentials *Credentials  `json:"credentials,omitempty"`
	Egress      *EgressPolicy `json:"egress,omitempty" doc:"Where the node may connect for this."`
	DiskOnly    bool          `json:"disk_only,omitempty" doc:"Leave the snapshot out, so that every pull bakes its own."`
}

// Pushed says where a build is.
type Pushed struct {
	Reference string `json:"reference" doc:"HOST/NAME@DIGEST."`
	BuildID   string `json:"build_id"`
}

// PushEvent is one line of a push's stream. The last has Pushed or Error.
type PushEvent struct {
	Log    string  `json:"log,omitempty"`
	Pushed *Pushed `json:"pushed,omitempty"`
	Error  *Error  `json:"error,omitempty"`
}

// PullRequest makes a build of one that was pushed.
type PullRequest struct {
	Reference   string          `json:"reference" maxLength:"512" doc:"[HOST/]NAME[:TAG][@DIGEST]."`
	Name        string          `json:"name" doc:"NAME or NAME:TAG, on this node."`
	Tags        []string        `json:"tags,omitempty" maxItems:"64" doc:"More tags."`
	Credentials *Credentials    `json:"credentials,omitempty"`
	Egress      *EgressPolicy   `json:"egress,omitempty" doc:"Where the node may connect for this, and the start command too."`
	Secrets     []SecretBinding `json:"secrets,omitempty" maxItems:"64" doc:"A pulled template gets no secrets but these."`
	Publish     bool            `json:"publish,omitempty" doc:"Make it available to all tenants; for operators."`
	// WaitForRoomSeconds is as a build's.
	WaitForRoomSeconds int64 `json:"-"`
}

// PushTemplate has the node send a build to a registry. log, unless nil, hears
// each line of progress.
func (c *Client) PushTemplate(ctx context.Context, name string, r PushRequest, log func(line string)) (*Pushed, error) {
	req := request{method: http.MethodPost, path: []string{"templates", name, "push"}, value: r}
	return outcome(ctx, c, req, log, func(e PushEvent) (string, *Pushed, *Error) { return e.Log, e.Pushed, e.Error })
}

// PullTemplate has the node fetch a pushed build. log, unless nil, hears each
// line of progress.
func (c *Client) PullTemplate(ctx context.Context, r PullRequest, log func(line string)) (*Template, error) {
	req := request{method: http.MethodPost, path: []string{"templates", "pull"}, query: waitQuery(r.WaitForRoomSeconds), value: r}
	return outcome(ctx, c, req, log, func(e BuildEvent) (string, *Template, *Error) { return e.Log, e.Template, e.Error })
}

// outcome follows a stream of progress up to its result or its error.
func outcome[E, R any](ctx context.Context, c *Client, req request, log func(string), read func(E) (string, *R, *Error)) (result *R, err error) {
	err = stream(ctx, c, req, func(event E) error {
		line, value, failure := read(event)
		if line != "" && log != nil {
			log(line)
		}
		if failure != nil {
			return failure
		}
		if result = value; result != nil {
			return errDone
		}
		return nil
	})
	switch {
	case errors.Is(err, errDone):
		return result, nil
	case err == nil:
		return nil, c.broken(ctx, io.ErrUnexpectedEOF)
	}
	return nil, err
}
