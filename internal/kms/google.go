package kms

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"strconv"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google"

	"github.com/kilnvm/kiln/internal/keyring"
)

const googleForm = "gcpkms://projects/PROJECT/locations/LOCATION/keyRings/RING/cryptoKeys/KEY"

var googleName = regexp.MustCompile(`^projects/[\w.:-]+/locations/[\w-]+/keyRings/[\w-]+/cryptoKeys/[\w-]+$`)

// A googleKey is a symmetric one. Its two calls go by REST, since the library that has them
// would bring all of Google's API machinery.
type googleKey struct {
	name   string
	client lazy[http.Client]
}

func openGoogle(name string, base *http.Client) (keyring.KMS, error) {
	if !googleName.MatchString(name) {
		return nil, errors.New("write " + googleForm + ", with no version")
	}
	k := &googleKey{name: name}
	k.client.make = func(context.Context) (*http.Client, error) {
		// The library keeps this context, for each renewal of its token.
		return google.DefaultClient(context.WithValue(context.Background(), oauth2.HTTPClient, base), "https://www.googleapis.com/auth/cloudkms")
	}
	return k, nil
}

type googleReply struct {
	Name, Ciphertext string
	Plaintext        []byte
	Error            struct{ Message string }
}

func (k *googleKey) Wrap(ctx context.Context, label, secret []byte) (string, int, error) {
	reply, err := k.call(ctx, "encrypt", map[string]any{"plaintext": secret, "additionalAuthenticatedData": label})
	if err != nil {
		return "", 0, err
	}
	version, err := strconv.Atoi(path.Base(reply.Name))
	if err != nil || version < 1 {
		return "", 0, unreachable(fmt.Errorf("%.200q is no version of a key", reply.Name))
	}
	return reply.Ciphertext, version, nil
}

func (k *googleKey) Unwrap(ctx context.Context, label []byte, wrapped string, _ int) ([]byte, error) {
	reply, err := k.call(ctx, "decrypt", map[string]any{"ciphertext": wrapped, "additionalAuthenticatedData": label})
	return reply.Plaintext, err
}

func (k *googleKey) call(ctx context.Context, verb string, body map[string]any) (reply googleReply, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	client, err := k.client.get(ctx)
	if err != nil {
		return reply, err
	}
	content, _ := json.Marshal(body)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://cloudkms.googleapis.com/v1/"+k.name+":"+verb, bytes.NewReader(content))
	if err != nil {
		return reply, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return reply, unreachable(err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(&reply); err != nil {
		return reply, unreachable(fmt.Errorf("the answer, %s, is not Cloud KMS's", response.Status))
	}
	if response.StatusCode != http.StatusOK {
		err = verdict(response.StatusCode, "Google answered: "+reply.Error.Message, "roles/cloudkms.cryptoKeyEncrypterDecrypter")
	}
	return reply, err
}
