package secret

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/secret/sigv4"
)

const awsHosts = "*.amazonaws.com"

func (s *Service) checkAWS(ctx context.Context, tenant string, a *api.AWSAccess) error {
	invalid := func(err error) error { return api.Errorf(api.CodeInvalidRequest, "aws: %v", err) }
	hosts, err := cleanHosts(a.Hosts)
	if err := cmp.Or(err, identity.CheckAWS(*a)); err != nil {
		return invalid(err)
	}
	if a.Secret != "" {
		if err := checkName(a.Secret); err != nil {
			return invalid(err)
		}
		stored, err := s.Get(ctx, tenant, a.Secret)
		if err != nil {
			return err
		}
		if len(hosts) == 0 {
			hosts = stored.Hosts
		}
		for _, host := range hosts {
			if err := (&entry{Secret: stored}).maySign(host); err != nil {
				return invalid(err)
			}
		}
	}
	if a.Hosts = hosts; len(hosts) == 0 {
		a.Hosts = []string{awsHosts}
	}
	return nil
}

// signsFor leaves alone AWS's other ports, where databases and brokers speak TLS.
func signsFor(a *api.AWSAccess, host string, port uint16) bool {
	return a != nil && coversAny(a.Hosts, host) && (port == 443 || !covers(awsHosts, host))
}

func (e *entry) maySign(host string) error {
	if len(e.Hosts) > 0 && !e.goesTo(host) {
		return errors.New("the secret " + e.Name + " goes only to " + strings.Join(e.Hosts, " and ") + "; to sign for " + host + ", set it again")
	}
	return nil
}

// prepareForAWS gets all that is needed to sign anew a request that the guest has signed.
func (x *exchange) prepareForAWS(r *http.Request) (err error) {
	if !signsFor(x.access.AWS, x.route.Host, x.route.Port) || !sigv4.IsSigned(r) {
		return nil
	}
	key, err := x.awsKey(r)
	if err != nil {
		return err
	}
	// These two are of no use without the third, which is never sent. An error quotes them. Any
	// other answer may be a stored object, which must arrive as it is.
	if x.hiddenInErrors = []string{key.AccessKeyID}; key.SessionToken != "" {
		x.hiddenInErrors = append(x.hiddenInErrors, key.SessionToken)
	}
	x.signing, err = sigv4.Prepare(r, key, func(bytes int64) (func(), bool) { return x.service.bodies.Take(x.Tenant, bytes) })
	if refused, ok := errors.AsType[*sigv4.Refusal](err); ok {
		return refuse(refused.Status, "%s", refused.Reason)
	}
	return err
}

func (x *exchange) awsKey(r *http.Request) (aws.Credentials, error) {
	a := *x.access.AWS
	if a.Role != "" {
		c, err := x.obtain(r.Context(), x.Workload.AWS(a))
		return aws.Credentials{AccessKeyID: c.ID, SecretAccessKey: c.Secret, SessionToken: c.Token}, err
	}
	e, err := x.secretNamed(r.Context(), a.Secret)
	if err != nil {
		return aws.Credentials{}, err
	}
	if err := e.maySign(x.route.Host); err != nil {
		return aws.Credentials{}, refuse(http.StatusForbidden, "%v", err)
	}
	values, err := x.valuesOf(e, r)
	if err != nil {
		return aws.Credentials{}, err
	}
	id, rest, ok := strings.Cut(values[0], ":")
	if !ok {
		return aws.Credentials{}, refuse(http.StatusServiceUnavailable, "the secret %s is not ACCESS_KEY_ID:SECRET_ACCESS_KEY; set it again", e.Name)
	}
	secret, token, _ := strings.Cut(rest, ":")
	return aws.Credentials{AccessKeyID: id, SecretAccessKey: secret, SessionToken: token}, nil
}
