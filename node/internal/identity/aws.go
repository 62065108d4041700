package identity

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"regexp"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/kilnvm/kiln/api"
)

var awsRegion = regexp.MustCompile(`^[a-z0-9-]{0,40}$`)

// CheckAWS checks all of the settings but the hosts and the secret.
func CheckAWS(a api.AWSAccess) error {
	switch {
	case (a.Role == "") == (a.Secret == ""):
		return errors.New("give either a role or a secret")
	case a.Role != "" && !arn.IsARN(a.Role):
		return errors.New("a role is written arn:aws:iam::ACCOUNT:role/NAME")
	case !awsRegion.MatchString(a.Region):
		return errors.New("a region is written like eu-west-1")
	case a.STS != "":
		_, err := parseHTTPS(a.STS)
		return err
	}
	return nil
}

// AWS is the source of a role's credentials. The session has the sandbox's id for its name.
func (w *Workload) AWS(a api.AWSAccess) Source {
	return w.trading("AWS", "sts.amazonaws.com", a, func(ctx context.Context, client *http.Client, token string, claims Claims) (Credential, error) {
		options := sts.Options{Region: cmp.Or(a.Region, "us-east-1"), HTTPClient: client}
		if a.STS != "" {
			options.BaseEndpoint = &a.STS
		}
		reply, err := sts.New(options).AssumeRoleWithWebIdentity(ctx, &sts.AssumeRoleWithWebIdentityInput{
			RoleArn: &a.Role, RoleSessionName: &claims.Sandbox, WebIdentityToken: &token,
		})
		if err != nil || reply.Credentials == nil {
			return Credential{}, err
		}
		c := reply.Credentials
		return Credential{Token: aws.ToString(c.SessionToken), ID: aws.ToString(c.AccessKeyId), Secret: aws.ToString(c.SecretAccessKey), Expires: aws.ToTime(c.Expiration)}, nil
	})
}
