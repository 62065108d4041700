package hostsetup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/uptime"
)

// trialUnit runs Try, and then Revert however Try has ended.
const trialUnit = "kiln-host-trial.service"

const fromAPI = "kiln host apply-config"

// A proposal exists from Propose until the end of Revert.
type proposal struct {
	Text   string        `json:"text"`
	Within time.Duration `json:"within"`
	// Applied is the uptime from which the new network has been in place.
	Applied time.Duration `json:"applied"`
}

// Propose checks a config and has it tried. It returns the config's digest at once,
// since the trial may restart the node that calls it.
func (h *Host) Propose(ctx context.Context, text string, within time.Duration) (string, error) {
	config, err := h.parse("the config", text)
	if err != nil {
		return "", api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	current, _ := h.saved()
	if former, err := h.parse("", current.Config); err == nil && former.Data != config.Data {
		return "", api.Errorf(api.CodeInvalidRequest, "[data] was settled at the host's first boot; keep it as it was, or install the host again")
	}
	h.starting.Lock()
	defer h.starting.Unlock()
	if h.Trying() {
		return "", api.Errorf(api.CodeHostBusy, "another config is being tried; confirm it with `kiln host confirm-config`, or wait until it is taken back")
	}
	// The unit of a confirmed trial may still be waiting, and its end would end this one.
	if err := h.systemctl(ctx, "stop", trialUnit); err != nil {
		return "", err
	}
	status, err := h.Status()
	if err != nil {
		return "", err
	}
	status.Config.Reverted = ""
	if err = errors.Join(h.store(statusFile, status), h.store(proposalFile, proposal{Text: text, Within: within})); err == nil {
		err = h.systemctl(ctx, "--no-block", "start", trialUnit)
	}
	if err != nil {
		return "", errors.Join(err, os.Remove(h.path(proposalFile)))
	}
	return digest(text), nil
}

// Trying reports whether a config has been proposed, and neither confirmed nor taken back.
func (h *Host) Trying() bool { return h.read(proposalFile) != "" }

// Try applies the proposed config, and returns when the time to confirm it has passed.
func (h *Host) Try(ctx context.Context) error {
	var p proposal
	if err := h.load(proposalFile, &p); err != nil {
		return err
	}
	config, err := h.parse("the config", p.Text)
	if err != nil {
		return err
	}
	starting, cancel := context.WithTimeout(ctx, max(p.Within, 5*time.Minute))
	defer cancel()
	if err := h.applyConfig(starting, config, api.HostConfig{Source: fromAPI, SHA256: digest(p.Text)}, true); err != nil {
		return err
	}
	// Only a confirmation that comes through the new network is worth having.
	h.awaitAddress(starting)
	time.Sleep(h.settle)
	p.Applied = uptime.Now()
	status, err := h.Status()
	if err := errors.Join(err, h.store(proposalFile, p)); err != nil {
		return err
	}
	status.Config.ConfirmBy = time.Now().Add(p.Within).UTC()
	if err := h.store(statusFile, status); err != nil {
		return err
	}
	_ = retry.Sleep(ctx, p.Within)
	return nil
}

// Confirm keeps the config that is being tried. If sha256 is not empty, it must be
// that config's digest. Confirming again does no harm.
//
// connected is the uptime at which the request's connection was accepted. Only a handshake
// shows that the new network carries both ways: on an older connection, a request can
// still reach a host whose answers get nowhere.
func (h *Host) Confirm(ctx context.Context, sha256 string, connected time.Duration) error {
	unlock, err := h.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	var p proposal
	status, err := h.Status()
	if err := errors.Join(err, h.load(proposalFile, &p)); err != nil {
		return err
	}
	switch {
	case p.Text == "" && sha256 != "" && sha256 == status.Config.SHA256:
		return nil
	case p.Text == "" && status.Config.Reverted != "":
		return api.Errorf(api.CodeHostRefused, "the config was taken back: %s", status.Config.Reverted)
	case p.Text == "" || sha256 != "" && sha256 != digest(p.Text):
		return api.Errorf(api.CodeHostRefused, "the host is trying no such config; send it with `kiln host apply-config`")
	case status.Config.ConfirmBy.IsZero():
		return api.Errorf(api.CodeHostBusy, "the config is still being applied; try again in a moment")
	case connected < p.Applied:
		return api.Errorf(api.CodeHostBusy, "this connection is older than the config; confirm it over a new one")
	}
	previous, err := h.saved()
	if text := h.read(hostconfig.BootFile); text != "" {
		previous.Boot = digest(text)
	}
	if err == nil {
		err = h.save(saved{Source: fromAPI, Config: p.Text, Boot: previous.Boot})
	}
	if err != nil {
		return fmt.Errorf("save the config: %w", err)
	}
	status.Config.ConfirmBy = time.Time{}
	return errors.Join(h.store(statusFile, status), os.Remove(h.path(proposalFile)))
}

// Revert ends a trial that was not confirmed.
func (h *Host) Revert(ctx context.Context) error {
	unlock, err := h.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if !h.Trying() {
		return nil
	}
	defer os.Remove(h.path(proposalFile))
	tried, _ := h.Status()
	current, err := h.saved()
	if err != nil {
		return err
	}
	config, err := h.parse("the saved config", current.Config)
	if err != nil {
		return err
	}
	status := api.HostConfig{Source: current.Source, SHA256: digest(current.Config), Warnings: h.warnings(current, config), Reverted: "nobody confirmed it in time"}
	if tried.Config.ConfirmBy.IsZero() {
		status.Reverted = "it could not be applied: " + tried.Config.Fault
	} else if former, err := h.withCertificate(*config); err == nil && tried.Config.Fingerprint != "" && tried.Config.Fingerprint != fingerprint(former.TLS) {
		status.Reverted += "; it served HTTPS with a new certificate, so confirm it with --new-url https://… --new-fingerprint " + tried.Config.Fingerprint
		if former.TLS.Certificate == "" {
			status.Reverted += ", or keep to plain HTTP with `plain_http = true` under [tls]"
		}
	}
	return h.applyConfig(ctx, config, status, false)
}
