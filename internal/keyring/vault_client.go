package keyring

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/textfile"
)

const vaultTimeout = 10 * time.Second

// VaultConfig names a key of Vault's transit engine.
type VaultConfig struct {
	// Address is VAULT_ADDR by default.
	Address string `toml:"address"`
	// Mount is "transit" by default.
	Mount string `toml:"mount"`
	Key   string `toml:"key"`
	// TokenFile is read for each request, so Vault Agent may renew it. Without
	// it, the token is VAULT_TOKEN.
	TokenFile string `toml:"token_file"`
	Namespace string `toml:"namespace"`
	// CAFile holds PEM certificates to trust beside the system's.
	CAFile string `toml:"ca_file"`
}

// A VaultClient sends requests to one Vault, with one token.
type VaultClient struct {
	config  VaultConfig
	address *url.URL
	http    *http.Client
}

// NewVaultClient uses all of config but Mount and Key. It makes no network call.
func NewVaultClient(config VaultConfig) (*VaultClient, error) {
	config.Address = cmp.Or(config.Address, os.Getenv("VAULT_ADDR"))
	config.Namespace, config.CAFile = cmp.Or(config.Namespace, os.Getenv("VAULT_NAMESPACE")), cmp.Or(config.CAFile, os.Getenv("VAULT_CACERT"))
	address, err := url.Parse(config.Address)
	if err != nil || address.Host == "" || (address.Scheme != "http" && address.Scheme != "https") {
		return nil, errors.New("set vault.address to a URL such as https://vault.example.com:8200")
	}
	if config.TokenFile == "" && os.Getenv("VAULT_TOKEN") == "" {
		return nil, errors.New("set vault.token_file, or VAULT_TOKEN")
	}
	roots, err := textfile.Roots(config.CAFile)
	if err != nil {
		return nil, fmt.Errorf("vault.ca_file: %w", err)
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots}}
	return &VaultClient{config, address, &http.Client{Transport: transport, Timeout: vaultTimeout, CheckRedirect: checkRedirect}}, nil
}

// checkRedirect lets a standby server point to the active one, but never takes
// the token from HTTPS to HTTP.
func checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) > 1 || next.URL.Scheme != via[0].URL.Scheme {
		return http.ErrUseLastResponse
	}
	return nil
}

// Do requests a path below /v1. body is JSON, or nil.
func (c *VaultClient) Do(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	for _, pause := range []time.Duration{100 * time.Millisecond, time.Second, 2 * time.Second} {
		response, err := c.try(ctx, method, path, body)
		if !mayPass(response, err) {
			return response, err
		}
		if err == nil {
			_ = response.Body.Close()
		}
		_ = retry.Sleep(ctx, pause)
	}
	return c.try(ctx, method, path, body)
}

// mayPass reports a failure such as a failover causes. 412 is the answer of a replica that lags.
func mayPass(response *http.Response, err error) bool {
	if err != nil {
		return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, io.EOF)
	}
	status := response.StatusCode
	return status == http.StatusPreconditionFailed || status == http.StatusTooManyRequests || status >= http.StatusInternalServerError
}

func (c *VaultClient) try(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	token := []byte(os.Getenv("VAULT_TOKEN"))
	if c.config.TokenFile != "" {
		var err error
		if token, err = textfile.Read(c.config.TokenFile); err != nil {
			return nil, fmt.Errorf("%w; put a Vault token in that file", err)
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, c.address.JoinPath("v1", path).String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("X-Vault-Request", "true")
	request.Header.Set("X-Vault-Token", strings.TrimSpace(string(token)))
	if c.config.Namespace != "" {
		request.Header.Set("X-Vault-Namespace", c.config.Namespace)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, fmt.Errorf("%w; check that Vault is up and vault.address is right", err)
	}
	return response, nil
}
