package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// connect reads the variables that the kiln command does. It makes no call.
func connect() (*backend.Backend, error) {
	url, key := os.Getenv("KILN_URL"), os.Getenv("KILN_API_KEY")
	if url == "" || key == "" {
		return nil, errors.New("set KILN_URL to a node or its load balancer, and KILN_API_KEY to an operator's key")
	} else if *tenantPrefix == "" {
		return nil, errors.New("--tenant-prefix cannot be empty: whoever could name a namespace could then take over any tenant")
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = 256, 256
	transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: 15 * time.Second}
	if file := os.Getenv("KILN_CA_FILE"); file != "" {
		roots, err := cert.NewPool(file)
		if err != nil {
			return nil, fmt.Errorf("KILN_CA_FILE: %w", err)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	// A stream that stays broken for longer makes its sandboxes' state unknown.
	options := []api.Option{api.WithHTTPClient(&http.Client{Transport: transport}), api.WithReattachTimeout(10 * time.Second)}
	if fingerprint := os.Getenv("KILN_FINGERPRINT"); fingerprint != "" {
		options = append(options, api.WithFingerprint(fingerprint))
	}
	operator, err := api.NewClient(url, key, options...)
	if err != nil {
		return nil, fmt.Errorf("KILN_URL or KILN_API_KEY: %w", err)
	}
	return &backend.Backend{Operator: operator, TenantPrefix: *tenantPrefix, Namespaces: list(*namespaces), Home: *home}, nil
}
