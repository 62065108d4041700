package test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func job(policy, script string) string {
	return fmt.Sprintf(`podTemplate: {spec: {restartPolicy: %s, containers: [{CONTAINER, command: [sh, -c, '%s']}]}}`, policy, script)
}

func jobs(s *space) {
	t := s.t
	s.pool("p", 0, job("OnFailure", `echo >>/runs; [ $(wc -l </runs) = 2 ]`))
	s.create("SandboxClaim", "twice", `{spec: {warmPoolRef: {name: p}}}`)
	s.await("SandboxClaim", "twice", "Finished=True/PodSucceeded")
	s.await("SandboxClaim", "twice", "Ready=False/PodSucceeded")
	s.awaitEvent("twice", "BackOff: the command exited with status 1")
	eventually(t, func() error { return is(s.box("twice").State, api.StatePaused) })
	s.patch("SandboxClaim", "twice", `{spec: {lifecycle: {ttlSecondsAfterFinished: 1, shutdownPolicy: Delete}}}`)
	s.awaitGone("SandboxClaim", "twice")
	s.awaitBoxes()

	s.create("Sandbox", "fails", `{spec: {`+job("Never", "exit 7")+`}}`)
	contains(t, s.await("Sandbox", "fails", "Finished=True/PodFailed"), "status 7")
	s.create("Sandbox", "missing", `{spec: {podTemplate: {spec: {restartPolicy: Never, containers: [{CONTAINER, command: [absent]}]}}}}`)
	contains(t, s.await("Sandbox", "missing", "Finished=True/PodFailed"), "absent")

	s.create("Sandbox", "again", `{spec: {failedPodPolicy: Recreate, `+job("Never", "until [ -e /fail ]; do sleep 0.2; done; exit 1")+`}}`)
	first := s.ready("again").ID
	must(s.tenant.StartProcess(background, first, api.ExecRequest{Shell: "touch /fail"}))(t)
	eventually(t, func() error { return is(idOf(s.sandbox("again")) == first, false) })
	s.awaitBoxes(s.ready("again").ID, s.box("fails").ID, s.box("missing").ID)
}

func restarts(s *space) {
	t := s.t
	s.pool("p", 0, `podTemplate: {spec: {containers: [{CONTAINER, ports: [{name: web, containerPort: 80}],
		command: [sh, -c, 'mkdir -p /www; touch /www/ready /www/alive; echo >>/runs; sleep 3; exec httpd -f -h /www'],
		startupProbe: {tcpSocket: {port: web}, periodSeconds: 1, failureThreshold: 200},
		readinessProbe: {httpGet: {path: /ready, port: web}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1},
		livenessProbe: {exec: {command: [test, -e, /www/alive]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 2}}]}}`)
	id := s.claim("a", `warmPoolRef: {name: p}`).ID
	awaitRuns := func(want string) {
		eventually(t, func() error { return is(s.sh("a", "wc -l </runs"), want) })
		equal(t, "the sandbox", s.ready("a").ID, id)
	}
	awaitRuns("1")
	s.sh("a", "rm /www/ready")
	s.awaitMessage("a", "the readiness probe failed: its status was 404")
	s.sh("a", "touch /www/ready; rm /www/alive")
	s.awaitEvent("a", "Unhealthy: the liveness probe failed")
	awaitRuns("2")

	// A VM that dies boots from its disk.
	must(s.tenant.StartProcess(background, id, api.ExecRequest{Shell: "sync; sleep 1; reboot -f"}))(t)
	s.awaitEvent("a", "Restarting: its VM has failed")
	eventually(t, func() error { return is(s.box("a").StartedFrom, api.StartedFromBoot) })
	s.ready("a")
	awaitRuns("3")

	// An image's own command that ends at once leaves its sandbox of use.
	s.create("Sandbox", "shell", `{spec: {`+job("Always", "true")+`}}`)
	s.awaitEvent("shell", "BackOff")
	s.ready("shell")
}

func hangs(s *space) {
	s.create("Sandbox", "a", `{spec: {podTemplate: {spec: {terminationGracePeriodSeconds: 1, containers: [{CONTAINER,
		readinessProbe: {exec: {command: ["true"]}, periodSeconds: 1, timeoutSeconds: 10, failureThreshold: 1}}]}}}}`)
	must(s.tenant.StartProcess(background, s.ready("a").ID, api.ExecRequest{Shell: "sleep 1; halt -f"}))(s.t)
	s.awaitMessage("a", "the guest does not answer")
}

func expiry(s *space) {
	s.pool("p", 0, job("Always", `trap "" TERM; while :; do sleep 1; done`)+`, failedPodPolicy: Retain`)
	s.patch("SandboxTemplate", "p", `{spec: {podTemplate: {spec: {terminationGracePeriodSeconds: 2}}}}`)
	for _, name := range []string{"retain", "delete", "foreground"} {
		s.claim(name, `warmPoolRef: {name: p}`)
	}
	s.create("Sandbox", "bare", `{spec: {shutdownPolicy: Delete, `+plainPod+`}}`)
	s.ready("bare")
	soon := `shutdownTime: "` + in(2*time.Second) + `"`
	s.patch("SandboxClaim", "retain", `{spec: {lifecycle: {`+soon+`}}}`)
	s.patch("SandboxClaim", "delete", `{spec: {lifecycle: {shutdownPolicy: Delete, `+soon+`}}}`)
	s.patch("SandboxClaim", "foreground", `{spec: {lifecycle: {shutdownPolicy: DeleteForeground, `+soon+`}}}`)
	s.patch("Sandbox", "bare", `{spec: {`+soon+`}}`)
	s.awaitGone("SandboxClaim", "delete")
	s.awaitGone("SandboxClaim", "foreground")
	s.awaitGone("Sandbox", "bare")
	s.awaitGone("Sandbox", "retain")
	s.await("SandboxClaim", "retain", "Ready=False/ClaimExpired")
	s.awaitBoxes()
}

func strays(s *space) {
	t := s.t
	s.create("Sandbox", "a", `{spec: {`+plainPod+`}}`)
	lost := s.ready("a")
	check(t, s.tenant.DeleteSandbox(background, lost.ID))
	s.awaitEvent("a", "SandboxLost")
	eventually(t, func() error { return is(idOf(s.sandbox("a")) == lost.ID, false) })
	own := s.ready("a")

	// A fork has all its parent's labels, and another cluster's sandbox all but one.
	fork := must(s.tenant.Fork(background, own.ID, api.ForkRequest{}))(t)[0]
	second := must(s.tenant.CreateSandbox(background, api.CreateRequest{Template: own.Template, Labels: own.Labels}))(t)
	own.Labels["kilnvm.github.io/cluster"] = "another"
	foreign := must(s.tenant.CreateSandbox(background, api.CreateRequest{Template: own.Template, Labels: own.Labels}))(t)
	s.awaitBoxes(own.ID, fork.ID, foreign.ID)
	history := must(s.tenant.History(background, second.ID))(t)
	equal(t, "that the second sandbox was deleted", history.Deletion() != nil, true)

	// With its finalizer gone at the very delete, a Sandbox cannot clean up after itself.
	s.patch("Sandbox", "a", `{spec: {podTemplate: {spec: {terminationGracePeriodSeconds: 3600}}}}`)
	s.sh("a", "kill -STOP $(pidof sleep)")
	s.kubectl("delete", "sandbox/a", "--wait=false")
	s.patch("Sandbox", "a", `{metadata: {finalizers: null}}`)
	s.awaitBoxes(fork.ID, foreign.ID)
	for _, id := range []string{fork.ID, foreign.ID} {
		check(t, s.tenant.DeleteSandbox(background, id))
	}
}

// Each of these is left by a controller that was away, and is found by the next.
func TestWhatHappensWhileNoControllerRuns(t *testing.T) {
	long(t)
	s := startWorld(t).space(t)
	s.create("Secret", "guarded", `{metadata: {annotations: {kilnvm.github.io/secret-hosts: example.com}}, stringData: {TOKEN: never-in-a-guest}}`)
	s.pool("p", 1, plainPod)
	s.create("Sandbox", "forced", `{spec: {podTemplate: {spec: {volumes: [{name: v, emptyDir: {}}], containers: [{CONTAINER, envFrom: [{secretRef: {name: guarded}}],
		volumeMounts: [{name: v, mountPath: /v}]}]}}}}`)
	s.create("Sandbox", "job", `{spec: {`+job("Never", "echo >>/runs; until [ -e /done ]; do sleep 0.2; done")+`}}`)
	forced, once := s.ready("forced"), s.ready("job")
	s.awaitPool("p", 1)
	mine := must(s.tenant.ForkVolume(background, forced.Volumes[0].Volume, api.ForkVolumeRequest{Name: forced.Volumes[0].Volume + "mine_"}))(t)
	must(s.tenant.SetSecret(background, "MINE", api.SecretRequest{Value: "of the tenant's own", Hosts: []string{"example.com"}}))(t)

	s.controller.hold(syscall.SIGTERM)
	s.patch("Sandbox", "forced", `{metadata: {finalizers: null}}`)
	s.delete("Sandbox", "forced")
	s.delete("Secret", "guarded")
	s.delete("SandboxWarmPool", "p")
	s.delete("SandboxTemplate", "p")
	must(s.tenant.Exec(background, once.ID, api.ExecRequest{Shell: "touch /done"}))(t)
	s.controller.release()

	s.await("Sandbox", "job", "Finished=True/PodSucceeded")
	s.awaitBoxes(once.ID)
	eventually(t, func() error {
		var names []string
		for _, v := range must(s.tenant.ListVolumes(background))(t) {
			names = append(names, v.Name)
		}
		for _, secret := range must(s.tenant.ListSecrets(background))(t) {
			names = append(names, secret.Name)
		}
		return is(fmt.Sprint(names, s.kilnPools()), "["+mine.Name+" MINE] []")
	})
	s.controller.hold(syscall.SIGTERM)
	must(s.tenant.Resume(background, once.ID, api.ResumeRequest{}))(t)
	equal(t, "how often the job ran", strings.TrimSpace(must(s.tenant.Exec(background, once.ID, api.ExecRequest{Shell: "wc -l </runs"}))(t).Stdout), "1")
}
