package firebreak_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// The engagement shop-q1 has app.shop.test in scope. The other examples start with such a client and
// sandbox, and must stands for the handling of an error.
func Example() {
	client, err := firebreak.Connect(firebreak.Config{})
	must(err)
	defer client.Close()

	sandbox, err := client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: "shop-q1"})
	must(err)
	defer func() { must(client.DeleteSandbox(ctx, sandbox.GetId())) }()

	result, err := client.Exec(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: []string{"curl", "-s", "http://app.shop.test/"}})
	must(err)
	fmt.Println(result.GetCommand().GetExitCode(), string(result.GetStdout()))
	// Output: 0 Welcome to the shop
}

// What the proxy stopped comes with the result, so that a block is not taken for a finding.
func ExampleClient_Exec() {
	result, err := client.Exec(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: []string{"getent", "ahostsv4", "bank.test."}})
	must(err)
	for _, denial := range result.GetCommand().GetDenials() {
		fmt.Println("denied:", denial.GetDestination())
	}
	// Output: denied: bank.test
}

func ExampleClient_Run() {
	command, err := client.Run(ctx, sandbox.GetId(), &firebreakv1.CommandSpec{Argv: []string{"sort"}},
		firebreak.Streams{Stdin: strings.NewReader("rake\nkettle\n"), Stdout: os.Stdout, Stderr: os.Stderr})
	must(err)
	fmt.Println(command.GetState())
	// Output:
	// kettle
	// rake
	// COMMAND_STATE_EXITED
}

// A command outlives its client. Any other can follow it, from any offset that its output has reached.
func ExampleClient_Follow() {
	command, err := client.Start(ctx, &firebreakv1.StartCommandRequest{
		Sandbox: sandbox.GetId(), Spec: &firebreakv1.CommandSpec{Argv: []string{"cat"}}, OpenStdin: true,
	})
	must(err)
	stdin := client.Stdin(ctx, command)
	_, err = io.WriteString(stdin, "seen\nnew\n")
	must(err)
	must(stdin.Close())

	from := &firebreakv1.StreamCommandRequest{Sandbox: sandbox.GetId(), Id: command.GetId()}
	_, err = client.Follow(ctx, from, nil, nil) // This only waits for its end.
	must(err)
	from.StdoutOffset = 5
	_, err = client.Follow(ctx, from, os.Stdout, nil)
	must(err)
	// Output: new
}

func ExampleClient_OpenFile() {
	path := firebreak.Path{Sandbox: sandbox.GetId(), Path: "/notes/scope.json"}
	_, err := client.WriteFile(ctx, path, strings.NewReader(`{"target": "app.shop.test"}`))
	must(err)

	file, err := client.OpenFile(ctx, path)
	must(err)
	defer file.Close()
	var scope struct{ Target string }
	must(json.NewDecoder(file).Decode(&scope))
	fmt.Println(scope.Target)
	// Output: app.shop.test
}

func ExampleClient_ListFiles() {
	for _, name := range []string{"/reports/web.txt", "/reports/dns.txt"} {
		_, err := client.WriteFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: name}, strings.NewReader("nothing"))
		must(err)
	}
	for entry, err := range client.ListFiles(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: "/reports"}) {
		must(err)
		fmt.Printf("%q %d\n", entry.GetName(), entry.GetSize())
	}
	// Output:
	// "dns.txt" 7
	// "web.txt" 7
}

func ExampleClient_DialPort() {
	// This server greets each caller, and prints a line once it is listening.
	const script = `$| = 1; $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 1) or die; print "ready\n";
		while ($c = $s->accept) { print $c "hello\n"; close $c }`
	server, err := client.Start(ctx, &firebreakv1.StartCommandRequest{
		Sandbox: sandbox.GetId(), Spec: &firebreakv1.CommandSpec{Argv: []string{"perl", "-MIO::Socket::INET", "-e", script}},
	})
	must(err)
	output, pipe := io.Pipe()
	go func() {
		_, err := client.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: sandbox.GetId(), Id: server.GetId()}, pipe, os.Stderr)
		pipe.CloseWithError(err)
	}()
	_, err = bufio.NewReader(output).ReadString('\n')
	must(err)

	conn, err := client.DialPort(ctx, sandbox.GetId(), 7000)
	must(err)
	defer conn.Close()
	_, err = io.Copy(os.Stdout, conn)
	must(err)

	must(client.Signal(ctx, sandbox.GetId(), server.GetId(), int(syscall.SIGTERM)))
	// Output: hello
}

// Each child starts with its parent's files and processes.
func ExampleClient_Fork() {
	_, err := client.WriteFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: "/plan"}, strings.NewReader("try the basket\n"))
	must(err)
	for child, err := range client.Fork(ctx, &firebreakv1.ForkSandboxRequest{
		Source: &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: sandbox.GetId()}, Count: 2,
	}) {
		must(err)
		_, err = client.ReadFile(ctx, firebreak.Path{Sandbox: child.GetId(), Path: "/plan"}, os.Stdout)
		must(err)
		must(client.DeleteSandbox(ctx, child.GetId()))
	}
	// Output:
	// try the basket
	// try the basket
}

// A POST to the target waits for an answer, which a program can give.
func ExampleClient_WatchHolds() {
	command, err := client.Start(ctx, &firebreakv1.StartCommandRequest{
		Sandbox: sandbox.GetId(), Spec: &firebreakv1.CommandSpec{Argv: []string{"curl", "-s", "-d", "q=kettle", "http://app.shop.test/search"}},
	})
	must(err)

	for hold, err := range client.WatchHolds(ctx, "shop-q1") {
		must(err)
		if hold.GetState() == firebreakv1.HoldState_HOLD_STATE_PENDING && strings.HasPrefix(string(hold.GetRequest()), "POST /search ") {
			_, err = client.ApproveHold(ctx, &firebreakv1.ApproveHoldRequest{Id: hold.GetId()})
			must(err)
			break
		}
	}

	_, err = client.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: sandbox.GetId(), Id: command.GetId()}, os.Stdout, nil)
	must(err)
	// Output: Found a kettle
}

func ExampleClient_Messages() {
	_, err := client.PostMessage(ctx, &firebreakv1.PostMessageRequest{
		Engagement: "shop-q1", Topic: "orders", Text: "see the plan",
		Attachments: []*firebreakv1.BoardAttachment{{Name: "plan.txt", Data: []byte("leave billing alone\n")}},
	})
	must(err)
	for message, err := range client.Messages(ctx, &firebreakv1.ReadMessagesRequest{Engagement: "shop-q1", Topic: "orders"}) {
		must(err)
		fmt.Printf("%q\n", message.GetText())
		must(client.CopyAttachment(ctx, "shop-q1", message.GetId(), "plan.txt", os.Stdout))
	}
	// Output:
	// "see the plan"
	// leave billing alone
}

// An agent that runs outside its sandbox puts its own steps in the evidence.
func ExampleClient_RecordTrajectory() {
	must(client.RecordTrajectory(ctx, &firebreakv1.RecordTrajectoryRequest{
		Engagement: "shop-q1", Sandbox: sandbox.GetId(), Steps: []*firebreakv1.Step{{Kind: "reasoning", Text: "Start with the front page."}},
	}))
	for event, err := range client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: "shop-q1", Kinds: []string{"trajectory"}}) {
		must(err)
		steps, err := firebreak.Steps(event)
		must(err)
		for _, step := range steps {
			fmt.Printf("%s: %q\n", step.GetKind(), step.GetText())
		}
	}
	// Output: reasoning: "Start with the front page."
}

// An agent's token drives one engagement's sandboxes, and cannot loosen its terms.
func ExampleClient_CreateToken() {
	token, secret, err := client.CreateToken(ctx, &firebreakv1.CreateTokenRequest{Role: firebreakv1.Role_ROLE_AGENT, Engagement: "shop-q1"})
	must(err)
	defer func() { must(client.RevokeToken(ctx, token.GetId())) }()

	agent, err := firebreak.Connect(firebreak.Config{Token: secret})
	must(err)
	defer agent.Close()
	_, err = agent.GetSandbox(ctx, sandbox.GetId())
	fmt.Println(status.Code(err))
	_, err = agent.Resume(ctx, firebreak.EngagementTarget("shop-q1"), "because")
	fmt.Println(status.Code(err))
	// Output:
	// OK
	// PermissionDenied
}

// A stream that has no end of its own ends with its context.
func ExampleClient_Events() {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for event, err := range client.Events(ctx, &firebreakv1.StreamEventsRequest{Engagement: "shop-q1", Kinds: []string{"engagement.create"}, Follow: true}) {
		if err != nil {
			fmt.Println(status.Code(err))
			break
		}
		fmt.Println(event.GetKind())
		cancel()
	}
	// Output:
	// engagement.create
	// Canceled
}
