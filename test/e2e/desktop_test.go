package e2e

import (
	"os"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

func TestWorkloadBrowsersTrustTheTenantsCA(t *testing.T) {
	n, request := workloadNode(t, false)
	n.show(t, "template", "desktop", "--cpus=1", "--memory=2G")
	request.Template = "desktop"
	b := n.create(t, request)
	b.long(`echo '<body onload="document.body.append(6 * 7)">' >page.html`)
	t.Run("Chromium", func(t *testing.T) {
		const chromium = "chromium --headless --disable-gpu --disable-background-networking --dump-dom 2>/dev/null "
		wantText(t, b.in(t).long(chromium+"page.html"), "42</body>")
		wantText(t, b.in(t).long(chromium+"https://api.test/echo"), "admitted")
	})
	t.Run("Firefox", func(t *testing.T) {
		notInLab(t, "the speed for Firefox")
		// The page tells the sandbox's own server whether its request got through.
		b.in(t).long(`echo '<script>fetch("https://api.test/echo", {mode: "no-cors"}).then(() => "trusted", () => "refused").then(fetch)</script>' >index.html
			python -m http.server -b 127.0.0.1 2>log & until curl -s localhost:8000/log; do sleep 1; done
			firefox-esr --headless localhost:8000 >/dev/null 2>&1 & until grep -q -e trusted -e refused log; do sleep 1; done; pkill firefox`)
		wantText(t, b.in(t).sh("cat log"), "/trusted")
	})
}

func TestWorkloadDesktop(t *testing.T) {
	testenv.Slow(t)
	n, _ := workloadNode(t, false)
	notInLab(t, "the speed for the desktop SDK's own timeouts")
	n.show(t, "template", "desktop", "--memory=2G")
	n.harness(t, "desktop", unittest+"test_desktop", "SCREENSHOTS="+os.Getenv("KILN_TEST_SCREENSHOTS"))
}
