package keyring

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
)

// The ways in which a call to Vault fails.
var (
	errUnreachable = errors.New("the key is unreachable")
	errRefused     = errors.New("the key is refused")
	errUnusable    = errors.New("the key is missing or unusable")
)

// A transit is one tenant's use of a key in Vault's transit engine.
type transit struct {
	*VaultClient
	tenant string
}

type transitReply struct {
	HMAC, Ciphertext string
	Plaintext        []byte
}

// parseVersion splits "vault:v3:rest", the form of Vault's answers and of a derived key's ID.
func parseVersion(s string) (version int, rest string, ok bool) {
	s, ok = strings.CutPrefix(s, vaultKind+":v")
	number, rest, _ := strings.Cut(s, ":")
	version, err := strconv.Atoi(number)
	return version, rest, ok && err == nil && version > 0
}

// label binds a wrapped key to its tenant and ID. Only a symmetric key takes a label, so
// nobody can wrap a key of their own choice with a public one.
func (t transit) label(id string) []byte { return []byte("kiln data key 1 " + t.tenant + " " + id) }

// wrap encrypts by the key's latest version, and returns its number. The result will be
// stored, so wrap first shows that it can be opened.
func (t transit) wrap(ctx context.Context, id string, secret []byte) (ciphertext string, version int, err error) {
	// Given a token that may, Vault makes a key that is absent. It cannot make one of this type.
	reply, err := t.call(ctx, "encrypt", map[string]any{"plaintext": secret, "associated_data": t.label(id), "type": "absent"})
	version, _, ok := parseVersion(reply.Ciphertext)
	if err == nil && !ok {
		err = t.notVault()
	} else if err == nil {
		_, err = t.decrypt(ctx, id, reply.Ciphertext)
	}
	return reply.Ciphertext, version, err
}

func (t transit) decrypt(ctx context.Context, id, ciphertext string) ([]byte, error) {
	reply, err := t.call(ctx, "decrypt", map[string]any{"ciphertext": ciphertext, "associated_data": t.label(id)})
	return reply.Plaintext, err
}

// latest returns the key's latest version, if the token and the key can wrap.
func (t transit) latest(ctx context.Context) (int, error) {
	_, version, err := t.wrap(ctx, "probe", []byte{0})
	return version, err
}

// derive returns Vault's HMAC of the tenant's name, by a version of the key or with 0 the
// latest. Vault draws a separate key for HMACs, which an import of the transit key lacks.
func (t transit) derive(ctx context.Context, version int) (secret []byte, actual int, err error) {
	reply, err := t.call(ctx, "hmac", map[string]any{"input": []byte("kiln store 1 " + t.tenant), "key_version": version}, "sha2-256")
	if err != nil {
		return nil, 0, err
	}
	actual, encoded, ok := parseVersion(reply.HMAC)
	if secret, err = base64.StdEncoding.DecodeString(encoded); err != nil || !ok || len(secret) < 32 {
		return nil, 0, t.notVault()
	}
	return secret, actual, nil
}

func (t transit) call(ctx context.Context, operation string, request map[string]any, suffix ...string) (transitReply, error) {
	route := path.Join(t.config.Mount, operation, t.config.Key, path.Join(suffix...))
	response, err := t.Do(ctx, http.MethodPost, route, must(json.Marshal(request)))
	if err != nil {
		return transitReply{}, fmt.Errorf("%w: %w", errUnreachable, err)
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
		err = fmt.Errorf("%w: %s; the token must be valid and allowed to update %s", errRefused, said, route)
	case status == http.StatusBadRequest || status == http.StatusNotFound:
		err = fmt.Errorf("%w: %s; %s/keys/%s must exist, be of a symmetric type, and still allow the version in use", errUnusable, said, t.config.Mount, t.config.Key)
	case status != http.StatusOK:
		err = fmt.Errorf("%w: %s; check that Vault is up and unsealed", errUnreachable, said)
	case err != nil:
		err = t.notVault()
	}
	return reply.Data, err
}

func (t transit) notVault() error {
	return fmt.Errorf("%w: %s did not answer as Vault does; check vault.address", errUnreachable, t.config.Address)
}
