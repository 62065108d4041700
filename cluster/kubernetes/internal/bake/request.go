package bake

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// A dockerfile takes users' text only as the values of arguments, which nothing parses.
type dockerfile struct{ api.Dockerfile }

func (d *dockerfile) add(instruction string, values ...string) {
	var references []any
	for _, value := range values {
		name := fmt.Sprint("KILN_ARGUMENT_", len(d.Args))
		d.Args[name] = value
		d.Text += "ARG " + name + "\n"
		references = append(references, "${"+name+"}")
	}
	d.Text += fmt.Sprintf(instruction+"\n", references...)
}

func from(image string) *dockerfile {
	d := &dockerfile{api.Dockerfile{Args: map[string]string{}}}
	d.add("FROM %s", image)
	return d
}

func (t *Templates) plain(ctx context.Context, r Recipe) (api.BuildRequest, error) {
	d := from(r.Image)
	if r.User != "" {
		d.add("USER %s", r.User)
	}
	if r.Workdir != "" {
		d.add("WORKDIR %s", r.Workdir)
	}
	logins, err := t.logins(ctx, r)
	return api.BuildRequest{Dockerfile: &d.Dockerfile, Size: r.Size, Logins: logins}, err
}

func started(r Recipe, plain *api.Template) (api.BuildRequest, error) {
	d, env := from(plain.Name), map[string]string{}
	for _, v := range r.Env {
		env[v.Name] = podspec.Expand(v.Value, env)
		d.add(`ENV "%s"="%s"`, v.Name, env[v.Name])
	}
	argv, err := r.Argv(plain.Config, env)
	request := api.BuildRequest{Dockerfile: &d.Dockerfile, Size: r.Size, Egress: r.Egress, Start: asCommand(argv), Ready: readyCommand(r)}
	if p := r.Startup; p != nil {
		request.ReadyTimeoutSeconds = min(max(300, int64(p.InitialDelaySeconds)+int64(p.PeriodSeconds)*int64(p.FailureThreshold)), 86400)
	}
	return request, err
}

// readyCommand says when to take the snapshot. The probes themselves are run on each sandbox.
func readyCommand(r Recipe) string {
	switch p := cmp.Or(r.Readiness, r.Startup); {
	case p == nil:
		return ""
	case p.HTTPGet != nil:
		return api.ReadyOnPort(p.HTTPGet.Port.IntValue())
	case p.TCPSocket != nil:
		return api.ReadyOnPort(p.TCPSocket.Port.IntValue())
	default:
		return asCommand(p.Exec.Command)
	}
}

func asCommand(argv []string) string {
	text, _ := json.Marshal(argv)
	return string(text)
}

// registryHost finds the host in a key of Docker's configuration, which may be a URL.
var registryHost = regexp.MustCompile(`^(?:https?://)?([^/]*)`)

func (t *Templates) logins(ctx context.Context, r Recipe) (map[string]*api.Credentials, error) {
	logins := map[string]*api.Credentials{}
	for _, name := range r.PullSecrets {
		var secret corev1.Secret
		if err := t.secrets.Get(ctx, client.ObjectKey{Namespace: r.Namespace, Name: name}, &secret); err != nil {
			return nil, report.Waiting("imagePullSecrets: %v", err)
		}
		var config struct {
			Auths map[string]struct{ Username, Password, Auth, IdentityToken string }
		}
		if json.Unmarshal(secret.Data[corev1.DockerConfigJsonKey], &config) != nil {
			return nil, report.Waiting("imagePullSecrets: %s has no %s; make it with `kubectl create secret docker-registry`", name, corev1.DockerConfigJsonKey)
		}
		for address, a := range config.Auths {
			if pair, _ := base64.StdEncoding.DecodeString(a.Auth); len(pair) > 0 {
				a.Username, a.Password, _ = strings.Cut(string(pair), ":")
			}
			host := registryHost.FindStringSubmatch(address)[1]
			if host == "index.docker.io" { // as kubectl names Docker Hub
				host = "docker.io"
			}
			logins[host] = cmp.Or(logins[host], &api.Credentials{Username: a.Username, Password: a.Password, IdentityToken: a.IdentityToken})
		}
	}
	return logins, nil
}
