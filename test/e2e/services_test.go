package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/workloads"
)

// onStockKernel gives a node a cache that has no other.
func (n *testNode) onStockKernel(t testing.TB) {
	stock, cache := filepath.Dir(must(kernel.Stock(t.Context(), kernel.Options{}))(t).Path), t.TempDir()
	check(t, os.Mkdir(filepath.Join(cache, "kernel"), 0o755))
	check(t, os.Symlink(stock, filepath.Join(cache, "kernel", filepath.Base(stock))))
	n.env = append(n.env, "KILN_CACHE_DIR="+cache)
	if found, err := hostinfo.FindFirecracker(""); err == nil {
		n.env = append(n.env, "KILN_FIRECRACKER="+found.Path)
	}
}

const counterUnit = `[Service]
ExecStart=/bin/sh -c 'i=0; while sleep 0.2; do echo $$((i += 1)) >/tmp/next; mv /tmp/next /tmp/count; done'
Restart=always
[Install]
WantedBy=multi-user.target
`

func TestSystemdRunsAnImagesServices(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	must(n.bake(t, api.BuildRequest{Name: "with-systemd", Size: api.Size{MemoryBytes: 256 << 20}}, must(workloads.Systemd(t.Context()))(t)))(t)
	built, log := n.build(t, "services", "--init", "--memory=256MiB", "--ready-timeout=20m", "--start", "pgrep --oldest -f [n]ext >/tmp/found-at-start", project(t, map[string]string{
		"counter.service": counterUnit, "broken.service": "[Service]\nType=oneshot\nExecStart=/bin/false\n[Install]\nWantedBy=multi-user.target\n",
		"Dockerfile": "FROM with-systemd\nUSER root\nCOPY *.service /etc/systemd/system/\nRUN systemctl enable counter broken && echo kept >/tmp/kept",
	}))
	wantText(t, log, "failed: broken.service")
	equal(t, "init", built.Init, true)

	const pid = "$(systemctl show -P MainPID counter)"
	const counts = "n=$(cat /tmp/count); until [ $(cat /tmp/count) -gt $n ]; do sleep 0.1; done; cat /proc/" + pid + "/comm"
	b := n.create(t, api.CreateRequest{Template: "services"})
	b.expect("echo $(cat /proc/1/comm /tmp/kept; wc -l </tmp/found-at-start)", "systemd kept 1")
	before := b.sh("echo " + pid)
	b.cycle()
	for _, b := range []box{b, b.fork(1)[0]} {
		b.expect(counts+"; echo "+pid, "sh\n"+before)
	}
	b.sh("kill -9 " + pid + "; systemctl daemon-reload; systemctl restart counter; journalctl -u counter | grep Started")
	equal(t, "a timeout", must(b.exec(api.ExecRequest{Shell: "setsid sleep 600 & wait", TimeoutSeconds: 1}))(t).TimedOut, true)

	// A boot starts them again, before the start command.
	b.sh("rm /tmp/found-at-start")
	b.pause(api.PauseRequest{DiskOnly: true})
	b.resume()
	b.expect("until [ -s /tmp/found-at-start ]; do sleep 0.1; done; "+counts, "sh")

	wantError(t, failure(n.bake(t, api.BuildRequest{Name: "none", Init: api.InitAlways}, vmmtest.Busybox(t))), api.CodeInvalidRequest, "no systemd")
	equal(t, "init where there is none", must(n.bake(t, api.BuildRequest{Name: "none", Init: api.InitAuto}, vmmtest.Busybox(t)))(t).Init, false)
}

func TestTheStockKernelHasWhatContainersNeed(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, "")
	n.onStockKernel(t)
	n.start(t)
	n.bakeBusybox(t)
	b := n.create(t, api.CreateRequest{})
	wantText(t, b.sh("uname -r"), "cloud")
	b.expect(`set -e; truncate -s 16M /i; losetup -f /i; losetup -a | grep -c /i
		ip link add bridge0 type bridge; ip link add type veth
		cd /var/lib/containers; mkdir l u w m; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay m
		grep -c -e fuse$ -e squashfs /proc/filesystems; grep -c -e ^nf_tables -e ^nft_compat /proc/modules`, "1\n2\n2")
}

// workloadNode returns a node in a world, whose sandboxes' calls to api.test need the tenant's CA.
func workloadNode(t *testing.T, stock bool) (*testNode, api.CreateRequest) {
	t.Helper()
	if os.Getenv("KILN_TEST_WORKLOADS") == "" {
		t.Skip("runs Docker, databases and browsers in guests, which takes long: run `make test-workloads`")
	}
	w, token := newWorld(t), madeUpToken()
	n := w.newNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n[sandbox]\nstart_timeout = '20m'\n[builds]\ntimeout = '2h'\n", startTokenSite(t, w, token).caFile))
	if stock {
		n.onStockKernel(t)
	}
	n.start(t)
	// So a client needs no more than the address.
	rule := api.HeaderRule{Host: "api.test", Headers: map[string]string{"Authorization": "Bearer " + token}}
	return n, api.CreateRequest{Access: api.Access{HeaderRules: []api.HeaderRule{rule}}}
}

// long is sh for what takes minutes under an emulator.
func (b box) long(script string) string {
	b.t.Helper()
	result := must(b.node.Exec(b.t.Context(), b.ID, api.ExecRequest{Shell: script, TimeoutSeconds: 2400}))(b.t)
	if result.Code != 0 {
		b.t.Fatalf("%s: %+v\n%s%s", script, result.Exit, result.Stdout, result.Stderr)
	}
	return strings.TrimSpace(result.Stdout)
}

// smallImage packs a shell and curl, with the distribution's roots and not the tenant's.
const smallImage = `set -e; mkdir -p /tmp/root/etc/ssl/certs; cd /tmp/root; programs="/bin/sh /bin/sleep /usr/bin/curl /bin/cat /bin/ls"
	cp -L --parents $programs $(ldd $programs | grep -o '/[^ :]*\.so[^ ]*' | sort -u) .
	cat /usr/share/ca-certificates/mozilla/A* >etc/ssl/certs/ca-certificates.crt; tar -cf /tmp/root.tar .
	printf 'FROM small\nRUN curl -sS https://api.test/echo >/said\n' >/tmp/Dockerfile`

func TestWorkloadContainersOnEitherKernel(t *testing.T) {
	for _, flavor := range []string{"stock", "tuned"} {
		t.Run(flavor, func(t *testing.T) {
			n, request := workloadNode(t, flavor == "stock")
			built := must(n.bake(t, api.BuildRequest{Name: "engines", Init: api.InitAlways, ReadyTimeoutSeconds: 1800, Size: api.Size{MemoryBytes: 1 << 30}}, must(workloads.Engines(t.Context()))(t)))(t)
			equal(t, "the kernel", built.Kernel.Flavor, flavor)
			request.Template = built.Name
			b := n.create(t, request)
			b.long("sudo sh -ec 'truncate -s 16M /i; mkfs.ext4 -q /i; mount -o loop /i /mnt; iptables -L; iptables-legacy -t nat -L'")
			b.long(smallImage)
			b.long("sudo iptables -P FORWARD ACCEPT") // on any machine, Docker drops what podman forwards
			for _, engine := range []string{"docker", "sudo podman"} {
				run := func(script string) string { return b.long(strings.ReplaceAll(script, "ENGINE", engine)) }
				run("ENGINE import /tmp/root.tar small; ENGINE run -d --name kept small sleep 9999")
				wantText(t, run("ENGINE run --rm small curl -sS https://api.test/echo"), "admitted")
				wantText(t, run(`ENGINE exec kept sh -c 'cat $NODE_EXTRA_CA_CERTS $REQUESTS_CA_BUNDLE >/dev/null && echo "[$SSL_CERT_FILE]"'`), "[/etc/ssl/certs/")
				// What is built can be pushed, so it must not keep the CA.
				run("mkdir -p /tmp/empty; ENGINE build -q -t built -f /tmp/Dockerfile /tmp/empty")
				files := run("ENGINE export $(ENGINE create built ls) >/tmp/built.tar; tar -xOf /tmp/built.tar said; tar -tf /tmp/built.tar")
				if wantText(t, files, "admitted"); strings.Contains(files, "kiln") {
					t.Errorf("an image that %s built has:\n%s", engine, files)
				}
			}
			b.cycle()
			wantText(t, b.fork(1)[0].long("docker exec kept curl -sS https://api.test/echo"), "admitted")
		})
	}
}

func TestWorkloadJavaTrustsTheTenantsCA(t *testing.T) {
	n, request := workloadNode(t, false)
	request.Template = must(n.bake(t, api.BuildRequest{Name: "java", Size: api.Size{MemoryBytes: 1 << 30}}, must(workloads.Java(t.Context()))(t)))(t).Name
	b := n.create(t, request)
	check(t, n.WriteFile(t.Context(), b.ID, "Get.java", strings.NewReader(`class Get { public static void main(String[] a) throws Exception {
		new java.net.URI("https://api.test/echo").toURL().openStream().transferTo(System.out); } }`)))
	b.long("javac Get.java")
	equal(t, "Debian's runtime", b.long("java Get 2>&1 | cut -c-8"), "admitted")
	// This one comes later, with a store of its own in the other format.
	b.long(`sudo sh -ec 'cp -rL /usr/lib/jvm/default-java /opt/runtime 2>/dev/null || true; cd /opt/runtime/lib/security; rm cacerts
		keytool -importcert -noprompt -storetype pkcs12 -keystore cacerts -storepass changeit -file "$(ls /usr/share/ca-certificates/mozilla/* | head -1)"'`)
	equal(t, "a runtime in /opt", b.long("/opt/runtime/bin/java Get 2>&1 | cut -c-8"), "admitted")
}

func TestWorkloadRsyncAndGitOverSSH(t *testing.T) {
	n, _ := workloadNode(t, false)
	n.show(t, "template", "dev", "--memory=512MiB")
	b := n.create(t, api.CreateRequest{Template: "dev"})
	equal(t, "a compiler and Node.js", b.long(`echo 'int main() { return 42; }' | cc -xc - -o /tmp/a; /tmp/a || node -p "$?"`), "42")
	equal(t, "rsync", b.client(`mkdir -p tree/in; head -c 2M /dev/urandom >tree/in/data; ln -s in tree/link
		rsync -a -e 'kiln ssh' tree $ID:; rsync -a -e "ssh -F $CONFIG" $ID.kiln:tree/ back; diff -r tree back; kiln exec $ID -- stat -c %U tree`), "user")
	equal(t, "git", b.client(`export GIT_SSH_COMMAND='kiln ssh'; kiln exec $ID -- git init -q --bare -b main repo
		git init -q -b main one; cd one; echo pushed >file; git add file; git -c user.name=test -c user.email=test@example.com commit -qm first
		git push -q $ID:repo main; git clone -q $ID:repo ../two; cat ../two/file`), "pushed")
}
