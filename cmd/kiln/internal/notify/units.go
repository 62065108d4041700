package notify

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/activation"

	"github.com/kilnvm/kiln/internal/cgroup"
)

// Sockets returns the sockets that systemd has passed to this process.
func Sockets() ([]net.Listener, error) {
	var sockets []net.Listener
	for _, f := range activation.Files(true) {
		socket, err := net.FileListener(f)
		f.Close()
		if _, tcp := socket.(*net.TCPListener); err != nil || !tcp {
			return nil, fmt.Errorf("%s passed a socket that is not a TCP listener; give it only ListenStream= lines with ports", f.Name())
		}
		sockets = append(sockets, socket)
	}
	return sockets, nil
}

// EndsVMs reports whether systemd is waiting for the node to stop so that it can
// end the VMs, as it is when the host shuts down.
func (s *Systemd) EndsVMs() bool {
	if s.socket == "" {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	jobs, err := exec.CommandContext(ctx, "systemctl", "list-jobs", "--no-legend", "--full", cgroup.Unit).Output()
	if err != nil {
		// A needless pause costs a moment, and a missed one costs every process.
		s.log.Warn("cannot ask systemd whether the host is stopping; taking it that it is", "error", err)
		return true
	}
	for line := range strings.Lines(string(jobs)) {
		// The columns are the job, its unit, its type and its state.
		if job := strings.Fields(line); len(job) > 2 && (job[2] == "stop" || strings.HasSuffix(job[2], "restart")) {
			return true
		}
	}
	return false
}
