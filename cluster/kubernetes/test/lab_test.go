package test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/yamux"
	"github.com/opencontainers/runtime-spec/specs-go"
	apps "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/test/testenv"
)

// labVariable has this program serve a test from within the lab. Only the lab can connect to the
// host, so one connection carries all: each stream begins with a script, or with an empty line for the node's API.
const labVariable = "KILN_TEST_LAB_PORT"

func multiplexing() *yamux.Config {
	config := yamux.DefaultConfig()
	config.EnableKeepAlive, config.ConnectionWriteTimeout, config.StreamOpenTimeout, config.LogOutput = false, patience, 0, io.Discard
	return config
}

func serveFromLab(port string) {
	conn, err := net.Dial("tcp", "127.0.0.1:"+port)
	if err != nil {
		log.Fatal(err)
	}
	session, _ := yamux.Server(conn, multiplexing())
	for stream, err := session.Accept(); err == nil; stream, err = session.Accept() {
		go func() {
			defer stream.Close()
			var script string
			buffered := bufio.NewReader(stream)
			if line, _ := buffered.ReadBytes('\n'); json.Unmarshal(line, &script) == nil {
				out, err := exec.Command("sh", "-ec", script).CombinedOutput()
				_ = json.NewEncoder(stream).Encode([]string{string(out), fmt.Sprint(err)})
			} else if node, err := net.Dial("tcp", "127.0.0.1:7070"); err == nil {
				splice(node, buffered, stream)
			}
		}()
	}
}

func splice(near net.Conn, from io.Reader, to io.Writer) {
	defer near.Close()
	go func() {
		_, _ = io.Copy(near, from)
		_ = near.Close()
	}()
	_, _ = io.Copy(to, near)
}

// A lab is a machine with KVM, on which runc runs the node's image as the chart's DaemonSet says.
type lab struct {
	*node
	t       testing.TB
	session *yamux.Session
	pods    int
}

func startLab(t testing.TB, w *world) *lab {
	dir := t.TempDir()
	makeImages := exec.Command("go", "run", "./packaging", "-images", "-version=1", "-out="+dir, "-bin="+binary(""), "-push="+w.registry.Host+"/kiln")
	makeImages.Dir = checkout
	must(output(makeImages))(t)
	for _, name := range []string{"kiln-node", "kiln-controller"} {
		must(output(exec.Command("sh", "-ec", `mkdir "$1.oci"; tar -xf "$1-1.oci.tar" -C "$1.oci"; umoci unpack --image "$1.oci:1" "$1"`, "", dir+"/"+name)))(t)
	}
	w.install(t, withNodes(smallHost(w.registry.Host)))
	w.writeBundle(t, dir+"/kiln-node")

	back, front := must(net.Listen("tcp", "127.0.0.1:0"))(t), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	_, port, _ := net.SplitHostPort(back.Addr().String())
	_, registryPort, _ := net.SplitHostPort(w.registry.Host)
	machine := exec.Command("go", "run", "./test/lab", "--timeout=1h", "--memory=6GiB", "--loopback="+port, "--loopback="+registryPort, "--env="+labVariable+"="+port,
		"--put="+dir+"/kiln-node=/opt/node", "--put="+dir+"/kiln-controller=/opt/controller", "--put="+testenv.Program(t, "runc")+"=/usr/local/bin/runc",
		"--put="+must(os.Executable())(t)+"=/opt/test", "--", "/opt/test")
	machine.Dir, machine.Stdout, machine.Stderr = checkout, t.Output(), t.Output()
	check(t, machine.Start())
	ended := make(chan error)
	go func() {
		err := machine.Wait()
		_ = back.Close()
		ended <- err
	}()
	t.Cleanup(func() { check(t, <-ended) })
	l := &lab{t: t, session: must(yamux.Client(must(back.Accept())(t), multiplexing()))(t), node: &node{url: "https://" + front.Addr().String()}}
	t.Cleanup(func() {
		defer l.session.Close()
		defer front.Close()
		if t.Failed() {
			t.Log(l.sh("tail -n 30 /data/node.log"))
		}
	})
	go func() {
		for conn, err := front.Accept(); err == nil; conn, err = front.Accept() {
			if stream, err := l.session.Open(); err == nil {
				go func() {
					_, _ = io.WriteString(stream, "\n")
					splice(conn, stream, stream)
					_ = stream.Close()
				}()
			}
		}
	}()
	l.Client = must(api.NewClient(l.url, operatorKey, api.WithHTTPClient(w.trusting(t))))(t)
	l.startPod()
	return l
}

func (l *lab) sh(script string) string {
	l.t.Helper()
	stream := must(l.session.Open())(l.t)
	defer stream.Close()
	var answer [2]string
	check(l.t, json.NewEncoder(stream).Encode(script))
	if check(l.t, json.NewDecoder(stream).Decode(&answer)); answer[1] != "<nil>" {
		l.t.Fatalf("%s: %s\n%s", script, answer[1], answer[0])
	}
	return strings.TrimSpace(answer[0])
}

// startPod gives the container a root of its own, which stopPod destroys.
func (l *lab) startPod() {
	l.pods++
	l.sh(fmt.Sprintf(`mkdir -p /data/pod /data/var/lib/kiln /data/var/cache/kiln; cp -a /opt/node/rootfs /opt/node/config.json /data/pod
		runc run --detach --bundle /data/pod pod-%d </dev/null >>/data/node.log 2>&1 || { cat /data/node.log; exit 1; }`, l.pods))
	l.await(l.t)
}

// stopPod ends it as a kubelet would: by a signal, and then by killing all that is in its cgroup.
func (l *lab) stopPod(signal syscall.Signal) {
	l.sh(fmt.Sprintf(`runc kill pod-%[1]d %[2]d; until runc state pod-%[1]d | grep -q stopped; do sleep 0.5; done
		[ ! -e /sys/fs/cgroup/kubepods/pod ] || echo 1 >/sys/fs/cgroup/kubepods/pod/cgroup.kill; runc delete --force pod-%[1]d; rm -rf /data/pod`, l.pods, signal))
}

// writeBundle turns the DaemonSet's Pod into runc's terms, as a kubelet and containerd would.
func (w *world) writeBundle(t testing.TB, bundle string) {
	var set apps.DaemonSet
	check(t, w.Get(background, client.ObjectKey{Namespace: home, Name: "kiln-node"}, &set))
	pod, c := set.Spec.Template.Spec, set.Spec.Template.Spec.Containers[0]
	var image specs.Spec
	check(t, json.Unmarshal(must(os.ReadFile(bundle+"/config.json"))(t), &image))

	fields := map[string]string{"status.hostIP": "127.0.0.1", "spec.nodeName": "lab"}
	env, process := map[string]string{}, &specs.Process{Cwd: "/", Args: image.Process.Args[:1], Env: append(image.Process.Env, "KILN_CLUSTER_SECRET="+fleetSecret)}
	for _, v := range c.Env {
		env[v.Name] = fields[v.ValueFrom.FieldRef.FieldPath]
		process.Env = append(process.Env, v.Name+"="+env[v.Name])
	}
	for _, arg := range c.Args {
		process.Args = append(process.Args, podspec.Expand(arg, env))
	}
	spec := specs.Spec{
		Version: image.Version, Process: process, Root: &specs.Root{Path: "rootfs"},
		Linux: &specs.Linux{CgroupsPath: "/kubepods/pod", Namespaces: []specs.LinuxNamespace{{Type: "mount"}, {Type: "ipc"}}},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"}, {Destination: "/sys", Type: "sysfs", Source: "sysfs"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance", "ptmxmode=0666"}},
		},
	}
	if !pod.HostPID {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: "pid"})
	}
	if !pod.HostNetwork {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: "network"})
	}
	bind := func(source, destination string, options ...string) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Source: source, Destination: destination, Type: "bind", Options: append(options, "rbind", "rprivate")})
	}
	if *c.SecurityContext.Privileged {
		all := strings.Fields(must(output(exec.Command("sh", "-c", `capsh --decode=1ffffffffff | cut -d= -f2 | tr a-z, 'A-Z '`)))(t))
		process.Capabilities = &specs.LinuxCapabilities{Bounding: all, Effective: all, Permitted: all}
		spec.Linux.Resources = &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}}
		for _, device := range []string{"/dev/kvm", "/dev/net/tun", "/dev/fuse"} {
			bind(device, device)
		}
	}
	// These stand for the headless Service's name, and for the cluster's resolver.
	write(t, bundle+"/hosts", "127.0.0.1 localhost kiln-nodes."+home+".svc\n")
	bind("/opt/node/hosts", "/etc/hosts")
	sources := map[string]string{}
	for _, v := range pod.Volumes {
		if v.HostPath != nil {
			// The lab's XFS is at /data.
			sources[v.Name] = strings.Replace(v.HostPath.Path, "/var/", "/data/var/", 1)
			continue
		}
		var secret corev1.Secret
		check(t, w.Get(background, client.ObjectKey{Namespace: home, Name: v.Secret.SecretName}, &secret))
		for name, content := range secret.Data {
			write(t, filepath.Join(bundle, v.Name, name), string(content))
		}
		sources[v.Name] = "/opt/node/" + v.Name
	}
	for _, m := range c.VolumeMounts {
		bind(sources[m.Name], m.MountPath, map[bool]string{true: "ro", false: "rw"}[m.ReadOnly])
	}
	write(t, bundle+"/config.json", asJSON(spec))
}

func TestTheNodesImageIsReplacedUnderASandbox(t *testing.T) {
	long(t)
	w := newWorld(t, nil)
	l := startLab(t, w)
	w.kiln = l.node
	w.controller = w.startController(t, l.url)
	if warnings := strings.Join(must(l.Node(background))(t).Warnings, "\n"); strings.Contains(warnings, "cgroup") {
		t.Errorf("the node warns: %s", warnings)
	}
	contains(t, l.sh("chroot --userspec=65532:65532 /opt/controller/rootfs /kiln-controller || true"), "set KILN_URL")

	s := w.space(t)
	s.useFromPython(func(name string) {
		count, id := s.wantCounting(name, 0), s.box(name).ID
		s.create("Sandbox", "sleeper", `{metadata: {annotations: {kilnvm.github.io/sleep-after: 2s}}, spec: {`+plainPod+`}}`)
		s.ready("sleeper")
		s.sh("sleeper", "echo kept >/run/note")
		for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
			eventually(t, func() error { return is(s.box("sleeper").Asleep, true) })
			l.stopPod(signal)
			s.await("Sandbox", name, "Ready=Unknown")
			l.startPod()
			equal(t, "the sandbox", s.ready(name).ID, id)
			count = s.wantCounting(name, count)
			equal(t, "the sleeper's memory", s.sh("sleeper", "cat /run/note"), "kept")
		}
		s.delete("Sandbox", "sleeper")
	})
}
