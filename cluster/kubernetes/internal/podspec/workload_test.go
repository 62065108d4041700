package podspec

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/randfill"
	"sigs.k8s.io/yaml"

	"github.com/kilnvm/kiln/api"
)

func blueprint(t *testing.T, outer, pod, container string) *agents.SandboxBlueprint {
	t.Helper()
	b := &agents.SandboxBlueprint{}
	text := fmt.Sprintf("{podTemplate: {spec: {containers: [{name: a, image: b, %s}], %s}}, %s}", container, pod, outer)
	if err := yaml.UnmarshalStrict([]byte(text), b); err != nil {
		t.Fatal(err)
	}
	return b
}

// Each field of these types, also one that Kubernetes has yet to add, must change the result.
func TestNoFieldIsIgnored(t *testing.T) {
	// A port only gives a name to probes, and the rest is the same for any one container.
	idle := []string{"Container.Name", "PersistentVolumeClaimSpec.AccessModes", "PodSpec.Containers"}
	pod := func(b *agents.SandboxBlueprint) *corev1.PodSpec { return &b.PodTemplate.Spec }
	for _, part := range []func(*agents.SandboxBlueprint) any{
		func(b *agents.SandboxBlueprint) any { return pod(b) },
		func(b *agents.SandboxBlueprint) any { return pod(b).SecurityContext },
		func(b *agents.SandboxBlueprint) any { return pod(b).Volumes[0].EmptyDir },
		func(b *agents.SandboxBlueprint) any { return &pod(b).Containers[0] },
		func(b *agents.SandboxBlueprint) any { return pod(b).Containers[0].SecurityContext },
		func(b *agents.SandboxBlueprint) any { return &pod(b).Containers[0].Resources },
		func(b *agents.SandboxBlueprint) any { return &pod(b).Containers[0].VolumeMounts[0] },
		func(b *agents.SandboxBlueprint) any { return &b.VolumeClaimTemplates[0].Spec },
	} {
		plain := func() *agents.SandboxBlueprint {
			return blueprint(t, "volumeClaimTemplates: [{metadata: {name: c}, spec: {}}]", "securityContext: {}, volumes: [{name: e, emptyDir: {}}]",
				"securityContext: {}, volumeMounts: [{name: e, mountPath: /e}, {name: c, mountPath: /c}]")
		}
		usual, err := Read(plain(), nil)
		if err != nil {
			t.Fatal(err)
		}
		kind := reflect.TypeOf(part(plain())).Elem()
		for i := range kind.NumField() {
			noticed := slices.Contains(idle, kind.Name()+"."+kind.Field(i).Name)
			for seed := range int64(8) { // so that a flag has both values
				b := plain()
				randfill.NewWithSeed(seed).NilChance(0).NumElements(1, 1).Fill(reflect.ValueOf(part(b)).Elem().Field(i).Addr().Interface())
				if kind.Field(i).Name == "SizeLimit" {
					pod(b).Volumes[0].EmptyDir.SizeLimit.Set(1 << 30)
				}
				w, err := Read(b, nil)
				noticed = noticed || err != nil || !reflect.DeepEqual(w, usual)
			}
			if !noticed {
				t.Errorf("%s.%s is ignored", kind.Name(), kind.Field(i).Name)
			}
		}
	}
}

func TestRefusalsNameTheField(t *testing.T) {
	for _, c := range []struct{ outer, pod, container, want string }{
		{outer: "service: true", want: "spec.service"},
		{outer: "volumeClaimTemplates: [{metadata: {name: c}, spec: {storageClassName: fast}}]", want: "volumeClaimTemplates[0].spec.storageClassName"},
		{pod: "initContainers: [{name: i}]", want: "spec.initContainers"},
		{pod: "runtimeClassName: gvisor", want: "spec.runtimeClassName"},
		{pod: "automountServiceAccountToken: true", want: "automountServiceAccountToken"},
		{pod: "securityContext: {runAsNonRoot: true}", want: "runAsNonRoot"},
		{pod: "securityContext: {runAsUser: 1, runAsGroup: 2, fsGroup: 3}", want: "spec.securityContext.fsGroup"},
		{pod: "volumes: [{name: v, hostPath: {path: /}}]", want: "volumes[0]"},
		{pod: "volumes: [{name: v, emptyDir: {medium: Memory}}]", want: "emptyDir.medium"},
		{container: "securityContext: {allowPrivilegeEscalation: false}", want: "containers[0].securityContext.allowPrivilegeEscalation"},
		{container: "resources: {limits: {nvidia.com/gpu: 1}}", want: "resources.limits.nvidia.com/gpu"},
		{container: "resources: {limits: {memory: 1e30}}", want: "limits.memory"},
		{container: "imagePullPolicy: Always", want: "imagePullPolicy"},
		{container: "ports: [{containerPort: 1, hostPort: 1}]", want: "ports[0]"},
		{container: "readinessProbe: {grpc: {port: 1}}", want: "readinessProbe"},
		{container: "livenessProbe: {httpGet: {port: 1, host: example.com}}", want: "livenessProbe"},
		{container: "startupProbe: {tcpSocket: {port: unnamed}}", want: "startupProbe"},
		{container: "env: [{name: A, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]", want: "env[0].valueFrom.fieldRef"},
		{container: "env: [{name: A, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}]", want: "resourceFieldRef"},
		{container: "volumeMounts: [{name: absent, mountPath: /a}]", want: "volumeMounts[0]"},
	} {
		if _, err := Read(blueprint(t, c.outer, c.pod, c.container), nil); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v gives %v", c, err)
		}
	}
	for key, value := range map[string]string{"sleep-after": "10", "from-checkpoint": "/a", "slep-after": "1s"} {
		if _, err := Read(blueprint(t, "", "", ""), map[string]string{Prefix + key: value}); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("%s: %s gives %v", key, value, err)
		}
	}
	if _, err := Read(&agents.SandboxBlueprint{}, nil); err == nil || !strings.Contains(err.Error(), "exactly one container") {
		t.Errorf("an empty spec gives %v", err)
	}
}

func TestSizes(t *testing.T) {
	for resources, want := range map[string]api.Size{
		"{}": {CPUs: 1, MemoryBytes: 512 << 20, DiskBytes: 8 << 30},
		"{requests: {cpu: 250m, memory: 64Mi, ephemeral-storage: 20Gi}}":                {CPUs: 1, MemoryBytes: 512 << 20, DiskBytes: 20 << 30},
		"{requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 2100m, memory: 2G}}":           {CPUs: 3, MemoryBytes: 1908 << 20, DiskBytes: 8 << 30},
		"{limits: {cpu: 0, memory: 16Mi, ephemeral-storage: 1}, requests: {memory: 1}}": {CPUs: 1, MemoryBytes: 128 << 20, DiskBytes: 64 << 20},
	} {
		if w, err := Read(blueprint(t, "", "", "resources: "+resources), nil); err != nil || w.Size != want {
			t.Errorf("%s gives %+v, %v", resources, w.Size, err)
		}
	}
}

func TestTheCommandIsAsInKubernetes(t *testing.T) {
	image := &api.ImageConfig{Entrypoint: []string{"entry", "$(A)"}, Cmd: []string{"cmd"}}
	for container, want := range map[string]string{
		"":                        "[entry $(A) cmd]",
		"args: [x]":               "[entry $(A) x]",
		"command: [c]":            "[c]",
		"command: [c], args: [x]": "[c x]",
		`command: ["$(A)", "$$(A)", "$$$(A)", "$(B)", "$A", "$(A", "$()"]`: "[$(A)1 $(A) $$(A)1 $(B) $A $(A $()]",
	} {
		w, _ := Read(blueprint(t, "", "", container), nil)
		if argv, err := w.Argv(image, map[string]string{"A": "$(A)1"}); fmt.Sprint(argv) != want {
			t.Errorf("%s gives %v, %v", container, argv, err)
		}
	}
}
