package main

import (
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/endpoint"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/durable"
)

func newEnv() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "env",
		Short: "Print the variables that point the E2B SDKs at this node",
		Long: `Print, as commands for a shell, the variables that point the E2B SDKs and CLI at
this node. They hold the key that this command uses. With KILN_FINGERPRINT, the
node's certificate is saved in Kiln's cache, since the SDKs cannot pin one.`,
		Example: `  eval "$(kiln env)"
  KILN_API_KEY=$(kiln key create) kiln env >e2b.sh`,
		Args: arity(0, 0),
		RunE: withClient(func(cmd *cobra.Command, c *api.Client, _ []string) error {
			if os.Getenv("KILN_TENANT") != "" {
				return errors.New("the SDKs cannot act as another tenant; unset KILN_TENANT, and set KILN_API_KEY to one of that tenant's keys")
			}
			n, err := c.Node(cmd.Context())
			if err != nil {
				return err
			}
			awaitNode(cmd.Context())
			found, err := findNode()
			if err != nil {
				return err
			}
			if found.Fingerprints != "" {
				if found.CAFile, err = savePinnedCertificate(cmd.Context(), c, found.URL); err != nil {
					return err
				}
			}
			variables, err := sdkVariables(found, n.Ports)
			if err != nil {
				return err
			}
			if domain := variables["E2B_DOMAIN"]; domain == "localhost" && display.IsTerminal(cmd.ErrOrStderr()) && !resolves(cmd.Context(), "kiln."+domain) {
				progress(cmd)("kiln: this machine does not resolve names under localhost, so Python cannot reach what get_host() gives; install libnss-myhostname")
			}
			if isOn(cmd, "json") {
				return printJSON(cmd, variables)
			}
			// With it set, the SDKs would make no sandbox, and call this machine's own ports.
			script := "unset E2B_DEBUG"
			for _, name := range slices.Sorted(maps.Keys(variables)) {
				script += fmt.Sprintf("\nexport %s='%s'", name, strings.ReplaceAll(variables[name], "'", `'\''`))
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), script)
			return err
		}),
	}
	addJSONFlag(cmd.Flags())
	return cmd
}

// resolves asks the C library, as Python does. Browsers and curl know *.localhost by themselves.
func resolves(ctx context.Context, name string) bool {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_, lacking := errors.AsType[*exec.ExitError](exec.CommandContext(ctx, "getent", "hosts", name).Run())
	return !lacking
}

// savePinnedCertificate returns a file by which a program that cannot pin trusts the node.
func savePinnedCertificate(ctx context.Context, c *api.Client, nodeURL string) (file string, err error) {
	certificate, err := c.Certificate(ctx)
	if err != nil {
		return "", err
	}
	address, err := url.Parse(nodeURL)
	if err != nil {
		return "", err
	}
	if err := certificate.VerifyHostname(address.Hostname()); err != nil {
		return "", fmt.Errorf("the SDKs cannot pin a fingerprint, and would refuse the node: %w; put one of those in KILN_URL, or give the host a certificate of your own", err)
	}
	dir, err := cache.Path("", "certificates")
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	file = filepath.Join(dir, api.Fingerprint(certificate)+".pem")
	return file, durable.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw}), 0o644)
}

// sdkVariables sets every address, since one that is left out leads to E2B's own service.
func sdkVariables(node endpoint.Endpoint, ports api.Ports) (map[string]string, error) {
	sandboxes, err := url.Parse(node.URL)
	if err != nil {
		return nil, err
	}
	if ports.Listen != 0 {
		sandboxes.Host = net.JoinHostPort(sandboxes.Hostname(), strconv.Itoa(ports.Listen))
	}
	variables := map[string]string{
		"E2B_API_KEY": strings.TrimSpace(node.Key), "E2B_DOMAIN": cmp.Or(display.Line(ports.Domain), "localhost"),
		"E2B_API_URL": node.URL, "E2B_VOLUME_API_URL": node.URL, "E2B_SANDBOX_URL": sandboxes.String(),
	}
	if node.CAFile != "" {
		variables["NODE_EXTRA_CA_CERTS"] = node.CAFile
	}
	return variables, nil
}
