package test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// consoleOfACluster is served in TLS, names a host that is cut off, and outlives a scheduler.
func consoleOfACluster(t *testing.T) {
	w := threeHosts(t)
	contains(t, w.cli(t, "console").stderr, "set console.listen")
	monitor := w.servicesIn(pki.Monitor)[0]
	certificate, key := lab.PEM(w.CA.Good(monitor.Machine.Addr))
	check(t, os.WriteFile(filepath.Join(monitor.Config.Dir, "console.pem"), slices.Concat(certificate, key), 0o600))
	w.reconfigure(t, func(c *service.Config) {
		c.Console = service.ConsoleConfig{Listen: monitor.Machine.Addr + ":8443", Certificate: "console.pem"}
	}, monitor)
	g := w.createOn(t, "host2", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t)})

	b := w.browser(t, chromedp.IgnoreCertErrors)
	b.open(w.ok(t, "console", "-e", g.GetEngagement()))
	b.see("button.event", "sandbox.create")

	check(t, w.cluster.Partition(w.cluster.Service(pki.NodeAgent, "host2").Machine))
	t.Cleanup(func() { check(t, w.cluster.Heal()) })
	b.press("P")
	b.await("document.activeElement.name === 'reason'")
	b.press(kb.Enter)
	b.see(".banner.outcome", "not confirmed by host2", "may still be running")
	b.see(".banner.halt", "host2 did not confirm it") // From the log, so every other operator sees it too.
	check(t, w.cluster.Heal())
	b.await("!document.querySelector('.banner.halt .silent')")

	schedulers := w.servicesIn(pki.Scheduler)
	for _, s := range schedulers {
		s.Stop()
	}
	b.see(".banner.stale", "Not up to date")
	w.revive(t, schedulers[1])
	t.Cleanup(func() { w.revive(t, schedulers[0]) })
	b.see(".health", "Live")
	b.keptTo("https://" + monitor.Config.Console.Listen)

	monitor.Stop()
	b.see(".banner.stale", "Connection lost")
	w.revive(t, monitor)
	b.see(".signin .problem", "The session has ended")
}
