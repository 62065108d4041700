package e2b

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// E2B's volumes are Kiln's shared ones, and the id of each is its name.

func (s *Server) volumeRoutes() {
	s.handle("POST /volumes", http.StatusCreated, withBody(func(c *call, asked struct{ Name string }) (any, error) {
		v, err := c.v1.CreateVolume(c.ctx, api.VolumeRequest{Name: asked.Name, Shared: true})
		if api.CodeOf(err) == api.CodeAlreadyExists {
			return nil, invalid("%v", err)
		}
		return s.withToken(c, v, err)
	}))
	s.handle("GET /volumes", http.StatusOK, func(c *call) (any, error) {
		volumes, err := c.v1.ListVolumes(c.ctx)
		shown := []object{}
		for _, v := range volumes {
			shown = append(shown, object{"volumeID": v.Name, "name": v.Name})
		}
		return shown, err
	})
	s.handle("GET /volumes/{id}", http.StatusOK, func(c *call) (any, error) {
		v, err := c.v1.GetVolume(c.ctx, c.id())
		return s.withToken(c, v, err)
	})
	s.handle("DELETE /volumes/{id}", http.StatusNoContent, func(c *call) (any, error) { return nil, c.v1.DeleteVolume(c.ctx, c.id()) })

	s.handleContent("GET", "path", http.StatusOK, func(c *call, path string) (any, error) { return c.v1.StatVolumeFile(c.ctx, c.id(), path) })
	s.handleContent("DELETE", "path", http.StatusNoContent, func(c *call, path string) (any, error) { return nil, c.v1.RemoveVolumeFile(c.ctx, c.id(), path) })
	s.handleContent("PATCH", "path", http.StatusOK, func(c *call, path string) (any, error) {
		asked, err := decode[api.Attributes](c)
		if err != nil {
			return nil, err
		}
		return c.v1.UpdateVolumeFile(c.ctx, c.id(), path, asked)
	})
	s.handleContent("GET", "dir", http.StatusOK, func(c *call, path string) (any, error) {
		depth, err := c.number("depth", 1)
		if err != nil {
			return nil, err
		}
		return c.v1.ListVolumeFiles(c.ctx, c.id(), path, int(min(depth, math.MaxInt16)))
	})
	s.handleContent("POST", "dir", http.StatusCreated, func(c *call, path string) (any, error) {
		entry, err := c.newEntry(0o777)
		if err != nil {
			return nil, err
		}
		return c.v1.MakeVolumeFolder(c.ctx, c.id(), path, entry)
	})
	s.handleContent("PUT", "file", http.StatusCreated, func(c *call, path string) (any, error) {
		entry, err := c.newEntry(0o666)
		if err != nil {
			return nil, err
		}
		return c.v1.WriteVolumeFile(c.ctx, c.id(), path, c.Body, entry)
	})
	s.handleContent("GET", "file", http.StatusOK, readVolumeFile)
}

func readVolumeFile(c *call, path string) (any, error) {
	content, err := c.v1.ReadVolumeFile(c.ctx, c.id(), path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	c.w.Header().Set("Content-Type", "application/octet-stream")
	if _, err := io.Copy(c.w, content); err != nil {
		panic(http.ErrAbortHandler) // half a file must not look like a whole one
	}
	c.status = 0
	return nil, nil
}

func (c *call) attribute(name string, usual uint32) (*uint32, error) {
	if !c.URL.Query().Has(name) {
		return &usual, nil
	}
	n, err := strconv.ParseUint(c.URL.Query().Get(name), 10, 32)
	if err != nil {
		return nil, invalid("%s must be a whole number", name)
	}
	return new(uint32(n)), nil
}

// newEntry has E2B's defaults, by which any user of a sandbox may write what the API has made.
func (c *call) newEntry(usualMode uint32) (n api.NewEntry, err error) {
	const usualOwner = 9090
	n.Force = strings.EqualFold(c.URL.Query().Get("force"), "true")
	if n.UID, err = c.attribute("uid", usualOwner); err != nil {
		return n, err
	}
	if n.GID, err = c.attribute("gid", usualOwner); err != nil {
		return n, err
	}
	n.Mode, err = c.attribute("mode", usualMode)
	return n, err
}

// tokenFor returns what lets a key's caller reach one volume's files with no key. It holds that key's
// hash, and so lasts as long as the key and the volume do.
func (s *Server) tokenFor(c *call, keyHash string, v *api.Volume) (string, error) {
	secret, err := s.VolumeSecret(c.ctx, *v)
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(keyHash))
	return keyHash + "." + hex.EncodeToString(mac.Sum(nil)), err
}

func (s *Server) withToken(c *call, v *api.Volume, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	token, err := s.tokenFor(c, auth.Hash(keyOf(c.Request)), v)
	return object{"volumeID": v.Name, "name": v.Name, "token": token}, err
}

// admitToken makes c a call of the key whose token it has.
func (s *Server) admitToken(c *call) (err error) {
	token := keyOf(c.Request)
	keyHash, _, _ := strings.Cut(token, ".")
	c.ctx = tenancy.WithKeyHash(c.ctx, keyHash)
	if c.v1, err = keylessClient(c.Request, s.Log); err != nil {
		return err
	}
	var right string
	v, err := c.v1.GetVolume(c.ctx, c.id())
	if err == nil {
		right, err = s.tokenFor(c, keyHash, v)
	}
	// A 404 would make the SDKs say that the path is missing.
	if code := api.CodeOf(err); code == api.CodeUnauthorized || code == api.CodeVolumeNotFound || err == nil && !hmac.Equal([]byte(token), []byte(right)) {
		return api.Errorf(api.CodeUnauthorized, "the token is not this volume's, or the volume is deleted or its key revoked; Volume.connect gets a new one")
	}
	return err
}

// handleContent is handle for the routes to a volume's files, whose errors have a word for a code.
func (s *Server) handleContent(method, what string, status int, do func(c *call, path string) (any, error)) {
	s.mux.HandleFunc(method+" /volumecontent/{id}/"+what, func(w http.ResponseWriter, r *http.Request) {
		c := &call{Request: r, ctx: r.Context(), w: w, status: status}
		var value any
		err := s.admitToken(c)
		if err == nil {
			value, err = do(c, "/"+strings.TrimPrefix(r.URL.Query().Get("path"), "/"))
		}
		if err != nil {
			p := problem.From(err, api.CodeInternal)
			writeJSON(w, p.Status, object{"code": p.Code, "message": p.Detail})
			return
		}
		c.answer(value)
	})
}
