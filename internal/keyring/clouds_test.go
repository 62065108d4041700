package keyring_test

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/kms"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// A cloudKey is a key in a KMS, and what its owner can do to it.
type cloudKey struct {
	keyring.KMS
	rotate func()
	enable func(bool)
	// retire destroys all versions but the latest. It is nil where that cannot be done.
	retire func()
}

func inAWS(t *testing.T) cloudKey {
	moto := storetest.Moto(t)
	for name, value := range storetest.MotoEnv(moto) {
		t.Setenv(name, value)
	}
	arn := storetest.CallKMS(t, moto, "CreateKey", "")
	return cloudKey{
		KMS:    must(kms.Open("awskms://"+arn, nil)),
		rotate: func() { storetest.CallKMS(t, moto, "RotateKeyOnDemand", arn) },
		enable: func(on bool) {
			storetest.CallKMS(t, moto, map[bool]string{true: "EnableKey", false: "DisableKey"}[on], arn)
		},
	}
}

// A standIn answers for a cloud within the process, so nothing is dialled.
type standIn struct {
	http.ServeMux
	mu       sync.Mutex
	versions []*rsa.PrivateKey // nil once it is destroyed
	disabled bool
}

func (s *standIn) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	answer := httptest.NewRecorder()
	answer.Header().Set("Content-Type", "application/json")
	s.ServeHTTP(answer, r)
	response := answer.Result()
	response.Request = r
	return response, nil
}

// version returns nil for one that cannot be used.
func (s *standIn) version(number int) *rsa.PrivateKey {
	if s.disabled || number < 1 || number > len(s.versions) {
		return nil
	}
	return s.versions[number-1]
}

func (s *standIn) open(url string) cloudKey {
	locked := func(change func()) {
		s.mu.Lock()
		defer s.mu.Unlock()
		change()
	}
	k := cloudKey{
		KMS:    must(kms.Open(url, &http.Client{Transport: s})),
		rotate: func() { locked(func() { s.versions = append(s.versions, must(rsa.GenerateKey(rand.Reader, 1024))) }) },
		enable: func(on bool) { locked(func() { s.disabled = !on }) },
		retire: func() { locked(func() { clear(s.versions[:len(s.versions)-1]) }) },
	}
	k.rotate()
	return k
}

const grantedToken = `{"access_token":"granted","token_type":"Bearer","expires_in":3600}`

func inGoogle(t *testing.T) cloudKey {
	const name = "projects/p/locations/global/keyRings/r/cryptoKeys/k"
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", write(t, `{"type":"authorized_user","client_id":"c","client_secret":"s","refresh_token":"r"}`))
	s := &standIn{}
	s.HandleFunc("POST oauth2.googleapis.com/token", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, grantedToken) })
	s.HandleFunc("POST cloudkms.googleapis.com/v1/", func(w http.ResponseWriter, r *http.Request) {
		var in struct{ Plaintext, Ciphertext, AdditionalAuthenticatedData []byte }
		_ = json.NewDecoder(r.Body).Decode(&in)
		number := len(s.versions)
		if len(in.Ciphertext) > 0 {
			number = int(in.Ciphertext[0])
		}
		var out map[string]any
		switch key := s.version(number); {
		case key == nil || r.Header.Get("Authorization") != "Bearer granted":
		case r.URL.Path == "/v1/"+name+":encrypt":
			sealed := must(rsa.EncryptOAEP(sha256.New(), rand.Reader, &key.PublicKey, in.Plaintext, in.AdditionalAuthenticatedData))
			out = map[string]any{"name": fmt.Sprint(name, "/cryptoKeyVersions/", number), "ciphertext": append([]byte{byte(number)}, sealed...)}
		case r.URL.Path == "/v1/"+name+":decrypt" && len(in.Ciphertext) > 0:
			if plain, err := rsa.DecryptOAEP(sha256.New(), nil, key, in.Ciphertext[1:], in.AdditionalAuthenticatedData); err == nil {
				out = map[string]any{"plaintext": plain}
			}
		}
		if out == nil {
			w.WriteHeader(http.StatusBadRequest)
			out = map[string]any{"error": map[string]any{"message": "the version is not enabled, or the ciphertext is invalid", "status": "FAILED_PRECONDITION"}}
		}
		_ = json.NewEncoder(w).Encode(out)
	})
	return s.open("gcpkms://" + name)
}

func inAzure(t *testing.T) cloudKey {
	const login, key = "https://login.microsoftonline.com/directory", "https://v.vault.azure.net/keys/k"
	for name, value := range map[string]string{"TOKEN_CREDENTIALS": "EnvironmentCredential", "TENANT_ID": "directory", "CLIENT_ID": "c", "CLIENT_SECRET": "s"} {
		t.Setenv("AZURE_"+name, value)
	}
	s := &standIn{}
	s.HandleFunc("login.microsoftonline.com/", func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			fmt.Fprint(w, grantedToken)
			return
		}
		fmt.Fprintf(w, `{"tenant_discovery_endpoint":"%s/v2.0/.well-known/openid-configuration","issuer":"%[1]s/v2.0","authorization_endpoint":"%[1]s/authorize","token_endpoint":"%[1]s/token"}`, login)
	})
	s.HandleFunc("v.vault.azure.net/keys/k/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer granted" {
			w.Header().Set("WWW-Authenticate", `Bearer authorization="`+login+`", resource="https://vault.azure.net"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		var in struct{ Alg, Value, Digest string }
		if r.Method == http.MethodPost {
			_ = json.NewDecoder(r.Body).Decode(&in)
		}
		number, verb := len(s.versions), ""
		_, _ = fmt.Sscanf(strings.TrimPrefix(r.URL.Path, "/keys/k/"), "v%d/%s", &number, &verb)
		private, value := s.version(number), must(base64.RawURLEncoding.DecodeString(in.Value))
		if private == nil || !slices.Contains([]string{"", "RSA-OAEP-256", "PS256"}, in.Alg) {
			w.WriteHeader(http.StatusForbidden)
			fmt.Fprint(w, `{"error":{"code":"Forbidden","message":"the key is disabled"}}`)
			return
		}
		switch verb {
		case "":
			fmt.Fprintf(w, `{"key":{"kid":"%s/v%d"},"attributes":{"created":%d}}`, key, number, 1_700_000_000+number)
			return
		case "verify":
			fmt.Fprintf(w, `{"value":%v}`, rsa.VerifyPSS(&private.PublicKey, crypto.SHA256, must(base64.RawURLEncoding.DecodeString(in.Digest)), value, nil) == nil)
			return
		case "sign":
			value = must(rsa.SignPSS(rand.Reader, private, crypto.SHA256, value, nil))
		case "wrapkey":
			value = must(rsa.EncryptOAEP(sha256.New(), rand.Reader, &private.PublicKey, value, nil))
		case "unwrapkey":
			value = must(rsa.DecryptOAEP(sha256.New(), nil, private, value, nil))
		}
		fmt.Fprintf(w, `{"value":%q}`, base64.RawURLEncoding.EncodeToString(value))
	})
	return s.open("azurekeyvault://v.vault.azure.net/keys/k")
}
