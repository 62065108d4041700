package api

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
)

// BuildTemplate bakes a template. archive, unless nil, is uploaded: it is the context of
// r.Dockerfile or r.Compose as a tar archive, or else an OCI archive. log, unless nil, hears each line of progress.
func (c *Client) BuildTemplate(ctx context.Context, r BuildRequest, archive io.Reader, log func(line string)) (*Template, error) {
	req := request{method: http.MethodPost, path: []string{"templates"}, query: waitQuery(r.WaitForRoomSeconds)}
	if archive == nil {
		req.value = r
	} else {
		var err error
		if req.body, req.mediaType, err = buildForm(r, archive); err != nil {
			return nil, fmt.Errorf("encode the request: %w", err)
		}
	}
	return outcome(ctx, c, req, log, func(e BuildEvent) (string, *Template, *Error) { return e.Log, e.Template, e.Error })
}

// buildForm puts the form's framing round archive, which is read only as it is sent.
func buildForm(r BuildRequest, archive io.Reader) (body io.Reader, mediaType string, err error) {
	var framing bytes.Buffer
	form := multipart.NewWriter(&framing)
	part, err := form.CreateFormField("request")
	if err != nil {
		return nil, "", err
	}
	if err := json.NewEncoder(part).Encode(r); err != nil {
		return nil, "", err
	}
	name := "image"
	if r.Dockerfile != nil || r.Compose != nil {
		name = "context"
	}
	if _, err := form.CreateFormFile(name, name+".tar"); err != nil {
		return nil, "", err
	}
	before := framing.Len()
	if err := form.Close(); err != nil {
		return nil, "", err
	}
	head, tail := framing.Bytes()[:before], framing.Bytes()[before:]
	return io.MultiReader(bytes.NewReader(head), archive, bytes.NewReader(tail)), form.FormDataContentType(), nil
}
