// Package kms wraps data keys by a key in AWS KMS, Google Cloud KMS or Azure Key Vault. Each
// cloud's library finds the node's credentials in its usual places.
package kms

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
)

// timeout bounds a wrap or an unwrap, with its repeats.
const timeout = 10 * time.Second

// Open checks a key's URL, and makes no network call. client may be nil.
func Open(url string, client *http.Client) (keyring.KMS, error) {
	client = cmp.Or(client, &http.Client{Timeout: timeout})
	scheme, name, _ := strings.Cut(strings.TrimSpace(url), "://")
	switch name = strings.Trim(name, "/"); scheme {
	case "awskms":
		return openAWS(name)
	case "gcpkms":
		return openGoogle(name, client)
	case "azurekeyvault":
		return openAzure(name, client)
	}
	return nil, errors.New("write one of " + awsForm + ", " + googleForm + " and " + azureForm)
}

// A lazy value is made by its first use that succeeds. Credentials may come after the node's start.
type lazy[T any] struct {
	make  func(context.Context) (*T, error)
	value atomic.Pointer[T]
}

func (l *lazy[T]) get(ctx context.Context) (*T, error) {
	if value := l.value.Load(); value != nil {
		return value, nil
	}
	value, err := l.make(ctx)
	if err != nil {
		return nil, unreachable(err)
	}
	l.value.Store(value)
	return value, nil
}

func unreachable(cause error) error {
	return fmt.Errorf("%w: %w; check the node's credentials for the cloud, and its way there", keyring.ErrUnreachable, cause)
}

// verdict classifies an answer by its HTTP status. rights are those that the node needs.
func verdict(status int, said, rights string) error {
	switch said = strings.Join(strings.Fields(said), " "); status {
	case http.StatusForbidden:
		return fmt.Errorf("%w: %.500s; the key must be enabled, and the node needs %s", keyring.ErrRefused, said, rights)
	case http.StatusBadRequest, http.StatusNotFound:
		return fmt.Errorf("%w: %.500s; the key, and its version in use, must exist and be enabled", keyring.ErrUnusable, said)
	}
	return unreachable(fmt.Errorf("the status %d: %.500s", status, said))
}

var errDamaged = fmt.Errorf("%w: the wrapped data key is not one that this key has made", keyring.ErrUnusable)
