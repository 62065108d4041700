package hostsetup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
)

var errNoConfig = errors.New("there is no config; give the host the credential " + credentialName + ", the file " + hostconfig.ESPFile +
	" on its EFI system partition, " + urlParameter + "URL on its kernel command line, or a config drive or NoCloud seed with user data")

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
	if fault != nil && strings.HasPrefix(text, "#cloud-config") {
		fault = fmt.Errorf("%s has user data for cloud-init; give the host's config itself as the user data", source)
	}
	if fault != nil {
		fmt.Fprintln(console, "Bad config:", oneLine(fault.Error()))
		return h.store(foundFile, found{source, fault.Error()})
	}
	return errors.Join(h.write(hostconfig.BootFile, text), h.store(foundFile, found{Source: source}))
}
