package hostsetup

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/retry"
)

// Addresses lists the host's own, with their prefix lengths.
func Addresses() (list []string) {
	all, _ := net.InterfaceAddrs()
	for _, address := range all {
		if subnet, ok := address.(*net.IPNet); ok && subnet.IP.IsGlobalUnicast() {
			list = append(list, subnet.String())
		}
	}
	return list
}

// A Console tells whoever stands before a machine how it is.
type Console struct{ On Machine }

// Show prints a summary on each console device whenever it changes, until ctx ends.
func (c Console) Show(ctx context.Context) error {
	// The host asks itself and sends no secret. Its certificate need not name loopback.
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	// The initramfs makes this link if the firmware names a port that the kernel does not use.
	firmwares, _ := os.Readlink(c.On.path("/dev/console"))
	var shown string
	for {
		if summary := c.summary(ctx, client); summary != shown && ctx.Err() == nil {
			shown = summary
			for name := range strings.FieldsSeq(c.On.read("/sys/class/tty/console/active") + " " + firmwares) {
				// A serial line with nothing at its end must not hold up the others.
				if fd, err := unix.Open(c.On.path("/dev/"+name), unix.O_WRONLY|unix.O_APPEND|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
					console := os.NewFile(uintptr(fd), name)
					_ = console.SetWriteDeadline(time.Now().Add(5 * time.Second))
					_, _ = console.WriteString(summary)
					_ = console.Close()
				}
			}
		}
		if retry.Sleep(ctx, 3*time.Second) != nil {
			return nil
		}
	}
}

func (c Console) summary(ctx context.Context, client *http.Client) string {
	status, _ := c.On.Status()
	config := status.Config
	if config.Source != "" {
		config.Source += fmt.Sprintf(" (%.12s)", config.SHA256)
	}
	if !config.ConfirmBy.IsZero() {
		config.Source += ", on trial until " + config.ConfirmBy.Format("15:04:05 UTC")
	}
	machine := hostconfig.Identify(c.On.Root)
	text := "\nKiln " + variable(c.On.read("/etc/os-release"), "IMAGE_VERSION") + "\n"
	for _, row := range [][2]string{
		{"Host", status.Hostname},
		{"Serial", machine.Serial},
		{"Ports", strings.Join(machine.MACs, " ")},
		{"Address", cmp.Or(strings.Join(Addresses(), " "), "none yet")},
		{"Config", config.Source},
		{"Fingerprint", config.Fingerprint},
		{"Warning", strings.Join(status.Warnings(), "; and ")},
		{"Bad config", config.Fault},
		{"Reverted", config.Reverted},
		{"Health", c.health(ctx, client, status)},
	} {
		if row[1] != "" {
			text += fmt.Sprintf("  %-12s %s\n", row[0]+":", oneLine(row[1]))
		}
	}
	return text
}

func (c Console) health(ctx context.Context, client *http.Client, status Status) string {
	switch {
	case status.Hostname == "":
		return "starting"
	case status.LockedPort != 0:
		return fmt.Sprintf("the data disk is locked; run `kiln host unlock` at https on port %d, with this fingerprint", status.LockedPort)
	case status.URL == "":
		return "the node needs a valid config to start"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, status.URL+"/readyz", nil)
	if err != nil {
		return err.Error()
	}
	response, err := client.Do(request)
	if err != nil {
		return "the node does not answer: " + cmp.Or(c.On.nodeError(ctx), "it may still be starting")
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusMultipleChoices {
		return fmt.Sprintf("serving %s on port %s", request.URL.Scheme, request.URL.Port())
	}
	var problem api.Error
	_ = json.NewDecoder(response.Body).Decode(&problem)
	return "not ready: " + cmp.Or(problem.Detail, response.Status)
}

func oneLine(text string) string { return display.Line(strings.ReplaceAll(text, "\n", " ")) }
