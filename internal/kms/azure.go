package kms

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/security/keyvault/azkeys"

	"github.com/kilnvm/kiln/internal/keyring"
)

const azureForm = "azurekeyvault://VAULT.vault.azure.net/keys/KEY"

var (
	azureName = regexp.MustCompile(`^([\w.-]+)/keys/([\w-]+)$`)
	// azureWrapped is the id of the key's version, the ciphertext and the signature.
	azureWrapped = regexp.MustCompile(`^(\w+\.([\w-]+))\.([\w-]+)$`)
)

// An azureKey is an RSA key. Anyone who has its public half could wrap by it, and a wrap takes no
// label, so the key also signs the two. A version's number is the second at which it was made.
type azureKey struct {
	name   string
	client lazy[azkeys.Client]
}

func openAzure(name string, client *http.Client) (keyring.KMS, error) {
	parts := azureName.FindStringSubmatch(name)
	if parts == nil {
		return nil, errors.New("write " + azureForm + ", with no version")
	}
	k := &azureKey{name: parts[2]}
	k.client.make = func(context.Context) (*azkeys.Client, error) {
		options := azcore.ClientOptions{Transport: client}
		login, err := azidentity.NewDefaultAzureCredential(&azidentity.DefaultAzureCredentialOptions{ClientOptions: options})
		if err != nil {
			return nil, err
		}
		return azkeys.NewClient("https://"+parts[1], login, &azkeys.ClientOptions{ClientOptions: options})
	}
	return k, nil
}

func digestOf(label []byte, signed string) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %s", label, signed))
	return digest[:]
}

func oaep(value []byte) azkeys.KeyOperationParameters {
	return azkeys.KeyOperationParameters{Algorithm: new(azkeys.EncryptionAlgorithmRSAOAEP256), Value: value}
}

func (k *azureKey) Wrap(ctx context.Context, label, secret []byte) (string, int, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	client, err := k.client.get(ctx)
	if err != nil {
		return "", 0, err
	}
	latest, err := client.GetKey(ctx, k.name, "", nil)
	if err != nil {
		return "", 0, azureVerdict(err)
	}
	if latest.Key == nil || latest.Key.KID == nil || latest.Attributes == nil || latest.Attributes.Created == nil {
		return "", 0, unreachable(errors.New("the answer is not Key Vault's"))
	}
	version := latest.Key.KID.Version()
	wrapped, err := client.WrapKey(ctx, k.name, version, oaep(secret), nil)
	if err != nil {
		return "", 0, azureVerdict(err)
	}
	signed := version + "." + base64.RawURLEncoding.EncodeToString(wrapped.Result)
	signature, err := client.Sign(ctx, k.name, version, azkeys.SignParameters{Algorithm: new(azkeys.SignatureAlgorithmPS256), Value: digestOf(label, signed)}, nil)
	if err != nil {
		return "", 0, azureVerdict(err)
	}
	return signed + "." + base64.RawURLEncoding.EncodeToString(signature.Result), int(latest.Attributes.Created.Unix()), nil
}

func (k *azureKey) Unwrap(ctx context.Context, label []byte, wrapped string, _ int) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	parts := azureWrapped.FindStringSubmatch(wrapped)
	if parts == nil {
		return nil, errDamaged
	}
	client, err := k.client.get(ctx)
	if err != nil {
		return nil, err
	}
	// What does not decode does not verify.
	version, _, _ := strings.Cut(wrapped, ".")
	ciphertext, _ := base64.RawURLEncoding.DecodeString(parts[2])
	signature, _ := base64.RawURLEncoding.DecodeString(parts[3])
	genuine, err := client.Verify(ctx, k.name, version, azkeys.VerifyParameters{Algorithm: new(azkeys.SignatureAlgorithmPS256), Digest: digestOf(label, parts[1]), Signature: signature}, nil)
	if err != nil {
		return nil, azureVerdict(err)
	}
	if genuine.Value == nil || !*genuine.Value {
		return nil, errDamaged
	}
	secret, err := client.UnwrapKey(ctx, k.name, version, oaep(ciphertext), nil)
	if err != nil {
		return nil, azureVerdict(err)
	}
	return secret.Result, nil
}

func azureVerdict(err error) error {
	if answer, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return verdict(answer.StatusCode, "Azure answered "+answer.ErrorCode, "get, wrapKey, unwrapKey, sign and verify on an RSA key")
	}
	return unreachable(err)
}
