// Command scan is scoped reconnaissance. It runs nmap in a new sandbox, and prints its XML report. On
// standard error it lists the open ports, and what the proxy kept nmap from seeing.
//
//	go run ./examples/scan FILE.yaml NMAP-ARGUMENT...     opens an engagement, and closes it afterwards
//	go run ./examples/scan ENGAGEMENT NMAP-ARGUMENT...    works in one that is open
package main

import (
	"context"
	"crypto/rand"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// maxReport bounds what is taken from the guest.
const maxReport = 64 << 20

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("usage: scan FILE.yaml|ENGAGEMENT NMAP-ARGUMENT...")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second Ctrl-C does not wait for the clean-up.
	if err := run(ctx, os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, where string, args []string) (err error) {
	client, err := firebreak.Connect(firebreak.Config{})
	if err != nil {
		return err
	}
	defer client.Close()
	if !strings.ContainsAny(where, "./") { // No engagement's name has either.
		return scan(ctx, client, where, args)
	}

	text, err := os.ReadFile(where)
	if err != nil {
		return err
	}
	// A closed engagement keeps its name, so each run needs its own.
	name := "scan-" + strings.ToLower(rand.Text()[:8])
	file, err := firebreak.WithScopeFile(where, regexp.MustCompile(`(?m)^name:.*`).ReplaceAllString(string(text), "name: "+name))
	if err != nil {
		return err
	}
	lasting := context.WithoutCancel(ctx)
	engagement, err := client.CreateEngagementFrom(lasting, file)
	if err != nil {
		return err
	}
	log.Println("engagement", engagement.GetName())
	defer func() {
		_, closing := client.CloseEngagement(lasting, engagement.GetName())
		err = errors.Join(err, closing)
	}()
	return scan(ctx, client, engagement.GetName(), args)
}

func scan(ctx context.Context, client *firebreak.Client, engagement string, args []string) (err error) {
	lasting := context.WithoutCancel(ctx)
	sandbox, err := client.CreateSandbox(lasting, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.DeleteSandbox(lasting, sandbox.GetId())) }()

	result, err := client.Exec(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: append([]string{"nmap", "-oX", "/scan.xml"}, args...)})
	if err != nil {
		return err
	}
	command := result.GetCommand()
	if command.GetExitCode() != 0 {
		return fmt.Errorf("nmap: %s %d: %q", command.GetState(), command.GetExitCode(), result.GetStderr())
	}
	// To nmap, a host that the proxy kept it from looks like one that is down.
	for _, denial := range command.GetDenials() {
		log.Printf("denied %q: %s", denial.GetDestination(), denial.GetReason())
	}
	if command.GetShedCount() > 0 || command.GetDenialsUnknown() {
		log.Print("the scan may be incomplete: a limit shed some probes, or the proxy could not be asked")
	}

	file, err := client.OpenFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: "/scan.xml"})
	if err != nil {
		return err
	}
	defer file.Close()
	report := io.TeeReader(io.LimitReader(file, maxReport), os.Stdout)
	if err := listOpenPorts(report); err != nil {
		return fmt.Errorf("reading nmap's report, of at most %d MiB: %w", maxReport>>20, err)
	}
	_, err = io.Copy(io.Discard, report) // The rest, for standard output.
	return err
}

func listOpenPorts(report io.Reader) error {
	var found struct {
		Hosts []struct {
			Addresses []struct {
				Value string `xml:"addr,attr"`
			} `xml:"address"`
			Ports []struct {
				Number   uint16 `xml:"portid,attr"`
				Protocol string `xml:"protocol,attr"`
				State    struct {
					Name string `xml:"state,attr"`
				} `xml:"state"`
				Service struct {
					Name string `xml:"name,attr"`
				} `xml:"service"`
			} `xml:"ports>port"`
		} `xml:"host"`
	}
	if err := xml.NewDecoder(report).Decode(&found); err != nil {
		return err
	}
	for _, host := range found.Hosts {
		for _, port := range host.Ports {
			if port.State.Name == "open" && len(host.Addresses) > 0 { // Quoted, since it is all a guest's word.
				log.Printf("open %q", fmt.Sprintf("%s %d/%s %s", host.Addresses[0].Value, port.Number, port.Protocol, port.Service.Name))
			}
		}
	}
	return nil
}
