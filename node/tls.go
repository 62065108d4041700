package node

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/kilnvm/kiln/internal/textfile"
)

// TLSConfig names PEM files, which are read again whenever they change.
type TLSConfig struct {
	Certificate string `toml:"certificate"` // A PEM file with the chain, for every listener.
	Key         string `toml:"key"`         // A PEM file with its key.
	// With no certificate, allows plain HTTP beyond loopback, as behind a proxy that has one.
	// Keys and tokens then cross that network in the clear.
	PlainHTTP bool `toml:"plain_http"`
}

func (c Config) checkTLS() error {
	if (c.TLS.Certificate == "") != (c.TLS.Key == "") {
		return errors.New("tls.certificate and tls.key go together")
	}
	return nil
}

// reloadingTLS serves the certificate that the files hold at each handshake. While
// they do not make a pair, as in the middle of a renewal, it serves the last that did.
func reloadingTLS(files TLSConfig, log *slog.Logger) (*tls.Config, error) {
	var mu sync.Mutex
	var current *tls.Certificate
	var seen []byte
	reload := func() error {
		certificate, err := textfile.Read(files.Certificate)
		key, keyErr := textfile.Read(files.Key)
		both := bytes.Join([][]byte{certificate, key}, []byte{0})
		if bytes.Equal(both, seen) {
			return nil
		}
		seen = both
		if err := errors.Join(err, keyErr); err != nil {
			return err
		}
		pair, err := tls.X509KeyPair(certificate, key)
		if err == nil {
			current = &pair
		}
		return err
	}
	if err := reload(); err != nil {
		return nil, fmt.Errorf("load tls.certificate and tls.key: %w", err)
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if err := reload(); err != nil {
			log.Warn("keeping the last good TLS certificate", "error", err)
		}
		return current, nil
	}}, nil
}
