package kms

import (
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/aws/aws-sdk-go-v2/config"
	awskms "github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/smithy-go"

	"github.com/kilnvm/kiln/internal/keyring"
)

const awsForm = "awskms://arn:aws:kms:REGION:ACCOUNT:key/ID"

// An awsKey has one version. AWS rotates a key's material within it, and keeps the old.
type awsKey struct {
	arn    string
	client lazy[awskms.Client]
}

func openAWS(name string) (keyring.KMS, error) {
	key, err := arn.Parse(name)
	if err != nil || key.Service != "kms" || key.Region == "" || !strings.HasPrefix(key.Resource, "key/") {
		return nil, errors.New("write " + awsForm + ", with the key's own ARN; an alias could be moved to a key that opens none of the data")
	}
	k := &awsKey{arn: name}
	k.client.make = func(ctx context.Context) (*awskms.Client, error) {
		settings, err := config.LoadDefaultConfig(ctx, config.WithRegion(key.Region))
		return awskms.NewFromConfig(settings), err
	}
	return k, nil
}

// contextOf is an encryption context, which only a symmetric key takes.
func contextOf(label []byte) map[string]string { return map[string]string{"kiln": string(label)} }

func (k *awsKey) Wrap(ctx context.Context, label, secret []byte) (string, int, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	client, err := k.client.get(ctx)
	if err != nil {
		return "", 0, err
	}
	reply, err := client.Encrypt(ctx, &awskms.EncryptInput{KeyId: &k.arn, Plaintext: secret, EncryptionContext: contextOf(label)})
	if err != nil {
		return "", 0, awsVerdict(err)
	}
	return base64.StdEncoding.EncodeToString(reply.CiphertextBlob), 1, nil
}

func (k *awsKey) Unwrap(ctx context.Context, label []byte, wrapped string, _ int) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	blob, err := base64.StdEncoding.DecodeString(wrapped)
	if err != nil {
		return nil, errDamaged
	}
	client, err := k.client.get(ctx)
	if err != nil {
		return nil, err
	}
	// With no KeyId, AWS would use whichever key the blob names, in any account.
	reply, err := client.Decrypt(ctx, &awskms.DecryptInput{KeyId: &k.arn, CiphertextBlob: blob, EncryptionContext: contextOf(label)})
	if err != nil {
		return nil, awsVerdict(err)
	}
	return reply.Plaintext, nil
}

// awsVerdict goes by the code, since AWS gives the status 400 also for throttling and for a login that has expired.
func awsVerdict(err error) error {
	const rights = "kms:Encrypt and kms:Decrypt"
	if answer, ok := errors.AsType[smithy.APIError](err); ok {
		switch said := "AWS answered " + answer.ErrorCode() + ": " + answer.ErrorMessage(); answer.ErrorCode() {
		case "AccessDeniedException":
			return verdict(http.StatusForbidden, said, rights)
		case "DisabledException", "KMSInvalidStateException", "NotFoundException", "InvalidKeyUsageException",
			"InvalidCiphertextException", "IncorrectKeyException", "ValidationException":
			return verdict(http.StatusBadRequest, said, rights)
		}
	}
	return unreachable(err)
}
