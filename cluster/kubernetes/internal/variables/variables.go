// Package variables works out a container's variables, and keeps Kiln's secrets equal to the
// Secrets that name their hosts. A sandbox gets only a placeholder for those.
package variables

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// A Resolver reads Secrets and ConfigMaps when they are wanted, and caches none.
type Resolver struct {
	Backend *backend.Backend
	Live    client.Reader
}

// Variables are those of one sandbox.
type Variables struct {
	// Env has placeholders too.
	Env   map[string]string
	bound map[string]string
}

// Bindings lists the secrets that the placeholders stand for.
func (v Variables) Bindings() (bindings []api.SecretBinding) {
	for _, name := range slices.Sorted(maps.Keys(v.bound)) {
		bindings = append(bindings, api.SecretBinding{Env: name, Secret: v.bound[name]})
	}
	return bindings
}

func (v Variables) set(name, value string) {
	v.Env[name] = value
	delete(v.bound, name)
}

// A source is a Secret or a ConfigMap. It is empty if that is optional and absent.
type source struct {
	data map[string]string
	// guarded is the Secret, if its values must stay outside the sandbox.
	guarded *corev1.Secret
}

// Resolve follows Kubernetes's order: envFrom, and then env, with the later over the earlier.
func (r Resolver) Resolve(ctx context.Context, sandbox podspec.Named, w *podspec.Workload) (Variables, error) {
	v := Variables{map[string]string{}, map[string]string{}}
	// add gives the variable of a name one key, or with no key each key after that name.
	add := func(name string, from client.Object, ref corev1.LocalObjectReference, key *string, optional *bool) error {
		s, err := r.read(ctx, client.ObjectKey{Namespace: sandbox.GetNamespace(), Name: ref.Name}, from)
		if errors.IsNotFound(err) && !ptr.Deref(optional, false) {
			return report.Waiting("the container's variables: %v", err)
		} else if client.IgnoreNotFound(err) != nil {
			return err
		}
		if key != nil {
			if _, has := s.data[*key]; has {
				return r.put(ctx, v, name, s, *key)
			} else if !ptr.Deref(optional, false) {
				return report.Waiting("the variable %s: %s has no key %s", name, ref.Name, *key)
			}
			return nil
		}
		for key := range s.data {
			if err := r.put(ctx, v, name+key, s, key); err != nil {
				return err
			}
		}
		return nil
	}
	var err error
	for _, from := range w.EnvFrom {
		if ref := from.ConfigMapRef; ref != nil && err == nil {
			err = add(from.Prefix, &corev1.ConfigMap{}, ref.LocalObjectReference, nil, ref.Optional)
		}
		if ref := from.SecretRef; ref != nil && err == nil {
			err = add(from.Prefix, &corev1.Secret{}, ref.LocalObjectReference, nil, ref.Optional)
		}
	}
	for _, e := range w.Env {
		switch from := ptr.Deref(e.ValueFrom, corev1.EnvVarSource{}); {
		case err != nil:
		case from.SecretKeyRef != nil:
			err = add(e.Name, &corev1.Secret{}, from.SecretKeyRef.LocalObjectReference, &from.SecretKeyRef.Key, from.SecretKeyRef.Optional)
		case from.ConfigMapKeyRef != nil:
			err = add(e.Name, &corev1.ConfigMap{}, from.ConfigMapKeyRef.LocalObjectReference, &from.ConfigMapKeyRef.Key, from.ConfigMapKeyRef.Optional)
		case from.FieldRef != nil && podspec.PodFields[from.FieldRef.FieldPath] != nil:
			v.set(e.Name, podspec.PodFields[from.FieldRef.FieldPath](sandbox))
		default:
			v.set(e.Name, podspec.Expand(e.Value, v.Env))
		}
	}
	return v, err
}

func (r Resolver) read(ctx context.Context, name client.ObjectKey, into client.Object) (s source, err error) {
	if err := r.Live.Get(ctx, name, into); err != nil {
		return s, err
	}
	secret, isSecret := into.(*corev1.Secret)
	if !isSecret {
		return source{data: into.(*corev1.ConfigMap).Data}, nil
	}
	s.data = map[string]string{}
	for key, value := range secret.Data {
		s.data[key] = string(value)
	}
	if isGuarded(secret) {
		s.guarded = secret
	}
	return s, nil
}

func (r Resolver) put(ctx context.Context, v Variables, name string, s source, key string) error {
	if s.guarded == nil {
		v.set(name, s.data[key])
		return nil
	}
	stored, err := store(ctx, r.Backend, s.guarded, key)
	if err == nil {
		v.Env[name], v.bound[name] = stored.Placeholder, stored.Name
	}
	return err
}
