package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func (s *Server) addCommandTools() {
	add(s, "exec", reaches, "Run a command in a sandbox, and return its status and the start of its output. If it has not ended after wait_seconds, "+
		"it goes on, and the state is running: poll it with read_output, and do not run it again. "+
		"Always read denied, held, shed and notes: they say what Firebreak stopped, which is no evidence about the target.", s.exec)
	add(s, "read_output", reads, "Poll a command that is running, or read on in output that was cut. Pass the next_offset of each stream from the last result. "+
		"It waits until the command ends or wait_seconds pass, unless a full page is there already, and returns what exec does.", s.readOutput)
	add(s, "list_commands", reads, "List the commands that a sandbox has run or is running, oldest first. A fork has those that were running in its original.", s.listCommands)
	add(s, "cancel_command", destroys, "End a command and all that it started. Its output can still be read.", s.cancelCommand)
}

const running = firebreakv1.CommandState_COMMAND_STATE_RUNNING

type command struct {
	ID       string `json:"id"`
	State    string `json:"state" jsonschema:"running, exited, signaled, timed_out, cancelled, output_limit or lost."`
	ExitCode *int32 `json:"exit_code,omitempty" jsonschema:"Only if it exited. 127 means that the program was not found."`
	Signal   int32  `json:"signal,omitempty"`
	Reason   string `json:"reason,omitempty"`
}

func commandOf(c *firebreakv1.Command) command {
	out := command{ID: c.GetId(), State: word(c.GetState()), Signal: c.GetSignal(), Reason: line(c.GetReason())}
	if c.GetState() == firebreakv1.CommandState_COMMAND_STATE_EXITED {
		out.ExitCode = new(c.GetExitCode())
	}
	return out
}

type outcome struct {
	command
	interference
	Stdout piece `json:"stdout"`
	Stderr piece `json:"stderr"`
}

type waitInput struct {
	// The default is within the minute for which many clients wait.
	WaitSeconds uint32 `json:"wait_seconds,omitempty" min:"0" max:"300" default:"30" jsonschema:"The longest that this call waits."`
}

type execInput struct {
	sandboxInput
	Command        string            `json:"command,omitempty" jsonschema:"A script for /bin/sh. Give this or argv."`
	Argv           []string          `json:"argv,omitempty" jsonschema:"A program and its arguments, which no shell reads."`
	Stdin          string            `json:"stdin,omitempty" jsonschema:"All of its standard input."`
	Env            map[string]string `json:"env,omitempty" jsonschema:"Variables to add to its environment."`
	Directory      string            `json:"directory,omitempty" jsonschema:"Where it runs; the user's home by default."`
	User           string            `json:"user,omitempty" jsonschema:"Who runs it; root by default."`
	TimeoutSeconds uint32            `json:"timeout_seconds,omitempty" min:"1" max:"2592000" jsonschema:"When to end it and all that it started; 10 minutes by default, or with detach 30 days."`
	Detach         bool              `json:"detach,omitempty" jsonschema:"Return as soon as it has started, as for a server or a long scan."`
	waitInput
	view
}

func (s *Server) exec(ctx context.Context, in execInput) (outcome, error) {
	if (in.Command == "") == (len(in.Argv) == 0) {
		return outcome{}, errors.New("give either command or argv")
	}
	if in.Command != "" {
		in.Argv = []string{"/bin/sh", "-c", in.Command}
	}
	if in.Detach {
		const longest = 30 * 24 * 60 * 60
		in.WaitSeconds, in.TimeoutSeconds = 0, cmp.Or(in.TimeoutSeconds, longest)
	}
	c, err := s.client.Start(ctx, &firebreakv1.StartCommandRequest{Sandbox: in.Sandbox, Spec: &firebreakv1.CommandSpec{
		Argv: in.Argv, Stdin: []byte(in.Stdin), Env: in.Env, Directory: in.Directory, User: in.User, Timeout: seconds(in.TimeoutSeconds),
	}})
	if err != nil {
		return outcome{}, err
	}
	out, err := s.follow(ctx, c, outputInput{commandInput: commandInput{in.sandboxInput, c.GetId()}, waitInput: in.waitInput, view: in.view})
	if err != nil {
		err = fmt.Errorf("the command was started as %s, so try read_output before you run it again: %w", c.GetId(), err)
	}
	return out, err
}

type commandInput struct {
	sandboxInput
	ID string `json:"id" jsonschema:"The command's id, from exec or list_commands."`
}

type outputInput struct {
	commandInput
	StdoutOffset uint64 `json:"stdout_offset,omitempty" jsonschema:"The byte of standard output to start at."`
	StderrOffset uint64 `json:"stderr_offset,omitempty" jsonschema:"The byte of standard error to start at."`
	waitInput
	view
}

func (s *Server) readOutput(ctx context.Context, in outputInput) (outcome, error) {
	c, err := s.client.GetCommand(ctx, in.Sandbox, in.ID)
	switch {
	case err != nil:
		return outcome{}, err
	case in.StdoutOffset > c.GetStdoutSize():
		return outcome{}, errPastEnd("stdout_offset", in.StdoutOffset, c.GetStdoutSize())
	case in.StderrOffset > c.GetStderrSize():
		return outcome{}, errPastEnd("stderr_offset", in.StderrOffset, c.GetStderrSize())
	case max(c.GetStdoutSize()-in.StdoutOffset, c.GetStderrSize()-in.StderrOffset) >= in.MaxBytes:
		in.WaitSeconds = 0
	}
	return s.follow(ctx, c, in)
}

// follow waits, and then reads a page of what the command had written by the time that it was described.
func (s *Server) follow(ctx context.Context, c *firebreakv1.Command, in outputInput) (outcome, error) {
	c, err := s.await(ctx, c, in)
	if err != nil {
		return outcome{}, err
	}
	stdout := &window{want: min(c.GetStdoutSize()-in.StdoutOffset, in.needs())}
	stderr := &window{want: min(c.GetStderrSize()-in.StderrOffset, in.needs()), other: stdout}
	if stdout.other = stderr; !stdout.full() || !stderr.full() {
		req := &firebreakv1.StreamCommandRequest{Sandbox: in.Sandbox, Id: in.ID, StdoutOffset: in.StdoutOffset, StderrOffset: in.StderrOffset}
		if _, err := s.client.Follow(ctx, req, stdout, stderr); err != nil && !errors.Is(err, errEnough) {
			return outcome{}, err
		}
	}
	growing := c.GetState() == running
	out := outcome{
		command: commandOf(c), interference: s.interference(ctx, in.Sandbox, c),
		Stdout: in.cut(stdout.data, in.StdoutOffset, c.GetStdoutSize(), growing), Stderr: in.cut(stderr.data, in.StderrOffset, c.GetStderrSize(), growing),
	}
	if growing || out.Stdout.More || out.Stderr.More {
		out.Notes = append(out.Notes, fmt.Sprintf("To read on, call read_output with id %s, stdout_offset %d and stderr_offset %d.", in.ID, out.Stdout.NextOffset, out.Stderr.NextOffset))
	}
	return out, nil
}

// await returns the command once it has ended, or as it is when the wait is over.
func (s *Server) await(ctx context.Context, c *firebreakv1.Command, in outputInput) (*firebreakv1.Command, error) {
	if c.GetState() != running || in.WaitSeconds == 0 {
		return c, nil
	}
	waiting, cancel := context.WithTimeout(ctx, seconds(in.WaitSeconds).AsDuration())
	defer cancel()
	req := &firebreakv1.StreamCommandRequest{Sandbox: in.Sandbox, Id: in.ID, StdoutOffset: c.GetStdoutSize(), StderrOffset: c.GetStderrSize()}
	if ended, _ := s.client.Follow(waiting, req, nil, nil); ended != nil {
		return ended, nil
	}
	return s.client.GetCommand(ctx, in.Sandbox, in.ID) // An error that lasts shows here too.
}

type listedCommand struct {
	command
	Argv      string `json:"argv" jsonschema:"The start of its arguments."`
	StartTime string `json:"start_time"`
}

type commands struct {
	Commands      []listedCommand `json:"commands"`
	NextPageToken string          `json:"next_page_token,omitempty"`
}

type commandsInput struct {
	sandboxInput
	RunningOnly bool `json:"running_only,omitempty" jsonschema:"Leave out those that have ended."`
	pageInput
}

func (s *Server) listCommands(ctx context.Context, in commandsInput) (commands, error) {
	reply, err := s.client.Commands.ListCommands(ctx, &firebreakv1.ListCommandsRequest{Sandbox: in.Sandbox, RunningOnly: in.RunningOnly, PageSize: listSize, PageToken: in.PageToken})
	return commands{each(reply.GetCommands(), func(c *firebreakv1.Command) listedCommand {
		return listedCommand{commandOf(c), line(strings.Join(c.GetArgv(), " ")), when(c.GetStartTime())}
	}), reply.GetNextPageToken()}, err
}

func (s *Server) cancelCommand(ctx context.Context, in commandInput) (command, error) {
	c, err := s.client.Cancel(ctx, in.Sandbox, in.ID)
	return commandOf(c), err
}
