package secret

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
)

const (
	sourceTimeout = 10 * time.Second
	// retryAfter keeps a guest's requests from hammering a source that fails.
	retryAfter = time.Second
	// maskedVersions is how many of a secret's latest values are masked.
	maskedVersions = 3
)

// A Definition is a secret that the operator gives a tenant. It has exactly one of
// File, Credential, Command and Vault.
type Definition struct {
	Tenant, Name   string
	Hosts, Headers []string
	Allow, Deny    []string

	File       string
	Credential string // a file in systemd's CREDENTIALS_DIRECTORY
	Command    []string
	Vault      api.VaultRef // its path is not confined to the tenant's folder
}

func (s *Service) define(d Definition) error {
	hosts, hostsErr := cleanHosts(d.Hosts)
	headers, headersErr := cleanHeaders(d.Headers)
	if err := cmp.Or(checkName(d.Name), hostsErr, headersErr, checkPermits(hosts, d.Allow, d.Deny)); err != nil {
		return err
	}
	sources := slices.DeleteFunc([]bool{d.File != "", d.Credential != "", len(d.Command) > 0, d.Vault.Path != ""}, func(set bool) bool { return !set })
	switch credentials := os.Getenv("CREDENTIALS_DIRECTORY"); {
	case len(sources) != 1:
		return errors.New("set exactly one of file, credential, command and vault_path")
	case len(hosts) == 0:
		return errors.New("set hosts to the names that may get the value")
	case d.Credential != "" && (credentials == "" || !store.ValidName(d.Credential)):
		return errors.New("credential must be the name in a LoadCredential= or LoadCredentialEncrypted= line of the node's systemd unit")
	case d.Credential != "":
		d.File = filepath.Join(credentials, d.Credential)
	case d.Vault.Path != "" && s.config.Vault == nil:
		return errors.New("vault_path needs [secrets.vault]")
	case d.Vault.Path != "":
		if err := checkVaultRef(d.Vault); err != nil {
			return err
		}
	}
	if s.defined[d.Tenant] == nil {
		s.defined[d.Tenant] = map[string]*entry{}
	}
	s.defined[d.Tenant][d.Name] = &entry{definition: &d, Secret: api.Secret{
		Name: d.Name, Source: api.SecretSourceOperator, Hosts: hosts, Headers: headers, Allow: d.Allow, Deny: d.Deny, Placeholder: placeholder(d.Name),
	}}
	return nil
}

type leaseKey struct{ tenant, name string }

// A lease is a source's last answer.
type lease struct {
	of      *entry
	expires time.Time
	// values are the latest that the source has given, newest first. The first may be
	// sent if err is nil; all are masked.
	values []string
	err    error // fit for the tenant's eyes
}

// resolve asks e's source, unless it has answered lately.
func (s *Service) resolve(ctx context.Context, tenant string, e *entry) lease {
	key := leaseKey{tenant, e.Name}
	unlock, err := s.reading.Lock(ctx, tenant+"/"+e.Name)
	if err != nil {
		return lease{err: err}
	}
	defer unlock()
	s.mu.Lock()
	last := s.leases[key]
	s.mu.Unlock()
	if e.definition == nil && s.CheckKey(tenant) != nil {
		return lease{values: last.values, err: errors.New("the tenant's key is disabled in its KMS")}
	}
	asked := time.Now()
	if asked.Before(last.expires) && bytes.Equal(last.of.box.Sealed, e.box.Sealed) && bytes.Equal(last.of.box.Public, e.box.Public) {
		return last
	}
	// The answer serves others too, so the caller cannot cancel it.
	limited, cancel := context.WithTimeout(s.life, sourceTimeout)
	defer cancel()
	value, err := s.read(limited, tenant, e)
	next := lease{of: e, expires: asked.Add(s.config.Refresh), values: last.values, err: err}
	if err != nil {
		next.expires = time.Now().Add(retryAfter)
	} else {
		older := slices.DeleteFunc(slices.Clone(last.values), func(old string) bool { return old == value })
		next.values = append([]string{value}, older[:min(len(older), maskedVersions-1)]...)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leases[key] = next
	return next
}

func (s *Service) read(ctx context.Context, tenant string, e *entry) (value string, err error) {
	d := e.definition
	if d == nil {
		content, err := s.sealer.Open(ctx, tenant, boxName(tenant, e.Name), e.box)
		switch {
		case errors.Is(err, seal.ErrForeignKey):
			return "", err
		case err != nil:
			return "", s.hideCause(tenant, err)
		case e.Vault != nil:
			return s.readVault(ctx, tenant, *e.Vault)
		}
		return string(content), nil
	}
	switch {
	case d.File != "":
		value, err = readFile(d.File)
	case len(d.Command) > 0:
		value, err = runHelper(ctx, d)
	default:
		value, err = s.config.Vault.read(ctx, d.Vault)
	}
	if err == nil {
		value, err = cleanValue(value)
	}
	if err != nil {
		return "", s.hideCause(tenant, fmt.Errorf("%s: %w", d.Name, err))
	}
	return value, nil
}

// hideCause logs an error that tells of the operator's set-up, and returns one that
// does not.
func (s *Service) hideCause(tenant string, err error) error {
	s.config.Log.Warn("cannot read a secret", "tenant", tenant, "error", err)
	return errors.New("its source cannot be read; the node's log says why")
}

// maxRead leaves room for white space round the longest value.
const maxRead = 2 * maxValue

func readFile(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxRead))
	return string(content), err
}

// runHelper discards the command's standard error, which may hold the value.
func runHelper(ctx context.Context, d *Definition) (string, error) {
	var output boundedOutput
	cmd := exec.CommandContext(ctx, d.Command[0], d.Command[1:]...)
	cmd.Env = append(os.Environ(), "KILN_TENANT="+d.Tenant, "KILN_SECRET="+d.Name)
	cmd.Stdout, cmd.WaitDelay, cmd.SysProcAttr = &output, time.Second, &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return "", fmt.Errorf("run %s: %w; run it by hand to see what it says", d.Command[0], cmp.Or(ctx.Err(), err))
	}
	return string(output), nil
}

type boundedOutput []byte

func (o *boundedOutput) Write(p []byte) (int, error) {
	if len(*o)+len(p) > maxRead {
		return 0, errors.New("it prints more than a value")
	}
	*o = append(*o, p...)
	return len(p), nil
}
