package keyring

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
)

// A transit is a key in Vault's transit engine. Only a symmetric one takes a label, so nobody
// can wrap a key of their own choice with a public one.
type transit struct{ *VaultClient }

func newTransit(config VaultConfig) (transit, error) {
	config.Mount = cmp.Or(config.Mount, "transit")
	client, err := NewVaultClient(config)
	if config.Key == "" {
		err = errors.Join(err, errors.New("set vault.key to the name of a transit key"))
	}
	return transit{client}, err
}

type transitReply struct {
	HMAC, Ciphertext string
	Plaintext        []byte
}

func (t transit) Wrap(ctx context.Context, label, secret []byte) (wrapped string, version int, err error) {
	// Given a token that may, Vault makes a key that is absent. It cannot make one of this type.
	reply, err := t.call(ctx, "encrypt", map[string]any{"plaintext": secret, "associated_data": label, "type": "absent"})
	if _, version, wrapped = splitVersion(reply.Ciphertext); err == nil && version == 0 {
		err = t.notVault()
	}
	return wrapped, version, err
}

func (t transit) Unwrap(ctx context.Context, label []byte, wrapped string, version int) ([]byte, error) {
	reply, err := t.call(ctx, "decrypt", map[string]any{"ciphertext": joinVersion(vaultKind, version, wrapped), "associated_data": label})
	return reply.Plaintext, err
}

// derive makes a key of Vault's HMAC of the tenant's name, by a version of the transit key or with
// 0 the latest. Vault draws a separate key for HMACs, which an import of the transit key lacks.
func (t transit) derive(ctx context.Context, tenant string, version int) (key *Key, secret []byte, err error) {
	reply, err := t.call(ctx, "hmac", map[string]any{"input": []byte("kiln store 1 " + tenant), "key_version": version}, "sha2-256")
	if err != nil {
		return nil, nil, err
	}
	_, version, encoded := splitVersion(reply.HMAC)
	if secret, err = base64.StdEncoding.DecodeString(encoded); err != nil || len(secret) < 32 {
		return nil, nil, t.notVault()
	}
	return newKey(fmt.Sprintf("%s:v%d", vaultKind, version), tenant, secret), secret, nil
}

func (t transit) call(ctx context.Context, operation string, request map[string]any, suffix ...string) (transitReply, error) {
	route := path.Join(t.config.Mount, operation, t.config.Key, path.Join(suffix...))
	response, err := t.Do(ctx, http.MethodPost, route, must(json.Marshal(request)))
	if err != nil {
		return transitReply{}, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	defer response.Body.Close()
	var reply struct {
		Errors []string
		Data   transitReply
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(&reply)
	said := fmt.Sprintf("Vault at %s answered %s (%s)", t.config.Address, response.Status, strings.Join(strings.Fields(strings.Join(reply.Errors, "; ")), " "))
	switch status := response.StatusCode; {
	case status == http.StatusForbidden:
		err = fmt.Errorf("%w: %s; the token must be valid and allowed to update %s", ErrRefused, said, route)
	case status == http.StatusBadRequest || status == http.StatusNotFound:
		err = fmt.Errorf("%w: %s; %s/keys/%s must exist, be of a symmetric type, and still allow the version in use", ErrUnusable, said, t.config.Mount, t.config.Key)
	case status != http.StatusOK:
		err = fmt.Errorf("%w: %s; check that Vault is up and unsealed", ErrUnreachable, said)
	case err != nil:
		err = t.notVault()
	}
	return reply.Data, err
}

func (t transit) notVault() error {
	return fmt.Errorf("%w: %s did not answer as Vault does; check vault.address", ErrUnreachable, t.config.Address)
}
