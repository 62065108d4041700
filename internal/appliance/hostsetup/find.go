package hostsetup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	credentialName = "kiln.host"
	urlParameter   = "kiln.config="
	// fetchTimeout allows for a switch port that is slow to come up.
	fetchTimeout = 2 * time.Minute
)

var errNoConfig = errors.New("there is no config; give the host the credential " + credentialName +
	", the file " + hostconfig.ESPFile + " on its EFI system partition, or " + urlParameter + "URL on its kernel command line")

// found is the outcome of Find.
type found struct {
	Source string `json:"source,omitempty"` // empty if there is no config at all
	Fault  string `json:"fault,omitempty"`
}

// Find looks for the config that the host was given to boot with, and leaves it in
// hostconfig.BootFile if it is valid. A bad one does not fail the boot: it is named
// on console, and noted for Status. credentials is systemd's folder of them.
func (h *Host) Find(ctx context.Context, credentials string, console io.Writer) error {
	source, text, fault := h.findSource(ctx, credentials)
	if source == "" {
		return h.store(foundFile, found{})
	}
	if fault == nil {
		_, fault = h.parse(source, text)
	}
	if errors.Is(fault, hostconfig.ErrNoSecret) {
		// Release 1 took such a config. Only Apply can tell whether this host has migrated it.
		fault = nil
	}
	if fault != nil {
		fmt.Fprintln(console, "Bad config:", strings.Map(printable, fault.Error()))
		return h.store(foundFile, found{source, fault.Error()})
	}
	return errors.Join(h.write(hostconfig.BootFile, text), h.store(foundFile, found{Source: source}))
}

func (h *Host) findSource(ctx context.Context, credentials string) (source, text string, err error) {
	files := [][2]string{{"/efi/" + hostconfig.ESPFile, h.path("/efi/" + hostconfig.ESPFile)}}
	if credentials != "" {
		files = [][2]string{{"the credential " + credentialName, filepath.Join(credentials, credentialName)}, files[0]}
	}
	for _, file := range files {
		if content, err := os.ReadFile(file[1]); !errors.Is(err, fs.ErrNotExist) {
			return file[0], string(content), err
		}
	}
	for word := range strings.FieldsSeq(h.read("/proc/cmdline")) {
		if address, ok := strings.CutPrefix(strings.ReplaceAll(word, `"`, ""), urlParameter); ok {
			return h.download(ctx, hostconfig.Identify(h.Root).Expand(address))
		}
	}
	return "", "", nil
}

// download brings up DHCP, and asks until the server has answered.
func (h *Host) download(ctx context.Context, address string) (source, text string, err error) {
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
		return "the kernel command line", "", errors.New(urlParameter + " on the kernel command line needs an http or https URL")
	}
	source = u.Scheme + "://" + u.Host + u.Path // the rest may hold a token
	if err := h.setUpNetwork(ctx, nil); err != nil {
		return source, "", err
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	for {
		text, final, err := fetch(ctx, address)
		if err == nil {
			return source, text, nil
		}
		if final || retry.Sleep(ctx, time.Second) != nil {
			return source, "", fmt.Errorf("fetch %s: %w", source, err)
		}
	}
}

func fetch(ctx context.Context, address string) (text string, final bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return "", true, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", false, errors.Unwrap(err) // without the URL
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", response.StatusCode < http.StatusInternalServerError, fmt.Errorf("the server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	content, err := io.ReadAll(io.LimitReader(response.Body, hostconfig.MaxSize+1))
	return string(content), false, err
}
