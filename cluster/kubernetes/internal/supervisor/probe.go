package supervisor

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// probe keeps the state up to date until ctx ends, or returns why the run must end.
func (s *supervisor) probe(ctx context.Context, began time.Time) (unhealthy string) {
	s.update(func(state *State) { state.Started = true })
	if s.Startup != nil && !s.get().Ready {
		s.repeat(ctx, s.Startup, began, func(failure string) bool {
			unhealthy = failure
			return false
		})
		if unhealthy != "" {
			return "the startup probe failed: " + unhealthy
		} else if ctx.Err() != nil {
			return ""
		}
	}
	var both sync.WaitGroup
	defer both.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if s.Readiness == nil {
		s.update(func(state *State) { state.Ready, state.Message = true, "" })
	} else {
		both.Go(func() {
			s.repeat(ctx, s.Readiness, began, func(failure string) bool {
				if failure == "" {
					s.update(func(state *State) { state.Ready, state.Message = true, "" })
				} else {
					s.notReady("the readiness probe failed: " + failure)
				}
				return true
			})
		})
	}
	if s.Liveness != nil {
		s.repeat(ctx, s.Liveness, began, func(failure string) bool {
			if failure != "" {
				unhealthy = "the liveness probe failed: " + failure
			}
			return failure == ""
		})
	} else {
		<-ctx.Done()
	}
	return unhealthy
}

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// repeat tells verdict each time that a threshold is reached, until that returns false. An empty
// failure is a success. The delay counts from the command's start, which for a baked one is long past.
func (s *supervisor) repeat(ctx context.Context, p *corev1.Probe, began time.Time, verdict func(failure string) bool) {
	var successes, failures int32
	delay := seconds(p.InitialDelaySeconds)
	for wait := min(delay, time.Until(began.Add(delay))); backend.Sleep(ctx, wait); wait = seconds(p.PeriodSeconds) {
		failure, err := s.try(ctx, p)
		if errors.Is(err, context.DeadlineExceeded) && s.hasNoExcuse(ctx) {
			failure, err = "the guest does not answer", nil
		}
		if err != nil || ctx.Err() != nil {
			continue // Kiln's trouble says nothing of the command
		}
		if successes, failures = successes+1, failures+1; failure == "" {
			failures = 0
		} else {
			successes = 0
		}
		if (successes == p.SuccessThreshold || failures == p.FailureThreshold) && !verdict(failure) {
			return
		}
	}
}

// hasNoExcuse reports that the sandbox's node answers, and is not holding it up.
func (s *supervisor) hasNoExcuse(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, wayThere)
	defer cancel()
	box, err := s.Kiln.GetSandbox(ctx, s.Sandbox)
	return err == nil && box.State == api.StateRunning && !box.Asleep && box.Pressure == nil && box.Fetching == nil
}

// wayThere is what a probe gets beyond its own timeout, to reach the guest through Kiln.
const wayThere = 20 * time.Second

func (s *supervisor) try(ctx context.Context, p *corev1.Probe) (failure string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, seconds(p.TimeoutSeconds)+wayThere)
	defer cancel()
	if p.Exec != nil {
		result, err := s.Kiln.Exec(ctx, s.Sandbox, api.ExecRequest{Command: p.Exec.Command, TimeoutSeconds: float64(p.TimeoutSeconds)})
		if code := api.CodeOf(err); code == api.CodeProgramNotFound || code == api.CodeProgramNotExecutable {
			return err.Error(), nil
		} else if err != nil || result.Code == 0 {
			return "", err
		}
		return fmt.Sprint("its status was ", result.Code), nil
	}
	var port int
	if p.HTTPGet != nil {
		port = p.HTTPGet.Port.IntValue()
	} else {
		port = p.TCPSocket.Port.IntValue()
	}
	conn, err := s.Kiln.Dial(ctx, s.Sandbox, port)
	if api.CodeOf(err) == api.CodePortClosed {
		return fmt.Sprint("nothing listens on port ", port), nil
	} else if err != nil {
		return "", err
	}
	defer conn.Close()
	if p.HTTPGet == nil {
		return "", nil
	}
	ctx, cancel = context.WithTimeout(ctx, seconds(p.TimeoutSeconds))
	defer cancel()
	return get(ctx, conn, p.HTTPGet), nil
}

func get(ctx context.Context, conn net.Conn, action *corev1.HTTPGetAction) (failure string) {
	url := fmt.Sprintf("%s://localhost:%d/%s", strings.ToLower(string(cmp.Or(action.Scheme, corev1.URISchemeHTTP))), action.Port.IntValue(), strings.TrimPrefix(action.Path, "/"))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err.Error()
	}
	for _, header := range action.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	request.Host = request.Header.Get("Host")
	transport := &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		TLSClientConfig:   &tls.Config{InsecureSkipVerify: true}, // as for a Pod
		DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "it got no answer"
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusBadRequest {
		return fmt.Sprint("its status was ", response.StatusCode)
	}
	return ""
}
