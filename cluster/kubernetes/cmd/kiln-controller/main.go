// Command kiln-controller serves Kubernetes's Agent Sandbox API on Kiln. docs/kubernetes.md is its guide.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	builtin "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/bake"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/claim"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/machine"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/pool"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/router"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sandbox"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sweep"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/variables"
)

var (
	home          = flag.String("home", "agent-sandbox-system", "the namespace of the controller, its lease and its router")
	namespaces    = flag.String("namespaces", "", "serve only these namespaces, between commas (default all)")
	tenantPrefix  = flag.String("tenant-prefix", "k8s-", "a namespace's tenant is its name after this")
	labelDomains  = flag.String("label-domains", "sandbox.users.io", "the domains, between commas, of the labels that a claim may add")
	lease         = flag.Duration("lease", 15*time.Second, "how long the others wait for a leader that has died")
	guardTemplate = flag.String("guard-template", "", "drain Kiln's nodes with their machines, behind Pods of this PodTemplate")
	routerListen  = flag.String("router-listen", ":8080", "serve the router at this address")
	routerTLS     = flag.String("router-tls", "", "the folder with the router's tls.crt and tls.key")
	routerPlain   = flag.Bool("router-plain-http", false, "serve the router with no TLS, so that tokens cross the network in the clear")
	metricsListen = flag.String("metrics-listen", ":8081", "serve /metrics at this address")
	healthListen  = flag.String("health-listen", ":8082", "serve /healthz and /readyz at this address")
)

func main() {
	flag.Parse()
	logger := logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	if err := run(signals.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "kiln-controller:", err)
		os.Exit(1)
	}
}

func list(text string) []string { return strings.Fields(strings.ReplaceAll(text, ",", " ")) }

func run(ctx context.Context) error {
	b, err := connect()
	if err != nil {
		return err
	}
	m, err := newManager(b.Namespaces)
	if err != nil {
		return err
	}
	// No other cluster has this UID, nor has a restored copy of this one.
	var system corev1.Namespace
	if err := m.GetAPIReader().Get(ctx, client.ObjectKey{Name: "kube-system"}, &system); err != nil {
		return err
	}
	b.Cluster, _, _ = strings.Cut(string(system.UID), "-")

	// Every replica routes, so these are cached on one that does not lead too.
	for _, kind := range []client.Object{&agents.Sandbox{}, &extensions.SandboxTemplate{}} {
		if _, err := m.GetCache().GetInformer(ctx, kind); err != nil {
			return fmt.Errorf("%w; install the CRDs of Agent Sandbox", err)
		}
	}
	events := report.Events{Recorder: m.GetEventRecorder("kiln-controller")}
	parts := sandbox.Parts{Backend: b, Templates: bake.New(ctx, b, m.GetAPIReader()), Variables: variables.Resolver{Backend: b, Live: m.GetAPIReader()}, Events: events}
	err = errors.Join(
		sandbox.Setup(ctx, m, parts), claim.Setup(m, events, list(*labelDomains)), pool.Setup(m, parts),
		variables.Setup(m, parts.Variables, events), sweep.Setup(m, parts),
		serve(m, router.New(b, m.GetClient(), m.GetAPIReader())),
		m.AddHealthzCheck("ping", healthz.Ping),
	)
	if *guardTemplate != "" {
		err = errors.Join(err, machine.Setup(ctx, m, b, events, *guardTemplate))
	}
	if err != nil {
		return err
	}
	return m.Start(ctx)
}

func newManager(namespaces []string) (manager.Manager, error) {
	cluster, err := config.GetConfig()
	scheme := runtime.NewScheme()
	if err := cmp.Or(err, builtin.AddToScheme(scheme), agents.AddToScheme(scheme), extensions.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	caching := cache.Options{
		DefaultTransform: cache.TransformStripManagedFields(),
		ByObject:         map[client.Object]cache.ByObject{&corev1.Secret{}: {Transform: variables.Strip}},
	}
	if len(namespaces) > 0 {
		caching.DefaultNamespaces = map[string]cache.Config{}
	}
	for _, namespace := range namespaces {
		caching.DefaultNamespaces[namespace] = cache.Config{}
	}
	return manager.New(cluster, manager.Options{
		Scheme: scheme, Cache: caching, Metrics: metrics.Options{BindAddress: *metricsListen}, HealthProbeBindAddress: *healthListen,
		LeaderElection: true, LeaderElectionID: "kiln-controller", LeaderElectionNamespace: *home, LeaderElectionReleaseOnCancel: true,
		LeaseDuration: lease, RenewDeadline: new(*lease * 2 / 3), RetryPeriod: new(*lease / 8),
	})
}
