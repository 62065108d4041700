package e2e

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/workloads"
)

var shopProject = map[string]string{
	"compose.yaml": `services:
  db:
    image: postgresql
    user: postgres
    command: [sh, -c, "exec /usr/lib/postgresql/*/bin/postgres -D /etc/postgresql/*/main -c listen_addresses=* -c hba_file=/hba.conf -c ssl=off -k /tmp"]
    volumes: [./hba.conf:/hba.conf:ro]
    healthcheck: {test: [CMD-SHELL, "/usr/lib/postgresql/*/bin/pg_isready -h localhost"], interval: 5s, timeout: 2m, retries: 100}
  web:
    build: {context: web, args: [PAGE=built]}
    depends_on: {db: {condition: service_healthy}}
    environment: {PRICE: "$$${AMOUNT}"}
    ports: ["8080:80"]
`,
	".env": "AMOUNT=5\n", "hba.conf": "local all all trust\nhost all all all trust\n",
	"web/Dockerfile": `FROM busybox AS pages
ARG PAGE
RUN echo $PAGE >/index.html
FROM busybox
WORKDIR /www
COPY --from=pages /index.html .
HEALTHCHECK --interval=5s --timeout=2m CMD nc db 5432 </dev/null
CMD echo serving; exec httpd -f`,
}

func TestWorkloadComposeForksWithATransactionOpen(t *testing.T) {
	n, _ := workloadNode(t, false)
	n.bakeBusybox(t)
	must(n.bake(t, api.BuildRequest{Name: "postgresql"}, must(workloads.PostgreSQL(t.Context()))(t)))(t)
	dir := project(t, shopProject)
	build := []string{"template", "build", "shop", "--compose", filepath.Join(dir, "compose.yaml"), "--memory=1G", "--disk=256M", "--ready-timeout=40m"}
	_, refusal, _ := n.kiln(t, "", build...)
	wantText(t, refusal, "kiln template docker")
	for _, args := range [][]string{{"template", "docker", "--memory=512M"}, build} {
		cmd := n.command(t.Context(), args...)
		cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
		check(t, cmd.Run())
	}
	_, log, _ := n.kiln(t, "", build...)
	wantText(t, log, "Nothing has changed")

	b := n.create(t, api.CreateRequest{Template: "shop"})
	equal(t, "the page", b.page(8080, "/"), "built")
	in := func(b box, service, stdin string, args ...string) string {
		stdout, stderr, _ := n.kiln(t, stdin, append([]string{"exec", "--service", service, b.ID}, args...)...)
		return strings.Join(strings.Fields(stdout+stderr), " ")
	}
	t.Run("fork", func(t *testing.T) {
		const psql = "/usr/lib/postgresql/*/bin/psql -qtA -h db"
		session := strings.TrimSpace(n.cli(t, "exec", "-di", "--service", "db", b.ID, "sh", "-c", psql))
		tell := func(b box, sql, answer string) {
			check(t, n.Input(t.Context(), b.ID, session, strings.NewReader(sql+" select '"+answer+"';\n"), false))
			var said bytes.Buffer
			for event, err := range n.Output(t.Context(), b.ID, session, 0, true) {
				if check(t, err); must(said.Write(event.Data))(t) > 0 && strings.Contains(said.String(), answer) {
					return
				}
			}
			t.Fatalf("psql ended with %s", &said)
		}
		tell(b, "create table sale (who text); begin; insert into sale values ('before');", "open")
		for _, b := range append(b.in(t).fork(2), b) {
			tell(b, "insert into sale values ('"+b.ID+"'); commit;", "done")
			equal(t, "the rows", in(b, "db", "", "sh", "-c", psql+" -c 'table sale'"), "before "+b.ID)
			equal(t, "the page", b.page(8080, "/"), "built")
		}
	})
	t.Run("exec, cp and logs", func(t *testing.T) {
		equal(t, "a command", in(b, "web", "input", "-i", "-u", "5", "-e", "A=b c", "sh", "-c", "echo $PRICE $A $PWD $(id -u); cat"), "$5 b c /www 5 input")
		wantText(t, in(b, "absent", "", "true"), "no service absent", "db web")
		n.cli(t, "cp", "--service", "web", project(t, map[string]string{"new/a b": "copied"})+"/new", b.ID+":.")
		equal(t, "a page that was copied in", b.page(8080, "/new/a%20b"), "copied")
		out := t.TempDir()
		n.cli(t, "cp", "--service", "web", b.ID+":/www/new/.", out)
		n.cli(t, "cp", "--service", "web", b.ID+":index.html", filepath.Join(out, "renamed"))
		equal(t, "what was copied out", string(must(os.ReadFile(filepath.Join(out, "a b")))(t))+string(must(os.ReadFile(filepath.Join(out, "renamed")))(t)), "copiedbuilt\n")
		wantText(t, n.cli(t, "logs", "--service", "web", b.ID), "serving")

		// A command that is killed takes along what it started in the service.
		sleeper := n.command(t.Context(), "exec", "--service", "web", b.ID, "sh", "-c", "sleep 7777 & echo begun; wait")
		begun := must(sleeper.StdoutPipe())(t)
		check(t, sleeper.Start())
		must(io.ReadFull(begun, make([]byte, 5)))(t)
		check(t, sleeper.Process.Signal(os.Interrupt))
		_ = sleeper.Wait()
		b.sh("while pgrep -xf 'sleep 7777'; do sleep 0.2; done")

		_, refusal, _ := n.kiln(t, "", "exec", "--service", "web", n.create(t, api.CreateRequest{}).ID, "true")
		wantText(t, refusal, "--compose")
	})
	t.Run("a boot brings the services back", func(t *testing.T) {
		b := b.in(t)
		b.pause(api.PauseRequest{DiskOnly: true})
		b.resume()
		b.long("until [ -e /run/kiln/compose/up ]; do sleep 1; done")
		equal(t, "the page", b.page(8080, "/new/a%20b"), "copied")
	})
}
