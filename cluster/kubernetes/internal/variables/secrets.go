package variables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

const (
	hostsAnnotation   = podspec.Prefix + "secret-hosts"
	headersAnnotation = podspec.Prefix + "secret-headers"
	versionLabel      = podspec.Prefix + "version"
)

// isGuarded goes by any annotation of Kiln's, so that a slip of the pen puts no value in a guest.
func isGuarded(secret client.Object) bool {
	for key := range secret.GetAnnotations() {
		if strings.HasPrefix(key, podspec.Prefix) {
			return true
		}
	}
	return false
}

// store gives Kiln one key of a Secret, unless it has that version.
func store(ctx context.Context, b *backend.Backend, secret *corev1.Secret, key string) (*api.Secret, error) {
	list := func(annotation string) []string {
		return strings.Fields(strings.ReplaceAll(secret.Annotations[annotation], ",", " "))
	}
	if len(list(hostsAnnotation)) == 0 {
		return nil, report.Invalid("the Secret %s has an annotation of Kiln's, but no hosts in %s", secret.Name, hostsAnnotation)
	}
	kiln, name := b.For(secret.Namespace), b.Name(secret.Name, key)
	stored, err := kiln.GetSecret(ctx, name)
	if api.CodeOf(err) == api.CodeSecretNotFound || err == nil && stored.Labels[versionLabel] != secret.ResourceVersion {
		stored, err = kiln.SetSecret(ctx, name, api.SecretRequest{
			Value: string(secret.Data[key]), Hosts: list(hostsAnnotation), Headers: list(headersAnnotation),
			Labels: map[string]string{backend.NameLabel: secret.Name + "/" + key, versionLabel: secret.ResourceVersion},
		})
	}
	if err != nil {
		return nil, fmt.Errorf("the key %s of the Secret %s: %w", key, secret.Name, err)
	}
	return stored, nil
}

// Strip is the cache's transform for Secrets. It has only their metadata, but kubectl copies the
// values into an annotation.
func Strip(object any) (any, error) {
	if secret, ok := object.(client.Object); ok {
		maps.DeleteFunc(secret.GetAnnotations(), func(key, _ string) bool { return !strings.HasPrefix(key, podspec.Prefix) })
		secret.SetManagedFields(nil)
	}
	return object, nil
}

// secrets passes changes on, so that they reach sandboxes that already run.
type secrets struct {
	Resolver
	cache  client.Reader
	events report.Events
}

// Setup adds the controller of Secrets.
func Setup(m manager.Manager, r Resolver, events report.Events) error {
	guarded := predicate.NewPredicateFuncs(isGuarded)
	guarded.UpdateFunc = func(e event.UpdateEvent) bool { return isGuarded(e.ObjectOld) || isGuarded(e.ObjectNew) }
	return builder.ControllerManagedBy(m).Named("secrets").WithOptions(backend.Options(4)).
		WatchesMetadata(&corev1.Secret{}, backend.ToWhole, builder.WithPredicates(guarded)).
		WatchesRawSource(r.Backend.EachTenant(backend.AddWhole)).
		Complete(&secrets{r, m.GetCache(), events})
}

func (s *secrets) Reconcile(ctx context.Context, r reconcile.Request) (result reconcile.Result, _ error) {
	kiln := s.Backend.For(r.Namespace)
	stored, err := kiln.ListSecrets(ctx)
	if err != nil {
		return result, backend.Ignore(err, api.CodeTenantNotFound)
	}
	var all metav1.PartialObjectMetadataList
	all.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("SecretList"))
	if err := s.cache.List(ctx, &all, client.InNamespace(r.Namespace)); err != nil {
		return result, err
	}
	var failures []error
	wanted := map[string]bool{}
	for _, item := range all.Items {
		if !isGuarded(&item) {
			continue
		}
		var secret corev1.Secret
		if err := s.Live.Get(ctx, client.ObjectKeyFromObject(&item), &secret); err != nil {
			return result, err
		}
		for key := range secret.Data {
			// If the new version is refused, the old one must not go on to hosts that were taken away.
			_, err := store(ctx, s.Backend, &secret, key)
			refused := err != nil && api.RetryOf(err) == api.RetryNever
			if wanted[s.Backend.Name(secret.Name, key)] = !refused; refused {
				s.events.Warn(&secret, report.Reason(err), err.Error())
			} else {
				failures = append(failures, err)
			}
		}
	}
	for _, secret := range stored {
		if s.Backend.Named(secret.Name) && !wanted[secret.Name] {
			failures = append(failures, backend.Ignore(kiln.DeleteSecret(ctx, secret.Name), api.CodeSecretNotFound))
		}
	}
	return result, errors.Join(failures...)
}
