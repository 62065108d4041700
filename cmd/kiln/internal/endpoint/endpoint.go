// Package endpoint works out which node the command line talks to.
package endpoint

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/textfile"
)

// defaultURL is where a node listens unless told otherwise.
const defaultURL = "http://127.0.0.1:7070"

// ErrNoNode says that no data folder has a node's address.
var ErrNoNode = errors.New("found no node")

// Endpoint is a node and the means to use it.
type Endpoint struct {
	URL    string `json:"url"`
	Key    string `json:"key"`
	CAFile string `json:"ca_file,omitempty"`
	// Fingerprints, between commas or spaces, are all that is trusted if there are any.
	Fingerprints string `json:"fingerprints,omitempty"`
}

func fromEnvironment(getenv func(string) string) Endpoint {
	return Endpoint{
		URL:          strings.TrimRight(strings.TrimSpace(getenv("KILN_URL")), "/"),
		Key:          getenv("KILN_API_KEY"),
		CAFile:       getenv("KILN_CA_FILE"),
		Fingerprints: strings.TrimSpace(getenv("KILN_FINGERPRINT")),
	}
}

// Find reads KILN_URL, KILN_API_KEY, KILN_CA_FILE and KILN_FINGERPRINT. It fills in the rest from
// the last login, or else from the first of dataDirs in which locate finds a node. A key from
// either is only ever paired with the URL that came with it.
func Find(getenv func(string) string, dataDirs []string, locate func(dataDir string) (url, key, caFile string, err error)) (Endpoint, error) {
	given := fromEnvironment(getenv)
	if given.URL != "" && given.Key != "" {
		return given, nil
	}
	if given.Key == "" && getenv("KILN_DATA_DIR") == "" {
		switch login, err := ReadLogin(getenv); {
		case err != nil:
			return Endpoint{}, err
		case !login.isFor(given):
		case time.Now().After(login.ExpiresAt): // another node must not get what was meant for that one
			return Endpoint{}, fmt.Errorf("your login to %s has expired; run `kiln login`, or `kiln logout` to forget it", login.URL)
		default:
			return login.under(given), nil
		}
	}
	var denied error
	for _, dir := range dataDirs {
		url, key, caFile, err := locate(dir)
		if errors.Is(err, fs.ErrPermission) {
			denied = fmt.Errorf("you may not read the node's key in %s; use sudo, or set KILN_URL and KILN_API_KEY", dir)
		}
		if err == nil && (given.URL == "" || given.URL == url) {
			return Endpoint{URL: url, Key: cmp.Or(given.Key, key), CAFile: cmp.Or(given.CAFile, caFile), Fingerprints: given.Fingerprints}, nil
		}
	}
	switch {
	case given.URL != "":
		return Endpoint{}, errors.New("KILN_URL is set but KILN_API_KEY is not; run `kiln login`, or set it: a node's first key is in admin.key in its data folder")
	case given.Key != "" && getenv("KILN_DATA_DIR") == "":
		given.URL = defaultURL
		return given, nil
	case denied != nil:
		return Endpoint{}, denied
	}
	return Endpoint{}, fmt.Errorf("%w in %s; start one with `kiln node`, or set KILN_DATA_DIR, or KILN_URL and KILN_API_KEY",
		ErrNoNode, strings.Join(dataDirs, " or "))
}

// Client returns a client that trusts the fingerprints, or else the CA file beside the
// system's authorities.
func (e Endpoint) Client() (*api.Client, error) {
	roots, err := textfile.Roots(e.CAFile)
	if err != nil {
		return nil, fmt.Errorf("read the node's certificate authority (KILN_CA_FILE): %w", err)
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	options, variables := []api.Option{api.WithHTTPClient(&http.Client{Transport: transport})}, "KILN_URL and KILN_API_KEY"
	for fingerprint := range strings.FieldsSeq(strings.ReplaceAll(e.Fingerprints, ",", " ")) {
		options, variables = append(options, api.WithFingerprint(fingerprint)), "KILN_URL, KILN_API_KEY and KILN_FINGERPRINT"
	}
	c, err := api.NewClient(e.URL, e.Key, options...)
	if err != nil {
		return nil, fmt.Errorf("check %s: %w", variables, err)
	}
	return c, nil
}
