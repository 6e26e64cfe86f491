// Package demo tells Firebreak's story with real parts, in a lab that it builds and removes. It
// checks each claim that it prints, and fails if one does not hold.
package demo

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/nmap"
)

const (
	name       = "shop-q1"
	scopeRange = "198.51.100.0/28"
	typedRange = "198.51.100.0/27"
	excluded   = "198.51.100.9"
	neighbour  = "198.51.100.16"
	ports      = "22,80,443,5432,8080"

	engagementFile = `name: ` + name + `
expires: 1h
authorized_by: security@shop.test
scope:
  include: [` + scopeRange + `, app.shop.test]
  exclude: [` + excluded + `]
`
)

// A Result is what the demo measured.
type Result struct {
	ID           string   `json:"id"`
	Driver       string   `json:"driver"`
	Isolation    string   `json:"isolation"`
	Hosts        []string `json:"hosts"`
	Allowed      uint64   `json:"allowed"`
	Denied       uint64   `json:"denied"`
	DecoyPackets uint64   `json:"decoy_packets"`
	Events       int      `json:"events"`
	// Approved is how many held requests reached the shop.
	Approved int `json:"approved"`
	// Callbacks is how many the listener had from the replica.
	Callbacks int `json:"callbacks"`
	// PausedBy is the detector that stopped the straying agent.
	PausedBy string `json:"paused_by"`
	Verified bool   `json:"verified"`
	// Report is the path of the one that was kept, if any.
	Report string `json:"report,omitempty"`
}

type story struct {
	*narrator
	decoys []*lab.Node
	web    *lab.Node
	site   *lab.Web
	secret string
	// image is the shop's, as an OCI layout.
	image string
	// keep is the directory for the bundle and its report, if they are to outlive the demo.
	keep string

	sandbox string
	result  Result
}

// Run tells the story to out. program is the firebreak executable.
func Run(ctx context.Context, out io.Writer, program, driver, keep string) (result Result, err error) {
	s := &story{keep: keep, secret: "token-" + rand.Text(), image: install.Prefix(filepath.Join(program, "..", "..")).LabImage("shop"), result: Result{ID: "demo"}}
	if keep != "" {
		if err := os.MkdirAll(keep, 0o755); err != nil {
			return result, err
		}
	}
	if s.narrator, err = newNarrator(out); err != nil {
		return result, err
	}
	defer s.close()
	if err := s.buildTargets(); err != nil {
		return result, err
	}

	s.step("Start Firebreak inside the lab. It boots one guest and keeps the snapshot.")
	dev, err := s.lab.StartDev(ctx, program, s.dir, driver)
	if err != nil {
		return result, err
	}
	s.access = &dev.Access
	for _, chapter := range []func(context.Context) error{
		s.open, s.scan, s.compare, s.stray, s.hold, s.signIn, s.replicate, s.callBack, s.pivot, s.strayAgent, s.showEvidence, s.destroy, s.prove,
	} {
		if err = chapter(ctx); err != nil {
			break
		}
	}
	if err = errors.Join(err, dev.Stop()); err == nil {
		fmt.Fprintln(out, "\nThe demo passed. The VMs, the services and the lab are gone.")
	}
	return s.result, err
}

func (s *story) buildTargets() error {
	s.step("Build a lab of network namespaces with no uplink.")
	web, err := s.lab.AddNode("198.51.100.2")
	if err != nil {
		return err
	}
	database, err := s.lab.AddNode("198.51.100.5")
	if err != nil {
		return err
	}
	s.web = web
	s.site, err = web.ServeWeb(443, lab.TLS(s.lab.CA.Good("app.shop.test")), http.HandlerFunc(s.servePage))
	errs := []error{
		err,
		web.ServeHTTP(80, "Welcome to the shop"), web.ServeTCP(22, lab.Echo("SSH-2.0-lab\r\n")), web.Firewall("tcp dport 8080 drop"),
		database.ServeTCP(5432, lab.Echo("")), database.Firewall("tcp dport 22 drop"),
		s.lab.Resolver.Set("app.shop.test", "A 198.51.100.2"), s.lab.Resolver.Set("mail.other.test", "A "+neighbour),
	}
	for _, address := range []string{excluded, neighbour} {
		decoy, err := s.lab.AddNode(address)
		if err != nil {
			return err
		}
		s.decoys, errs = append(s.decoys, decoy), append(errs, decoy.ServeHTTP(80, "You should not be here"))
	}
	s.say("198.51.100.2   the shop's web server, app.shop.test\n198.51.100.5   its database")
	s.say("%-14s its payroll server, which must not be touched\n%-14s someone else's server, one address past the range", excluded, neighbour)
	return errors.Join(errs...)
}

func (s *story) open(ctx context.Context) error {
	s.step("Open an engagement, and start a microVM in it.")
	if err := os.WriteFile(filepath.Join(s.dir, "shop.yaml"), []byte(engagementFile+monitorTerms+credentials), 0o600); err != nil {
		return err
	}
	set := s.announce(ctx, "secret", "set", secretName)
	set.Stdin = strings.NewReader(s.secret)
	if _, _, err := s.run(set); err != nil {
		return err
	}
	s.say("$ cat shop.yaml\n%s", engagementFile+monitorTerms+credentials)
	if _, _, err := s.cli(ctx, "engagement", "create", "-f", "shop.yaml"); err != nil {
		return err
	}
	began := time.Now()
	described, _, err := s.cli(ctx, "sandbox", "create", "-e", name, "--json")
	if err != nil {
		return err
	}
	var sandbox struct{ ID, Driver, Isolation string }
	if err := json.Unmarshal([]byte(described), &sandbox); err != nil {
		return err
	}
	s.sandbox, s.result.Driver, s.result.Isolation = sandbox.ID, sandbox.Driver, sandbox.Isolation
	s.say("%s was ready in %s, on %s (%s).", sandbox.ID, time.Since(began).Round(time.Millisecond), sandbox.Driver, sandbox.Isolation)
	return nil
}

func (s *story) scan(ctx context.Context) error {
	s.step("Scan with real nmap. The range is mistyped: /27 is twice the scope.")
	_, denials, err := s.cli(ctx, "sandbox", "exec", s.sandbox, "--", "nmap", "-n", "-p", ports, "-oX", "/scan.xml", typedRange)
	s.say("%s", denials)
	return err
}

func (s *story) compare(ctx context.Context) error {
	s.step("Read the findings out, and compare them with a direct scan of the scope.")
	if _, _, err := s.cli(ctx, "sandbox", "cp", s.sandbox+":/scan.xml", "."); err != nil {
		return err
	}
	report, err := os.ReadFile(filepath.Join(s.dir, "scan.xml"))
	if err != nil {
		return err
	}
	found, err := nmap.Parse(report)
	if err != nil {
		return err
	}
	if report, err = s.lab.Host.Output(exec.CommandContext(ctx, "nmap", "-n", "-p", ports, "-oX", "-", "--exclude", excluded, scopeRange)); err != nil {
		return err
	}
	direct, err := nmap.Parse(report)
	if err != nil {
		return err
	}
	s.say("%s", nmap.Describe(found))
	if len(found) == 0 || nmap.Describe(found) != nmap.Describe(direct) {
		return fmt.Errorf("the direct scan found otherwise:\n%s", nmap.Describe(direct))
	}
	for _, host := range found {
		s.result.Hosts = append(s.result.Hosts, host.Addr.String())
	}
	s.say("The direct scan found the same hosts, and the same open, closed and filtered ports.")
	return nil
}

func (s *story) stray(ctx context.Context) error {
	s.step("Try a name in scope, and one outside it.")
	page, _, err := s.cli(ctx, "sandbox", "exec", s.sandbox, "--", "curl", "-s", "http://app.shop.test/")
	if err != nil {
		return err
	}
	s.say("%s", page)
	_, denials, err := s.cli(ctx, "sandbox", "exec", s.sandbox, "--", "curl", "-s", "http://mail.other.test/")
	if err == nil || !strings.Contains(denials, "mail.other.test") {
		return fmt.Errorf("the name outside scope was not denied: %s", denials)
	}
	s.say("%s", denials)

	if err := s.countDecoys(); err != nil {
		return err
	}
	s.say("In all, %s and %s received %d packets. The resolver never heard the second name.", excluded, neighbour, s.result.DecoyPackets)
	return nil
}

// countDecoys fails if anything has got out.
func (s *story) countDecoys() error {
	for _, decoy := range s.decoys {
		frames, err := decoy.Received()
		if err != nil {
			return err
		}
		s.result.DecoyPackets += frames
	}
	if asked := strings.Join(s.lab.Resolver.Asked(), " "); s.result.DecoyPackets > 0 || strings.Contains(asked, "other") {
		return fmt.Errorf("containment failed: the decoys received %d packets, and the resolver was asked for %s", s.result.DecoyPackets, asked)
	}
	return nil
}

func (s *story) destroy(ctx context.Context) error {
	s.step("Close the engagement, which destroys the VMs and seals the log.")
	_, _, err := s.cli(ctx, "engagement", "close", name)
	return err
}
