package registry

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/kilnvm/kiln/internal/textfile"
)

// Host is the configuration of one registry.
type Host struct {
	Mirrors  []string
	CAFile   string
	Insecure bool
}

// daemonConfig is what we use of Docker's daemon.json.
type daemonConfig struct {
	Mirrors  []string `json:"registry-mirrors"`
	Insecure []string `json:"insecure-registries"`
}

// absent reports whether one of Docker's files is not there for this user.
func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)
}

func readDaemonConfig(dir string) (daemonConfig, error) {
	var config daemonConfig
	path := filepath.Join(dir, "daemon.json")
	raw, err := textfile.Read(path)
	if err != nil && !absent(err) {
		return config, err
	}
	if raw = bytes.TrimSpace(raw); len(raw) > 0 {
		if err := json.Unmarshal(raw, &config); err != nil {
			return config, fmt.Errorf("read %s: %w", path, err)
		}
	}
	return config, nil
}

func hostname(host string) string { return (&url.URL{Host: host}).Hostname() }

func isLoopback(host string) bool {
	host = hostname(host)
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

func (d daemonConfig) insecure(host string) bool {
	addr, _ := netip.ParseAddr(hostname(host))
	return slices.ContainsFunc(d.Insecure, func(entry string) bool {
		if prefix, err := netip.ParsePrefix(entry); err == nil {
			return prefix.Contains(addr)
		}
		return host == strings.TrimPrefix(strings.TrimPrefix(entry, "http://"), "https://")
	})
}

// host returns a registry's configuration, and whether there is any.
func (c *Client) host(host string) (h Host, listed bool) {
	if h, listed = c.Hosts[host]; !listed && host == name.DefaultRegistry {
		h, listed = c.Hosts["docker.io"]
	}
	return h, listed
}

// endpoint is one place to ask for a repository.
type endpoint struct {
	host, repo string
	mirror     bool
	plainHTTP  bool // may be used if HTTPS fails
	skipVerify bool
	dialled    bool // Client.Dial is the way to it, and to wherever it sends us
}

// endpoints lists a repository's mirrors, and then its own registry.
func (c *Client) endpoints(repo name.Repository) ([]endpoint, error) {
	daemon, err := readDaemonConfig(c.DockerDir)
	if err != nil {
		return nil, err
	}
	at := func(host, path string) endpoint {
		config, _ := c.host(host)
		insecure := config.Insecure || !c.StrictTLS && daemon.insecure(host)
		return endpoint{host: host, repo: path, plainHTTP: insecure || isLoopback(host), skipVerify: insecure}
	}
	config, listed := c.host(repo.RegistryStr())
	mirrors := config.Mirrors
	if repo.RegistryStr() == name.DefaultRegistry {
		mirrors = slices.Concat(mirrors, daemon.Mirrors)
	}
	var all []endpoint
	for _, mirror := range mirrors {
		if !strings.Contains(mirror, "://") {
			mirror = "https://" + mirror
		}
		u, err := url.Parse(mirror)
		if err != nil || u.Host == "" || u.User != nil || u.Scheme != "https" && u.Scheme != "http" {
			return nil, fmt.Errorf("a mirror of %s is not of the form [https://]HOST[/PREFIX]", repo.RegistryStr())
		}
		prefix := strings.TrimPrefix(strings.TrimSuffix(u.Path, "/")+"/", "/v2/")
		e := at(u.Host, strings.TrimPrefix(prefix, "/")+repo.RepositoryStr())
		e.mirror, e.plainHTTP = true, e.plainHTTP || u.Scheme == "http"
		all = append(all, e)
	}
	own := at(repo.RegistryStr(), repo.RepositoryStr())
	own.dialled = c.Dial != nil && !listed
	if c.Admit != nil && (len(all) > 0 || !own.dialled) {
		port := cmp.Or((&url.URL{Host: own.host}).Port(), "443")
		if err := c.Admit(net.JoinHostPort(hostname(own.host), port)); err != nil {
			return nil, own.explain(denial{err})
		}
	}
	return append(all, own), nil
}

// tlsConfig adds a host's own authorities to the system's.
func (c *Client) tlsConfig(host string) (*tls.Config, error) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	config := &tls.Config{RootCAs: roots}
	if h, _ := c.host(host); h.CAFile != "" {
		if err := textfile.AddRoots(roots, h.CAFile); err != nil {
			return nil, fmt.Errorf("read the CA file for %s: %w", host, err)
		}
	}
	dir := filepath.Join(c.DockerDir, "certs.d", host)
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		var err error
		if strings.HasSuffix(path, ".crt") {
			err = textfile.AddRoots(roots, path)
		} else if base, ok := strings.CutSuffix(path, ".cert"); ok && !c.Anonymous {
			var pair tls.Certificate
			if pair, err = tls.LoadX509KeyPair(path, base+".key"); err == nil {
				config.Certificates = append(config.Certificates, pair)
			}
		}
		if err != nil && !absent(err) {
			return nil, fmt.Errorf("read Docker's certificates for %s: %w", host, err)
		}
	}
	return config, nil
}
