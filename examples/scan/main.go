// Command scan runs nmap in a new sandbox of an existing engagement, prints the report and what was
// denied, and destroys the sandbox.
//
//	go run ./examples/scan ENGAGEMENT NMAP-ARGUMENT...
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: scan ENGAGEMENT NMAP-ARGUMENT...")
	}
	if err := scan(context.Background(), os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func scan(ctx context.Context, engagement string, args []string) error {
	client, err := firebreak.Connect(firebreak.Config{})
	if err != nil {
		return err
	}
	defer client.Close()

	sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement})
	if err != nil {
		return err
	}
	defer client.DeleteSandbox(ctx, sandbox.GetId()) //nolint:errcheck // Its TTL ends it otherwise.

	result, err := client.Exec(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: append([]string{"nmap", "-oX", "/scan.xml"}, args...)})
	if err != nil {
		return err
	}
	if command := result.GetCommand(); command.GetExitCode() != 0 {
		return fmt.Errorf("nmap: %s %d: %q", command.GetState(), command.GetExitCode(), result.GetStderr())
	}
	for _, denial := range result.GetCommand().GetDenials() {
		log.Printf("denied %q: %s", denial.GetDestination(), denial.GetReason())
	}
	_, err = client.ReadFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: "/scan.xml"}, os.Stdout)
	return err
}
