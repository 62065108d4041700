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
	driveDir     = "/run/kiln/drive"
)

// drives are what provisioning systems make for cloud-init. A host's config is their user data.
var drives = []struct{ name, label, file string }{
	{"the config drive", "config-2", "openstack/latest/user_data"},
	{"the config drive", "CONFIG-2", "openstack/latest/user_data"},
	{"the NoCloud drive", "cidata", "user-data"},
	{"the NoCloud drive", "CIDATA", "user-data"},
}

// findSource returns the first config that the host has been given. source is empty if there is none.
func (h *Host) findSource(ctx context.Context, credentials string) (source, text string, err error) {
	files := [][2]string{{"/efi/" + hostconfig.ESPFile, h.path("/efi/" + hostconfig.ESPFile)}}
	if credentials != "" {
		files = [][2]string{{"the credential " + credentialName, filepath.Join(credentials, credentialName)}, files[0]}
	}
	for _, file := range files {
		if text, err := readConfig(file[1]); !errors.Is(err, fs.ErrNotExist) {
			return file[0], text, err
		}
	}
	arguments := strings.Fields(strings.ReplaceAll(h.read("/proc/cmdline"), `"`, ""))
	if address := configURL(arguments, h.read("/sys/class/dmi/id/product_serial")); address != "" {
		return h.download(ctx, address, arguments)
	}
	h.awaitDevices(ctx)
	for _, drive := range drives {
		if text, err := h.readDrive(ctx, drive.label, drive.file); !errors.Is(err, fs.ErrNotExist) {
			return drive.name, text, err
		}
	}
	return "", "", nil
}

// readConfig reads enough for a file that is too large to be refused.
func readConfig(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, hostconfig.MaxSize+1))
	return string(content), err
}

func (h *Host) readDrive(ctx context.Context, label, file string) (string, error) {
	device, dir := h.path("/dev/disk/by-label/"+label), h.path(driveDir)
	if _, err := os.Stat(device); err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	if _, err := h.Run(ctx, "mount", "-t", "iso9660,vfat", "-o", "ro,nosuid,nodev,noexec", device, dir); err != nil {
		return "", err
	}
	defer func() { _, _ = h.Run(ctx, "umount", dir) }()
	return readConfig(filepath.Join(dir, file))
}

// configURL finds Kiln's own argument, or else a seed of NoCloud, as in ds=nocloud;s=http://boot.example/seed/.
// That may also stand in the machine's serial number.
func configURL(arguments []string, serial string) string {
	for _, argument := range arguments {
		if address, ok := strings.CutPrefix(argument, urlParameter); ok {
			return address
		}
	}
	for _, argument := range append(arguments, strings.TrimSpace(serial)) {
		kind, settings, _ := strings.Cut(argument, ";")
		if kind != "ds=nocloud" && kind != "ds=nocloud-net" {
			continue
		}
		for setting := range strings.SplitSeq(settings, ";") {
			if key, seed, _ := strings.Cut(setting, "="); key == "s" || key == "seedfrom" {
				return strings.TrimSuffix(seed, "/") + "/user-data"
			}
		}
	}
	return ""
}

// download brings up the network that the kernel's arguments describe, or else DHCP, and asks
// until the server has answered.
func (h *Host) download(ctx context.Context, address string, arguments []string) (source, text string, err error) {
	if strings.Contains(address, "{") {
		h.awaitDevices(ctx)
	}
	address = hostconfig.Identify(h.Root).Expand(address)
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
		return "the kernel command line", "", errors.New("the address of the config, after " + urlParameter + " or ds=nocloud, must be an http or https URL")
	}
	source = u.Scheme + "://" + u.Host + u.Path // the rest may hold a token
	network, err := hostconfig.NetworkOfArguments(arguments)
	if err == nil {
		err = h.setUpNetwork(ctx, hostconfig.Networks{Network: network})
	}
	if err != nil {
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
