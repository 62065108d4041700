package identity

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
)

var vaultPath = regexp.MustCompile(`^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$`)

// CheckVault puts the settings into their usual spelling, and returns the address.
func CheckVault(a *api.VaultAccess) (*url.URL, error) {
	a.Address, a.Mount, a.Namespace = strings.TrimRight(a.Address, "/"), strings.Trim(a.Mount, "/"), strings.Trim(a.Namespace, "/")
	if a.Role == "" || !vaultPath.MatchString(a.Mount) || !vaultPath.MatchString(a.Namespace) {
		return nil, errors.New("give a role; and write a mount or a namespace as names between slashes")
	}
	return parseHTTPS(a.Address)
}

func parseHTTPS(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("write the address as https://HOST or https://HOST:PORT")
	}
	return u, nil
}

// Vault is the source of a Vault token, by the JWT login.
func (w *Workload) Vault(a api.VaultAccess) Source {
	return w.trading("Vault", a.Address, a, func(ctx context.Context, client *http.Client, token string, _ Claims) (Credential, error) {
		body, _ := json.Marshal(map[string]string{"role": a.Role, "jwt": token})
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, a.Address+"/v1/auth/"+cmp.Or(a.Mount, "jwt")+"/login", bytes.NewReader(body))
		if err != nil {
			return Credential{}, err
		}
		request.Header.Set("Content-Type", "application/json")
		if a.Namespace != "" {
			request.Header.Set("X-Vault-Namespace", a.Namespace)
		}
		response, err := client.Do(request)
		if err != nil {
			return Credential{}, err
		}
		defer response.Body.Close()
		var reply struct {
			Errors []string
			Auth   struct {
				Token   string `json:"client_token"`
				Seconds int32  `json:"lease_duration"`
			}
		}
		if err := json.NewDecoder(response.Body).Decode(&reply); err != nil || response.StatusCode != http.StatusOK {
			return Credential{}, fmt.Errorf("it answered %d %s", response.StatusCode, strings.Join(reply.Errors, "; "))
		}
		life := cmp.Or(time.Duration(reply.Auth.Seconds)*time.Second, longestUse)
		return Credential{Token: reply.Auth.Token, Expires: w.Issuer.DB.Now().Add(life)}, nil
	})
}
