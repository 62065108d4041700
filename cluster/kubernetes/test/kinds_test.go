package test

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	rbac "k8s.io/api/rbac/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testimage"
)

func TestKinds(t *testing.T) {
	long(t)
	w := startWorld(t)
	cases := map[string]func(*space){
		"refusals": refusals, "what a claim adds": additions, "pools": pools, "images": images, "resizing": resizing,
		"volumes": volumes, "secrets": secrets, "network policies": policies, "checkpoints and sleep": checkpoints,
		"jobs": jobs, "restarts and probes": restarts, "a guest that hangs": hangs, "expiry": expiry, "strays": strays,
		"the router's gate": gate, "the router's routes": routes, "upstream's Go client": useFromGo, "gRPC and upgrades": streams, "the guide": guide,
	}
	ran := 0
	t.Run("each", func(t *testing.T) {
		for name, try := range cases {
			t.Run(name, func(t *testing.T) {
				ran++
				t.Parallel()
				s := w.space(t)
				try(s)
				// Deleting a namespace leaves nothing that runs or holds data.
				w.kubectl(t, "delete", "namespace", s.name, "--timeout="+patience.String())
				eventually(t, func() error {
					boxes, _ := s.tenant.ListSandboxes(background, api.ListOptions{Labels: map[string]string{"kilnvm.github.io/parent": ""}})
					left, _ := s.tenant.ListVolumes(background)
					secrets, _ := s.tenant.ListSecrets(background)
					return is(fmt.Sprint(boxes != nil && len(boxes.Sandboxes) > 0, left, secrets, s.kilnPools()), "false [] [] []")
				})
			})
		}
	})
	if ran == len(cases) && !t.Failed() {
		w.wantEveryRightUsed(t)
	}
}

// wantEveryRightUsed holds the chart to the least privilege.
func (w *world) wantEveryRightUsed(t *testing.T) {
	var wide, served rbac.ClusterRole
	var own rbac.Role
	check(t, w.Get(background, client.ObjectKey{Name: "kiln-controller-" + home}, &wide))
	check(t, w.Get(background, client.ObjectKey{Name: "kiln-controller-" + home + "-sandboxes"}, &served))
	check(t, w.Get(background, client.ObjectKey{Namespace: home, Name: "kiln-controller"}, &own))
	calls := w.calls(t)
	calls["update extensions.agents.x-k8s.io/sandboxclaims/finalizers"] = false // asked at the create of what a claim owns
	for _, rule := range slices.Concat(wide.Rules, served.Rules, own.Rules) {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				call := fmt.Sprintf("%s %s/%s", verb, rule.APIGroups[0], resource)
				if _, used := calls[call]; !used {
					t.Errorf("the chart allows %s, which the controller never did", call)
				}
			}
		}
	}
}

func (s *space) kilnPools() (pools []api.Pool) {
	for _, p := range must(s.kiln.ListPools(background))(s.t) {
		if p.Tenant == "k8s-"+s.name {
			pools = append(pools, p)
		}
	}
	return pools
}

// guide runs its manifest and its Python, with this world's image, namespace and addresses.
func guide(s *space) {
	t := s.t
	page := string(must(os.ReadFile(checkout + "/docs/kubernetes.md"))(t))
	here := strings.NewReplacer("python:3.13-slim", s.image, "https://localhost:8080", s.controller.router, `warmpool="python"`, `warmpool="python", namespace="`+s.name+`"`)
	block := func(language string) string {
		return here.Replace(regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(page)[1])
	}
	s.kubectl("apply", "--filename", write(t, t.TempDir()+"/first.yaml", block("yaml")))
	s.awaitPool("python", 2)
	token := s.kubectl("create", "token", "agent")
	program := s.python(token, "-c", block("python"))
	program.Dir, program.Env = s.tls, append(program.Env, "TOKEN="+token)
	equal(t, "what it prints", must(output(program))(t), "42")
}

func refusals(s *space) {
	t := s.t
	s.create("SandboxClaim", "c", `{spec: {warmPoolRef: {name: p}}}`)
	s.await("SandboxClaim", "c", "Ready=False/WarmPoolNotFound")
	s.create("SandboxWarmPool", "p", `{spec: {sandboxTemplateRef: {name: p}}}`)
	s.await("SandboxClaim", "c", "Ready=False/TemplateNotFound")
	s.create("SandboxTemplate", "p", `{spec: {podTemplate: {spec: {hostNetwork: true, containers: [{CONTAINER, lifecycle: {preStop: {sleep: {seconds: 1}}}}]}}}}`)
	contains(t, s.await("SandboxClaim", "c", "Ready=False/InvalidConfiguration"), "spec.podTemplate.spec.hostNetwork", "containers[0].lifecycle.preStop.sleep")
	s.awaitEvent("p", "hostNetwork")

	for i, c := range [][2]string{
		{`env: [{name: A, value: b}]`, "EnvVarsInjectionRejected"},
		{`volumeClaimTemplates: [{metadata: {name: v}, spec: {}}]`, "VolumeClaimTemplatesError"},
		{`additionalPodMetadata: {labels: {app: sandbox-router}}`, "InvalidMetadata"},
		{`additionalPodMetadata: {labels: {evilsandbox.users.io/a: b}}`, "InvalidMetadata"},
		{`additionalPodMetadata: {annotations: {node.kubernetes.io/a: b}}`, "InvalidMetadata"},
	} {
		s.create("SandboxClaim", fmt.Sprint("c", i), `{spec: {warmPoolRef: {name: p}, `+c[0]+`}}`)
		s.await("SandboxClaim", fmt.Sprint("c", i), "Ready=False/"+c[1])
	}

	// A pool that was made an instant before its claim is found, whatever the caches have.
	for i := range 10 {
		name := fmt.Sprint("quick", i)
		s.pool(name, 0, `podTemplate: {spec: {hostPID: true, containers: [{CONTAINER}]}}`)
		s.create("SandboxClaim", name, `{spec: {warmPoolRef: {name: `+name+`}}}`)
		s.await("SandboxClaim", name, "Ready=False/InvalidConfiguration")
		equal(t, "that something was not found", strings.Contains(s.events(name), "NotFound"), false)
	}

	// A claim neither takes over nor deletes a Sandbox that it has not made.
	s.create("Sandbox", "theirs", `{spec: {operatingMode: Suspended, `+plainPod+`}}`)
	s.await("Sandbox", "theirs", "Suspended=True")
	s.create("SandboxClaim", "theirs", `{spec: {warmPoolRef: {name: p}}}`)
	s.await("SandboxClaim", "theirs", "Ready=False/ReconcilerError")
	s.patch("SandboxClaim", "theirs", `{spec: {lifecycle: {shutdownTime: "2020-01-01T00:00:00Z"}}}`)
	s.await("SandboxClaim", "theirs", "Ready=False/ClaimExpired")
	s.delete("SandboxClaim", "theirs")
	equal(t, "the other Sandbox's deletion", s.sandbox("theirs").DeletionTimestamp, nil)
}

func additions(s *space) {
	t := s.t
	const odd = `a "b" 'c' $d ${e} \f` + "\n#g "
	s.pool("p", 0, `envVarsInjectionPolicy: Allowed, podTemplate: {metadata: {labels: {team: a}}, spec: {securityContext: {runAsUser: 1000, runAsGroup: 2000},
		containers: [{CONTAINER, workingDir: "/my work", command: [sh, -c], args: ['printf "%s|" $(FIRST) "$ODD" "$MINE" $PWD >/dev/shm/saw; exec sleep infinity'],
		env: [{name: FIRST, value: one}, {name: ODD, value: `+asJSON(odd+"$(FIRST)")+`}]}]}}`)
	const saw = "until [ -s /dev/shm/saw ]; do sleep 0.1; done; cat /dev/shm/saw"
	warm := s.claim("warm", `warmPoolRef: {name: p}, additionalPodMetadata: {labels: {sandbox.users.io/job: "7"}}`)
	equal(t, "what a baked command saw", s.sh("warm", saw), "one|"+odd+"one||/my|work|")
	equal(t, "the user, who can write the base folder", s.sh("warm", "touch new; id -u; id -g"), "1000\n2000")
	s.claim("cold", `warmPoolRef: {name: p}, env: [{name: MINE, value: two}]`)
	equal(t, "what a claim's own command saw", s.sh("cold", saw), "one|"+odd+"one|two|/my|work|")
	s.create("SandboxClaim", "over", `{spec: {warmPoolRef: {name: p}, env: [{name: FIRST, value: mine}]}}`)
	s.await("SandboxClaim", "over", "Ready=False/EnvVarsInjectionRejected")

	equal(t, "its labels", warm.Labels["team"]+warm.Labels["sandbox.users.io/job"], "a7")
	// Each of these has the controller put its labels back, in a race with the next.
	for i := 100; i >= 0; i-- {
		must(s.tenant.UpdateSandbox(background, warm.ID, api.UpdateRequest{Labels: map[string]string{"billing": "x" + strings.Repeat("y", i)}}))(t)
	}
	eventually(t, func() error { return is(s.box("warm").Labels["team"], "a") })
	equal(t, "that a lost race was taken for a fault", strings.Contains(s.events("warm"), "ReconcilerError"), false)
	s.patch("SandboxClaim", "warm", `{spec: {additionalPodMetadata: {labels: {sandbox.users.io/job: null, sandbox.users.io/step: "2"}}}}`)
	eventually(t, func() error {
		labels := s.box("warm").Labels
		return is([]string{labels["billing"], labels["team"], labels["sandbox.users.io/job"], labels["sandbox.users.io/step"]}, "[x a  2]")
	})
}

func pools(s *space) {
	t := s.t
	s.pool("p", 1, plainPod)
	s.create("SandboxWarmPool", "q", `{spec: {sandboxTemplateRef: {name: p}}}`)
	s.kubectl("scale", "sandboxwarmpool/p", "--replicas=2")
	s.awaitPool("p", 2)
	s.awaitPool("q", 1)
	before := s.kilnPools()
	equal(t, "Kiln's pools", fmt.Sprint(len(before), before[0].Ready), "1 3")
	first := s.claim("first", `warmPoolRef: {name: q}`)

	s.delete("SandboxWarmPool", "p")
	s.patch("SandboxTemplate", "p", `{spec: {podTemplate: {spec: {containers: [{CONTAINER, args: ["1000000"]}]}}}}`)
	eventually(t, func() error {
		after := s.kilnPools()
		return is(len(after) == 1 && after[0].Template != before[0].Template && after[0].Ready == 1, true)
	})
	equal(t, "a later claim's start", s.claim("second", `warmPoolRef: {name: q}`).StartedFrom, api.StartedFromPool)
	equal(t, "its command", s.sh("second", "ps | grep -c 'sleep 100000[0]'"), "1")
	equal(t, "the earlier claim's sandbox", s.ready("first").ID, first.ID)
}

func images(s *space) {
	t := s.t
	pod := func(image, more string) string {
		return fmt.Sprintf(`{spec: {podTemplate: {spec: {%s containers: [{name: main, image: %q, %s}]}}}}`, more, image, small)
	}
	s.create("Sandbox", "absent", pod(s.registry.Host+"/absent:1", ""))
	s.awaitMessage("absent", "absent:1")
	s.awaitEvent("absent", "absent:1")

	// An operator's build would reach this registry, which the node does not list.
	unlisted := testimage.MemoryRegistry(t, nil)
	s.create("Sandbox", "unlisted", pod(busybox(t).Push(t, unlisted, "busybox:1"), ""))
	s.awaitMessage("unlisted", "loopback")

	private := busybox(t).Push(t, s.registry, "private/busybox:1")
	s.create("Sandbox", "anonymous", pod(private, ""))
	s.awaitMessage("anonymous", "private/busybox")
	s.delete("Sandbox", "anonymous")
	s.kubectl("create", "secret", "docker-registry", "login", "--docker-server=http://"+s.registry.Host+"/v2/", "--docker-username=me", "--docker-password=p:w")
	s.create("Sandbox", "private", pod(private, "imagePullSecrets: [{name: login}],"))
	s.ready("private")
	eventually(t, func() error { return is(must(s.tenant.ListKeys(background))(t), "[]") })
}

// guardPrivate has a registry ask for a login to read what is below private/.
func guardPrivate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		if r.URL.Path == "/v2/" || strings.HasPrefix(r.URL.Path, "/v2/private/busybox/manifests/") && r.Method == http.MethodGet && password != "p:w" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func resizing(s *space) {
	t := s.t
	pod := func(memory, more string) string {
		return fmt.Sprintf(`{spec: {podTemplate: {spec: {containers: [{name: main, image: %q, %s resources: {limits: {memory: %s, ephemeral-storage: 256Mi}}}]}}}}`, s.image, more, memory)
	}
	s.create("Sandbox", "a", pod("128Mi", ""))
	id := s.ready("a").ID
	s.patch("Sandbox", "a", pod("256Mi", ""))
	eventually(t, func() error { return is(s.box("a").MemoryBytes, 256<<20) })
	s.patch("Sandbox", "a", pod("256Mi", "env: [{name: A, value: b}],"))
	contains(t, s.await("Sandbox", "a", "SpecApplied=False"), "make a new Sandbox")
	s.patch("Sandbox", "a", pod("256Mi", "tty: true,"))
	contains(t, s.await("Sandbox", "a", "SpecApplied=False"), "containers[0].tty")
	equal(t, "the sandbox", s.ready("a").ID, id)

	s.create("Sandbox", "nowhere", `{spec: {podTemplate: {spec: {nodeSelector: {zone: moon}, containers: [{CONTAINER}]}}}}`)
	s.await("Sandbox", "nowhere", "PodScheduled=False/Unschedulable")
}

func volumes(s *space) {
	t := s.t
	s.create("Sandbox", "a", `{spec: {volumeClaimTemplates: [{metadata: {name: work}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}}],
		podTemplate: {spec: {volumes: [{name: scratch, emptyDir: {sizeLimit: 32Mi}}], containers: [{CONTAINER,
		command: [sh, -c, 'echo start >>/work/log; trap "echo term >>/work/log; exit" TERM; while :; do sleep 0.1; done'],
		volumeMounts: [{name: work, mountPath: /work}, {name: scratch, mountPath: /scratch}]}]}}}}`)
	first := s.ready("a")
	equal(t, "its volumes", len(first.Volumes), 2)
	equal(t, "a volume's size", must(s.tenant.GetVolume(background, first.Volumes[0].Volume))(t).SizeBytes, 64<<20)
	s.sh("a", "until [ -s /work/log ]; do sleep 0.1; done")

	s.patch("Sandbox", "a", `{spec: {shutdownTime: "`+in(3*time.Second)+`"}}`)
	s.await("Sandbox", "a", "PodScheduled=False/SandboxExpired")
	s.awaitBoxes()
	s.patch("Sandbox", "a", `{spec: {shutdownTime: null}}`)
	s.ready("a")
	equal(t, "what the volume has kept", s.sh("a", "until [ $(wc -l </work/log) -gt 2 ]; do sleep 0.1; done; cat /work/log"), "start\nterm\nstart")
	s.delete("Sandbox", "a")
	equal(t, "the volumes that are left", len(must(s.tenant.ListVolumes(background))(t)), 0)
}

func in(d time.Duration) string { return time.Now().Add(d).UTC().Format(time.RFC3339) }

func secrets(s *space) {
	t := s.t
	s.create("ConfigMap", "map", `{data: {A: a, B: b}}`)
	s.create("Secret", "plain", `{stringData: {password: visible}}`)
	s.create("Sandbox", "a", `{spec: {podTemplate: {spec: {containers: [{CONTAINER, envFrom: [{prefix: MAP_, configMapRef: {name: map}}, {secretRef: {name: absent, optional: true}}], env: [
		{name: MAP_B, value: over}, {name: PLAIN, valueFrom: {secretKeyRef: {name: plain, key: password}}}, {name: ME, valueFrom: {fieldRef: {fieldPath: metadata.name}}},
		{name: TOKEN, valueFrom: {secretKeyRef: {name: guarded, key: token}}}, {name: HEADER, value: "Bearer $(TOKEN)"}]}]}}}}`)
	s.awaitMessage("a", `"guarded" not found`)
	s.create("Secret", "guarded", `{metadata: {annotations: {kilnvm.github.io/secret-hosts: "api.example.com, *.example.org"}}, stringData: {token: never-in-a-guest}}`)
	bindings := s.ready("a").Secrets
	stored := func() *api.Secret {
		secret, _ := s.tenant.GetSecret(background, bindings[0].Secret)
		return secret
	}
	equal(t, "the hosts and headers", fmt.Sprint(stored().Hosts, stored().Headers), "[*.example.org api.example.com] [Authorization X-Api-Key]")
	equal(t, "the variables", s.sh("a", `echo $MAP_A $MAP_B $PLAIN $ME $TOKEN $HEADER`), fmt.Sprintf("a over visible a %s Bearer %[1]s", stored().Placeholder))

	version := stored().Version
	s.patch("Secret", "guarded", `{stringData: {token: another-value}}`)
	eventually(t, func() error { return is(stored().Version, version+1) })

	// A slip in the annotation withdraws the value, and does not hand it to the next guest.
	s.patch("Secret", "guarded", `{metadata: {annotations: {kilnvm.github.io/secret-hosts: null, kilnvm.github.io/secret-host: api.example.com}}}`)
	eventually(t, func() error { return is(stored(), "<nil>") })
	s.create("Sandbox", "b", `{spec: {podTemplate: {spec: {containers: [{CONTAINER, envFrom: [{secretRef: {name: guarded}}]}]}}}}`)
	contains(t, s.await("Sandbox", "b", "Ready=False/InvalidConfiguration"), "no hosts")
	s.patch("Secret", "guarded", `{metadata: {annotations: {kilnvm.github.io/secret-hosts: api.example.com}}}`)
	eventually(t, func() error { return is(stored() != nil, true) })
}

func policies(s *space) {
	t := s.t
	s.pool("p", 0, `networkPolicy: {ingress: [{ports: [{port: 8888}]}], egress: [
		{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [8.8.0.0/16, 169.254.0.0/16]}}, {ipBlock: {cidr: "::/0", except: ["fc00::/7"]}}], ports: [{port: 443}]},
		{to: [{ipBlock: {cidr: 8.8.4.4/32}}]}]}, `+plainPod)
	id := s.claim("a", `warmPoolRef: {name: p}`).ID
	// The node only judges these, and dials nothing.
	awaitVerdicts := func(want string) {
		eventually(t, func() error {
			var verdicts []bool
			for _, destination := range []string{"1.1.1.1:443", "1.1.1.1:80", "8.8.8.8:443", "8.8.4.4:443", "udp://8.8.4.4:123"} {
				verdicts = append(verdicts, must(s.tenant.CheckEgress(background, id, destination))(t).Allowed)
			}
			return is(verdicts, want)
		})
	}
	awaitVerdicts("[true false false true true]")
	s.sh("a", "true")
	status, answer := s.route("a", "GET /", "", map[string]string{"X-Sandbox-Port": "80"})
	contains(t, fmt.Sprint(status, answer), "403", "no ingress rule for port 80")

	must(s.tenant.UpdateSandbox(background, id, api.UpdateRequest{Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressOpen}}}))(t)
	awaitVerdicts("[true false false true true]")
	s.patch("SandboxTemplate", "p", `{spec: {networkPolicy: null}}`)
	awaitVerdicts("[true true true true true]")
	// What the controller or Kiln refuses leaves nothing open.
	for _, c := range [][2]string{{`{podSelector: {}}`, "egress[0].to[0]"}, {`{ipBlock: {cidr: 10.1.0.0/16}}`, "private address"}} {
		s.patch("SandboxTemplate", "p", `{spec: {networkPolicy: {egress: [{to: [`+c[0]+`]}]}}}`)
		eventually(t, func() error { return is(strings.Contains(s.await("Sandbox", "a", "SpecApplied=False"), c[1]), true) })
		awaitVerdicts("[false false false false false]")
	}
}

func checkpoints(s *space) {
	t := s.t
	s.pool("p", 0, plainPod)
	parent := s.claim("parent", `warmPoolRef: {name: p}`)
	s.sh("parent", "("+counter+") >/dev/null 2>&1 &")
	count := s.wantCounting("parent", 0)
	s.create("SandboxClaim", "child", `{metadata: {annotations: {kilnvm.github.io/from-checkpoint: parent/warm}}, spec: {warmPoolRef: {name: p}}}`)
	s.await("SandboxClaim", "child", "Ready=False/DependenciesNotReady")
	s.kubectl("annotate", "sandbox/parent", "kilnvm.github.io/checkpoint=warm")
	s.await("Sandbox", "parent", "Checkpointed=True")
	s.await("SandboxClaim", "child", "Ready=True")
	equal(t, "the child's parent", s.box("child").Parent, parent.ID)
	s.wantCounting("child", count)
	equal(t, "its commands", s.sh("child", "ps | grep -c 'slee[p] infinity'"), "1")

	s.claim("sleeper", `warmPoolRef: {name: p}, additionalPodMetadata: {annotations: {kilnvm.github.io/sleep-after: 1s}}`)
	eventually(t, func() error { return is(s.box("sleeper").Asleep, true) })
	s.await("Sandbox", "sleeper", "Ready=True")
	equal(t, "a command that wakes it", s.sh("sleeper", "echo up"), "up")
}
