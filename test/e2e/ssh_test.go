package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// client runs a script on this machine, which has the settings of `kiln ssh-config` in $CONFIG.
func (b box) client(script string) string {
	b.t.Helper()
	dir := b.t.TempDir()
	cmd := exec.CommandContext(b.t.Context(), "bash", "-euo", "pipefail", "-c", "kiln ssh-config >$CONFIG; "+script)
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = dir, b.t.Output(), patience
	cmd.Env = []string{
		"KILN_URL=" + b.node.url, "KILN_API_KEY=" + b.node.key, "KILN_CACHE_DIR=" + filepath.Join(dir, "the user's cache"), "HOME=" + dir, "CONFIG=" + dir + "/config", "ID=" + b.ID,
		"PATH=" + filepath.Dir(b.node.bin) + ":" + os.Getenv("PATH"), "LANG=xx_XX",
	}
	output, err := cmd.Output()
	if err != nil {
		b.t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}

func TestSSH(t *testing.T) {
	testenv.Slow(t)
	testenv.Program(t, "ssh")
	b := shared(t).create(t, api.CreateRequest{Env: map[string]string{"OWN": "variable"}})
	port := namespace{}.listen(t, "127.0.0.1:0")
	check(t, port.Close())
	b.start(api.ExecRequest{Shell: "mkdir /www; echo page >/www/index.html; exec httpd -f -p 127.0.0.1:80 -h /www"})
	eventually(t, func() error { return failure(b.tryPage(80, "/")) })
	b.pause(api.PauseRequest{})
	for _, c := range []struct{ what, script, want string }{
		{"a paused sandbox, by the start of its id", `kiln ssh ${ID:0:20} 'echo $OWN ${LANG-none}; exit 7' || echo $?`, "variable none 7"},
		{"users", `kiln ssh 5@$ID id -u; kiln ssh -l 6 $ID id -u; ssh -F $CONFIG $ID.kiln id -u`, "5 6 0"},
		{"both streams", `kiln ssh $ID 'echo out; echo err >&2' 2>err; cat err`, "out err"},
		{"bytes", `head -c 3M /dev/urandom >data; kiln ssh $ID cat <data | cmp - data && echo same`, "same"},
		{"a shell", `echo 'echo $((6 * 7))' | kiln ssh -T -o SetEnv=A=b $ID`, "42"},
		{"a terminal", `kiln ssh -tt -o SetEnv=A=b $ID 'tty | cut -c-8; echo $A' 2>/dev/null </dev/null`, "/dev/pts b"},
		{"scp", `mkdir -p tree/in; echo file >'tree/in/a b'; chmod 751 tree/in; scp -F $CONFIG -rp tree $ID.kiln:; scp -F $CONFIG -rp $ID.kiln:tree back
			kiln exec $ID cat 'tree/in/a b'; stat -c %a back/in`, "file 751"},
		{"a port, among the channels of one connection", fmt.Sprintf(`ssh -F $CONFIG -fN -M -S socket -L %[1]d:localhost:80 $ID.kiln >/dev/null 2>&1; trap 'ssh -qS socket -O exit x' EXIT
			for i in 1 2 3; do ssh -S socket x echo n </dev/null & done; wait; exec 3<>/dev/tcp/127.0.0.1/%[1]d; printf 'GET / HTTP/1.0\r\n\r\n' >&3; tail -1 <&3`,
			port.Addr().(*net.TCPAddr).Port), "n n n page"},
		{"a sandbox that is not there", `kiln ssh absent true 2>&1 | grep -c '^kiln: .*absent' || true`, "1"},
	} {
		equal(t, c.what, b.client(c.script), c.want)
	}
}
