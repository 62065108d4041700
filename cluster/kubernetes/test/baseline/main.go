// Command baseline makes the writes of kiln-controller for the claims of one namespace, and never calls
// Kiln. It is the floor that the API server sets.
package main

import (
	"cmp"
	"context"
	"log"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/claim"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

func main() {
	ctrl.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	if err := cmp.Or(agents.AddToScheme(scheme.Scheme), extensions.AddToScheme(scheme.Scheme)); err != nil {
		log.Fatal(err)
	}
	m, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Metrics: metrics.Options{BindAddress: "0"},
		Cache:   cache.Options{DefaultNamespaces: map[string]cache.Config{os.Args[1]: {}}, DefaultTransform: cache.TransformStripManagedFields()},
	})
	if err != nil {
		log.Fatal(err)
	}
	pretend := func(ctx context.Context, r ctrl.Request) (ctrl.Result, error) {
		s := &agents.Sandbox{}
		if m.GetClient().Get(ctx, r.NamespacedName, s) != nil || s.Status.NodeName != "" {
			return ctrl.Result{}, nil
		}
		backend.SetSandboxID(s, string(s.UID[:26]))
		s.Status.NodeName = "absent"
		c := report.Conditions{List: &s.Status.Conditions, Generation: s.Generation}
		c.Set(agents.SandboxConditionPodScheduled, metav1.ConditionTrue, agents.SandboxReasonPodScheduled, "")
		c.Set(agents.SandboxConditionSuspended, metav1.ConditionFalse, agents.SandboxReasonNotSuspended, "")
		c.Set("Started", metav1.ConditionTrue, "CommandStarted", "")
		c.Set(agents.SandboxConditionReady, metav1.ConditionTrue, agents.SandboxReasonDependenciesReady, "")
		return ctrl.Result{}, client.IgnoreNotFound(m.GetClient().Status().Update(ctx, s))
	}
	log.Fatal(cmp.Or(
		claim.Setup(m, report.Events{Recorder: m.GetEventRecorder("baseline")}, nil),
		ctrl.NewControllerManagedBy(m).For(&agents.Sandbox{}).WithOptions(backend.Options(128)).Complete(reconcile.Func(pretend)),
		m.Start(context.Background()),
	))
}
