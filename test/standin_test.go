package test

import (
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// What other tests learn from a stand-in holds for guests only if the two are treated alike.
func TestAStandInIsTreatedAsItsGuest(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *world{"dev": shared, "cluster": twoHosts} {
		t.Run(name, func(t *testing.T) {
			w := start(t)
			app, decoy := w.site(t, nil), w.site(t, nil)
			g := w.guestFrom(t, `scope: {include: [%s]}`, app.name)
			script := "curl -sS http://" + app.name + "; curl -s http://" + decoy.addr + "; echo $?; cat /etc/resolv.conf $NODE_EXTRA_CA_CERTS"
			want := g.sh("%s", script)
			contains(t, want, "hello from "+app.name, "BEGIN CERTIFICATE")

			s := g.standIn()
			equal(t, "what its programs see", s.run("%s", script), want)
			equal(t, "the page", s.get("http://"+app.name+"/own").passed(t), "hello from "+app.name)
			equal(t, "the path", app.requests()[2].URI, "/own")
			untouched(t, decoy.Node)
			s.awaitEvent("flow", func(e *firebreakv1.Event) bool { return e.GetVerdict() == "deny" && e.GetSandbox() == g.GetId() })
		})
	}
}
