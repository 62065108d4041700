package secret

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
)

// Vault is a KV engine in which each tenant has a folder.
type Vault struct {
	client        *keyring.VaultClient
	mount, prefix string
	versioned     bool
}

// NewVault makes no network call. The mount is "secret" by default, the prefix of
// the tenants' folders "kiln", and the engine's version 2.
func NewVault(server keyring.VaultConfig, prefix string, version int) (*Vault, error) {
	if version < 0 || version > 2 {
		return nil, errors.New("kv_version is 1 or 2")
	}
	v := &Vault{mount: cmp.Or(strings.Trim(server.Mount, "/"), "secret"), prefix: cmp.Or(strings.Trim(prefix, "/"), "kiln"), versioned: version != 1}
	err := checkVaultRef(api.VaultRef{Path: v.mount + "/" + v.prefix})
	if err == nil {
		v.client, err = keyring.NewVaultClient(server)
	}
	return v, err
}

// A vaultRefusal names no server and no file, so a tenant may see it.
type vaultRefusal struct{ error }

func (v *Vault) read(ctx context.Context, ref api.VaultRef) (string, error) {
	target, name := path.Join(v.mount, ref.Path), cmp.Or(ref.Field, "value")
	shown := target
	if v.versioned {
		target = path.Join(v.mount, "data", ref.Path)
	}
	response, err := v.client.Do(ctx, http.MethodGet, target, nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
	case http.StatusNotFound:
		return "", vaultRefusal{fmt.Errorf("there is nothing at %s in Vault; put the value there", shown)}
	case http.StatusForbidden:
		return "", vaultRefusal{fmt.Errorf("the node's Vault token has expired, or may not read %s", target)}
	default:
		return "", fmt.Errorf("got the status %d from Vault; check that it is up and unsealed", response.StatusCode)
	}
	var reply struct{ Data map[string]any }
	// The decoder's error is dropped because it can quote the reply.
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&reply) != nil {
		return "", errors.New("the server did not answer as Vault does; check secrets.vault.address")
	}
	if v.versioned {
		reply.Data, _ = reply.Data["data"].(map[string]any)
	}
	value, ok := reply.Data[name].(string)
	if !ok {
		return "", vaultRefusal{fmt.Errorf("%s in Vault has no text in the field %q", shown, name)}
	}
	return value, nil
}

// readVault reads from the tenant's own folder. ref must have been checked.
func (s *Service) readVault(ctx context.Context, tenant string, ref api.VaultRef) (string, error) {
	v := s.config.Vault
	if v == nil {
		return "", errors.New("its value is in Vault, and this node has no [secrets.vault]")
	}
	ref.Path = v.prefix + "/" + tenant + "/" + ref.Path
	value, err := v.read(ctx, ref)
	if _, refused := errors.AsType[vaultRefusal](err); refused {
		return "", err
	} else if err != nil {
		return "", s.hideCause(tenant, err)
	}
	return cleanValue(value)
}
