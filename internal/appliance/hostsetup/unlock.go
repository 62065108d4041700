package hostsetup

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

// reachFile says how a host is reached while its data disk, and so its saved config, is locked.
// It has no secret.
const (
	reachFile   = "/efi/kiln/reach.json"
	reachFormat = 1
)

type reach struct {
	Format   int                 `json:"format"`
	Networks hostconfig.Networks `json:"networks"`
	Port     uint16              `json:"port"`
}

func reachOf(config *hostconfig.Config) reach {
	return reach{Format: reachFormat, Networks: config.Networks, Port: config.OperatorPort()}
}

// noteReach is for a config that the host has saved.
func (h *Host) noteReach(config *hostconfig.Config) error {
	if _, encrypted := hostdisk.EncryptedVolume(h.Root); !encrypted {
		return nil
	}
	content, err := json.Marshal(reachOf(config))
	if err == nil {
		_, err = h.sync(map[string]string{reachFile: string(content)}, reachFile)
	}
	return err
}

// A lockedVolume is a hostdisk.Volume.
type lockedVolume interface {
	SealedKey(context.Context) (string, error)
	Recover(ctx context.Context, key string) (unlocked bool, err error)
}

// awaitUnlock serves HTTPS whatever the config says. The host's own key is on the locked disk,
// so unless the config has a certificate, the host makes a key for the occasion.
func (h *Host) awaitUnlock(ctx context.Context, config *hostconfig.Config, volume lockedVolume) error {
	var r reach
	if err := h.load(reachFile, &r); err != nil || r.Format != reachFormat {
		r = reachOf(config)
	}
	files, err := config.TLS, h.setUpNetwork(ctx, r.Networks)
	if err == nil && files.Certificate == "" {
		files, err = h.certificateOf(lockedKeyFile)
	}
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair([]byte(files.Certificate), []byte(files.Key))
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", fmt.Sprint(":", r.Port))
	if err != nil {
		return err
	}
	defer listener.Close()
	status := Status{Hostname: h.hostname(config), LockedPort: r.Port, Config: api.HostConfig{Fingerprint: fingerprint(files)}}
	if err := h.store(statusFile, status); err != nil {
		return err
	}
	return serveLocked(ctx, tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{pair}}), volume)
}

// serveLocked returns once the volume is unlocked. It asks for no operator's key, whose hash may
// be on the locked disk too: only an operator can open the sealed key.
func serveLocked(ctx context.Context, listener net.Listener, volume lockedVolume) error {
	sealed, err := volume.SealedKey(ctx)
	if err != nil {
		return err
	}
	answer := func(w http.ResponseWriter, status int, body any) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(body)
	}
	refuse := func(w http.ResponseWriter, problem *api.Error) { answer(w, problem.Status, problem) }
	var trying sync.Mutex
	unlocked, done := context.WithCancel(ctx)
	defer done()

	routes := http.NewServeMux()
	routes.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		refuse(w, api.Errorf(api.CodeHostLocked, "the host's data disk is locked; run `kiln host unlock`"))
	})
	routes.HandleFunc("GET /v1/host/lock", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, http.StatusOK, api.HostLock{SealedKey: sealed})
	})
	routes.HandleFunc("POST /v1/host/unlock", func(w http.ResponseWriter, r *http.Request) {
		var request api.UnlockRequest
		_ = json.NewDecoder(http.MaxBytesReader(w, r.Body, 4096)).Decode(&request) // or else the key is wrong
		trying.Lock()
		defer trying.Unlock()
		ok, err := volume.Recover(unlocked, request.Key)
		if !ok {
			refuse(w, api.Errorf(api.CodeHostRefused, "%v", err))
			return
		}
		var result api.UnlockResult
		if err != nil {
			result.Warnings = []string{fmt.Sprintf("the disk is unlocked, and may need the same at the next boot, since it could not be sealed again: %v", err)}
		}
		answer(w, http.StatusOK, result)
		done()
	})
	server := &http.Server{Handler: routes, ReadTimeout: 30 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-unlocked.Done():
	}
	answering, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_ = server.Shutdown(answering)
	return ctx.Err()
}
