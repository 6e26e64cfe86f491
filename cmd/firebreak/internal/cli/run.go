package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.yaml.in/yaml/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/paused"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	defaultRunTimeout = 10 * time.Minute
	// copyTime is how much longer than its command a run's sandbox may live. That TTL ends it if we are killed.
	copyTime = 30 * time.Minute
	// settleTime bounds the calls that Ctrl-C must not cut short.
	settleTime = 2 * time.Minute
)

// A oneRun is one command in an engagement of its own.
type oneRun struct {
	*app
	path, name, evidence string
	copyIn, copyOut      []string
	noStdin              bool
	images               imageOptions
	create               *firebreakv1.CreateSandboxRequest
	spec                 *firebreakv1.CommandSpec
}

func (a *app) run() *cobra.Command {
	r := &oneRun{app: a, create: &firebreakv1.CreateSandboxRequest{}, spec: &firebreakv1.CommandSpec{Env: map[string]string{}}}
	cmd := a.call("run -f FILE [flags] -- CMD...", "Open an engagement, run one command in a sandbox, copy files out, and close it", 1, many, r.run)
	cmd.Long = "Open an engagement, wait for its replicas, run one command in a sandbox, copy files out, and close the engagement,\n" +
		"also after a failure or Ctrl-C. Its evidence stays. A closed engagement keeps its name, so each run adds a random\n" +
		"ending to the file's, and prints it on standard error. It exits as `sandbox exec` does."
	addSpecFlags(cmd, r.spec, "10m")
	flags := cmd.Flags()
	flags.SetInterspersed(false) // What follows CMD is its own.
	flags.StringVarP(&r.path, "file", "f", "", `the engagement file, or "-" for standard input`)
	flags.StringVar(&r.name, "name", "", "the engagement's name, which must be free")
	flags.StringVar(&r.create.Template, "template", "", "what to make the sandbox from (default base)")
	flags.StringVar(&r.create.Identity, "identity", "", "whose credentials it may use, beside those that have no identity")
	flags.BoolVar(&r.create.Capture, "capture", false, "put its packets in the evidence")
	flags.StringArrayVar(&r.copyIn, "copy-in", nil, "`LOCAL:PATH` copies a file or directory to an absolute path first; repeatable")
	flags.StringArrayVar(&r.copyOut, "copy-out", nil, "`PATH[:LOCAL]` copies one out afterwards, whatever the status, by default to here; repeatable")
	flags.StringVar(&r.evidence, "evidence", "", "a `FILE` to export the sealed log to")
	flags.BoolVarP(&r.noStdin, "no-stdin", "n", false, "do not pass standard input on; a terminal never is")
	flags.BoolVar(&r.images.plainHTTP, "plain-http", false, "let the registries of replicas' images do without TLS")
	required(cmd, "file")
	return cmd
}

func (r *oneRun) run(ctx context.Context, client *firebreak.Client, argv []string) error {
	// A reader that leaves must not end us before we have cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	r.spec.Argv = argv
	if err := r.checkFlags(); err != nil {
		return err
	}
	e, err := r.open(ctx, client)
	if err != nil {
		return err
	}
	outcome := r.work(ctx, client, e)
	return r.also(outcome, r.close(context.WithoutCancel(ctx), client, e.GetName()))
}

// also prints a later failure, which decides the exit status only if nothing else has gone wrong.
func (r *oneRun) also(outcome, later error) error {
	if later == nil {
		return outcome
	}
	r.printError(later)
	if outcome == nil || errors.Is(outcome, exitStatus(0)) {
		return exitStatus(exitExecFailure)
	}
	return outcome
}

// splitCopyIn reads LOCAL:PATH, where PATH is absolute. For any other text, local is empty.
func splitCopyIn(text string) (local, path string) {
	cut := strings.LastIndex(text, ":/")
	return text[:max(cut, 0)], text[cut+1:]
}

func splitCopyOut(text string) (path, local string) {
	path, local, _ = strings.Cut(text, ":")
	return path, cmp.Or(local, ".")
}

// checkFlags finds what it can before the work is done, whose results would be lost with the sandbox.
func (r *oneRun) checkFlags() error {
	if err := checkArgv(r.spec.GetArgv()); err != nil {
		return err
	}
	for _, text := range r.copyIn {
		local, _ := splitCopyIn(text)
		if local == "" {
			return fmt.Errorf("--copy-in %s: expected LOCAL:PATH, where PATH is absolute", text)
		} else if _, err := os.Stat(local); err != nil {
			return fmt.Errorf("--copy-in: %w", err)
		}
	}
	outputs := []string{r.evidence}
	for _, text := range r.copyOut {
		path, local := splitCopyOut(text)
		if outputs = append(outputs, local); path == "" {
			return fmt.Errorf("--copy-out %q: expected PATH or PATH:LOCAL", text)
		}
	}
	for _, local := range outputs {
		if local == "-" {
			return errors.New(`standard output is the command's; give --copy-out and --evidence a file, and not "-"`)
		} else if err := os.MkdirAll(filepath.Dir(local), 0o755); err != nil {
			return err
		}
	}
	return nil
}

// open creates the engagement. It is ours to close only if there is no error.
func (r *oneRun) open(ctx context.Context, client *firebreak.Client) (*firebreakv1.Engagement, error) {
	data, err := readInput(r.path)
	if err != nil {
		return nil, err
	}
	file, err := withFiles(r.path, data)
	if err != nil {
		return nil, err
	}
	reading, err := engagement.Read(file, time.Now())
	if err != nil {
		return nil, err
	}
	old := reading.Engagement.GetName()
	name := cmp.Or(r.name, fmt.Sprintf("%.54s-%.8s", old, strings.ToLower(rand.Text())))
	if file.Text, err = renamed(file.GetText(), old, name); err != nil {
		return nil, fmt.Errorf("%s: %w", r.path, err)
	}
	told, err := r.prepare(ctx, client, file, reading, r.images)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	// After Ctrl-C too, we must learn whether it was made.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTime)
	defer cancel()
	e, err := client.CreateEngagementFrom(ctx, file)
	if code := status.Code(err); code == codes.DeadlineExceeded || code == codes.Unavailable {
		return nil, fmt.Errorf("%w; if the engagement %s was made all the same, close it", err, name)
	} else if err != nil {
		return nil, err
	}
	r.noteRest(e, told)
	r.note("this run is the engagement " + name)
	return e, nil
}

// renamed changes an engagement file's name and nothing else, so that mistakes keep their lines.
func renamed(text, old, name string) (string, error) {
	for from, tries := 0, 0; tries < 256; tries++ {
		at := strings.Index(text[from:], old)
		if at < 0 {
			break
		}
		from += at + 1
		changed := text[:from-1] + name + text[from-1+len(old):]
		var top struct{ Name string }
		if yaml.Unmarshal([]byte(changed), &top) == nil && top.Name == name {
			return changed, nil
		}
	}
	return "", fmt.Errorf("cannot rename it %.80q, which takes lower-case letters, digits and hyphens, and a plain \"name: %s\" near the top", name, old)
}

func (r *oneRun) work(ctx context.Context, client *firebreak.Client, e *firebreakv1.Engagement) error {
	id, err := r.start(ctx, client, e)
	if err != nil {
		return err
	}
	outcome := r.exec(ctx, client, id)
	if _, ended := errors.AsType[exitStatus](outcome); !ended || ctx.Err() != nil {
		return outcome
	}
	defer r.working("copying out")()
	for _, text := range r.copyOut {
		path, local := splitCopyOut(text)
		from := firebreak.Path{Sandbox: id, Path: path, User: r.spec.GetUser()}
		if _, err := unpaused(ctx, r.app, func() (int64, error) { return client.CopyOut(ctx, from, local) }); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			outcome = r.also(outcome, fmt.Errorf("--copy-out %s: %w", text, err))
		}
	}
	return outcome
}

// unpaused waits out a pause, since giving up would close the engagement that a person is about to look at.
func unpaused[T any](ctx context.Context, a *app, call func() (T, error)) (result T, err error) {
	told := false
	err = firebreak.WhilePaused(ctx, func() (err error) {
		if result, err = call(); paused.Is(err) && !told {
			a.note(status.Convert(err).Message() + "; waiting until it is resumed")
			told = true
		}
		return err
	})
	return result, err
}

// start returns the id of a sandbox that has its files, and whose replicas are ready.
func (r *oneRun) start(ctx context.Context, client *firebreak.Client, e *firebreakv1.Engagement) (string, error) {
	if e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_PENDING {
		return "", errors.New("the platform approves each of this tenant's scopes, and a run does not wait for that; use `firebreak engagement create`")
	}
	if len(e.GetReplicas()) > 0 {
		done := r.working("waiting for the replicas")
		_, err := awaitReplicas(ctx, client, e.GetName(), "", replicaTime)
		if done(); err != nil {
			return "", err
		}
	}
	defer r.working("starting the sandbox")()
	ttl := cmp.Or(r.spec.GetTimeout().AsDuration(), defaultRunTimeout) + copyTime
	r.create.Engagement, r.create.Ttl = e.GetName(), durationpb.New(min(ttl, cmp.Or(e.GetCaps().GetTtl().AsDuration(), longestDuration)))
	sandbox, err := unpaused(ctx, r.app, func() (*firebreakv1.Sandbox, error) { return client.CreateSandbox(ctx, r.create) })
	if err != nil {
		return "", err
	}
	for _, text := range r.copyIn {
		local, path := splitCopyIn(text)
		to := firebreak.Path{Sandbox: sandbox.GetId(), Path: path, User: r.spec.GetUser()}
		if _, err := unpaused(ctx, r.app, func() (int64, error) { return client.CopyIn(ctx, local, to) }); err != nil {
			return "", fmt.Errorf("--copy-in %s: %w", text, err)
		}
	}
	return sandbox.GetId(), nil
}

// exec returns an exitStatus if the command ran.
func (r *oneRun) exec(ctx context.Context, client *firebreak.Client, id string) error {
	follow := func(streams firebreak.Streams) (*firebreakv1.Command, error) {
		if !r.noStdin && !isTerminal(os.Stdin) {
			streams.Stdin = os.Stdin
		}
		return unpaused(ctx, r.app, func() (*firebreakv1.Command, error) { return client.Run(ctx, id, r.spec, streams) })
	}
	return r.showOutput(follow, member{"engagement", r.create.GetEngagement()})
}

// close destroys the sandbox and the replicas, and seals the log.
func (r *oneRun) close(ctx context.Context, client *firebreak.Client, name string) error {
	defer r.working("closing " + name)()
	closing, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	if _, err := client.CloseEngagement(closing, name); err != nil {
		return fmt.Errorf("closing %s: %w; run `firebreak engagement close %s`", name, err, name)
	}
	if r.evidence == "" {
		return nil
	}
	if _, err := saveBundle(ctx, client, name, r.evidence); err != nil {
		return fmt.Errorf("--evidence: %w; `firebreak evidence export -e %s` tries again", err, name)
	}
	return nil
}
