package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
)

// BuildTemplate bakes a template. image is an OCI archive to upload, or nil if r
// names the source. log, unless nil, hears each line of progress.
func (c *Client) BuildTemplate(ctx context.Context, r BuildRequest, image io.Reader, log func(line string)) (*Template, error) {
	req := request{method: http.MethodPost, path: []string{"templates"}}
	if image == nil {
		req.value = r
	} else {
		var err error
		if req.body, req.mediaType, err = buildForm(r, image); err != nil {
			return nil, fmt.Errorf("encode the request: %w", err)
		}
	}
	var built *Template
	err := stream(ctx, c, req, func(e BuildEvent) error {
		if e.Log != "" && log != nil {
			log(e.Log)
		}
		if e.Error != nil {
			return e.Error
		}
		if built = e.Template; built != nil {
			return errDone
		}
		return nil
	})
	switch {
	case errors.Is(err, errDone):
		return built, nil
	case err == nil:
		return nil, c.broken(ctx, io.ErrUnexpectedEOF)
	}
	return nil, err
}

// buildForm puts the form's framing round image, which is read only as it is sent.
func buildForm(r BuildRequest, image io.Reader) (body io.Reader, mediaType string, err error) {
	var framing bytes.Buffer
	form := multipart.NewWriter(&framing)
	part, err := form.CreateFormField("request")
	if err != nil {
		return nil, "", err
	}
	if err := json.NewEncoder(part).Encode(r); err != nil {
		return nil, "", err
	}
	if _, err := form.CreateFormFile("image", "image.tar"); err != nil {
		return nil, "", err
	}
	before := framing.Len()
	if err := form.Close(); err != nil {
		return nil, "", err
	}
	head, tail := framing.Bytes()[:before], framing.Bytes()[before:]
	return io.MultiReader(bytes.NewReader(head), image, bytes.NewReader(tail)), form.FormDataContentType(), nil
}
